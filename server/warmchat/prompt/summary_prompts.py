"""Builds the prompts with which a conversation's own model summarises it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from warmchat.prompt.builder import Prompt, PromptBuilder
from warmchat.prompt.compaction import Compaction, plan_compaction
from warmchat.prompt.history import native_history, openai_history
from warmchat.prompt.summaries import EXTENDED_SHARE, SummaryPlan, chunks_of, request_history, request_path, token_limit
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import Options

SHORTEST_MESSAGE = 64  # characters


@dataclass(frozen=True, slots=True)
class SummaryRequest:
    prompt: Prompt
    kept: str  # the earlier notes, if the reply is to add to them
    max_tokens: int


class SummaryPrompts:
    """The methods are slow, and safe to call from any thread."""

    def __init__(self, prompts: PromptBuilder, cache: TokenizerCache) -> None:
        self._prompts, self._cache, self._count = prompts, cache, prompts.token_counter(cache)

    def plan_compaction(self, path: Sequence[Message], options: Options, *, ahead: bool) -> Compaction | None:
        dialogue = native_history(path, self._prompts.system_prompt(options))
        trimmer = self._prompts.trimmer(dialogue, path, "compact", self._count)
        return plan_compaction(path, dialogue, trimmer, self._prompts.context, self._count, ahead=ahead)

    def plan_whole(self, path: Sequence[Message], options: Options) -> SummaryPlan:
        dialogue = openai_history(path, self._prompts.system_prompt(options))
        return SummaryPlan(
            dialogue.leading, "", list(chunks_of(dialogue.exchanges, self._prompts.context, self._count))
        )

    def request(
        self, plan: SummaryPlan, previous: str, chunk: list[Message], options: Options, today: date
    ) -> SummaryRequest:
        """If the chunk leaves no room for the summary, its longest messages are cut. Raises `Refusal`."""
        context, limit = self._prompts.context, token_limit(self._prompts.context)
        used = self._prompts.count_tokens(previous)
        kept, max_tokens = (previous, limit - used) if used <= EXTENDED_SHARE * limit else ("", limit)
        max_tokens = max(1, min(max_tokens, int(EXTENDED_SHARE * limit)))
        options = options.model_copy(update={"overflow": "error"})
        longest = max(len(text_of(message)) for message in chunk)
        while True:
            path = request_path(plan, previous, chunk, kept, longest)
            try:
                prompt = self._prompts.build(path, options, today, self._cache, request_history)
                if len(prompt.tokens) + max_tokens <= context or longest <= SHORTEST_MESSAGE:
                    return SummaryRequest(prompt, kept, max_tokens)
            except Refusal as refusal:
                if refusal.code != "context_overflow" or longest <= SHORTEST_MESSAGE:
                    raise
            longest = longest * 2 // 3
