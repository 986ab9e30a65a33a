"""`POST /v1/completions`, which continues a text with no chat template."""

import itertools
import secrets
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid, renaming_fields, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.chat import choice_count, usage_fields
from warmchat.api.openai.options import OpenAiOptions
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import PromptScore, TokenScore
from warmchat.serving.generator import Generator
from warmchat.serving.updates import ReplyEnd
from warmchat.serving.usage import total_usage
from warmchat.sessions.completions import Completion, CompletionRequest, run_completion

DEFAULT_MAX_TOKENS = 16

RawPrompt = str | list[int]


def _prompts(given: Any) -> list[RawPrompt]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise invalid("prompt", "expected a string, an array of token ids, or an array of either")


class TextChoices:
    """The choices for one prompt."""

    def __init__(self, completion: Completion, first_index: int, echo: str | None) -> None:
        """`echo` is the prompt's text, if that is to be sent back."""
        self.completion, self._first_index, self._echo = completion, first_index, echo
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text

    def whole(self) -> list[dict[str, Any]]:
        echo, prompt_scores = self._echo or "", self.completion.prompt_scores or []
        if not self.completion.outputs:
            return [self.choice(0, echo, prompt_scores, "length")]
        return [
            self.choice(index, echo + output.text, [*prompt_scores, *output.scores], _reason(output.end))
            for index, output in enumerate(self.completion.outputs)
        ]

    def choice(
        self, index: int, text: str, scores: Sequence[TokenScore | PromptScore], reason: str | None
    ) -> dict[str, Any]:
        logprobs = None
        if self.completion.options.logprobs is not None:
            lengths = (len(score["text"]) for score in scores)
            *offsets, self._offsets[index] = itertools.accumulate(lengths, initial=self._offsets.get(index, 0))
            logprobs = {
                "tokens": [score["text"] for score in scores],
                "token_logprobs": [score["logprob"] for score in scores],
                "top_logprobs": list(map(_alternatives, scores)),
                "text_offset": offsets,
            }
        return {"index": self._first_index + index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _reason(end: ReplyEnd | None) -> str | None:
    return end.reason if end else None


def _alternatives(score: TokenScore | PromptScore) -> dict[str, float] | None:
    if score["logprob"] is None:
        return None
    return {each["text"]: each["logprob"] for each in score["top"]} | {score["text"]: score["logprob"]}


def _text_of(prompt: RawPrompt, vocabulary: Vocabulary) -> str:
    return prompt if isinstance(prompt, str) else vocabulary.spell(prompt).decode(errors="replace")


async def complete(api_call: ApiCall, generator: Generator) -> dict[str, Any] | None:
    request, backend = RequestFields(api_call.body), api_call.backend
    prompts, count, echoes = _prompts(request.any("prompt")), choice_count(request, backend), request.take("echo", bool)
    is_streamed, with_usage = request.take("stream", bool), request.nested_object("stream_options").any("include_usage")
    is_prompt_only = api_call.body.get("max_tokens") == 0 and request.any("max_tokens") == 0
    if is_streamed and (echoes or is_prompt_only):
        raise unsupported("stream", "it cannot be combined with echo, or with max_tokens: 0")
    translator, alternatives = OpenAiOptions(request, backend, generator.model), request.take("logprobs", int)
    translator.put("logprobs", alternatives, "logprobs")
    translator.put("prompt_logprobs", alternatives if echoes else None, "logprobs")
    translator.format(request.nested_object("response_format"), nested=True)
    request.refuse_unless("suffix", "")
    request.refuse_unless("skip_special_tokens", True)  # elsewhere, special tokens are markup that the server parses
    request.refuse_unless(
        "add_special_tokens", True, *(() if any(isinstance(each, str) for each in prompts) else [False])
    )
    if "options.max_tokens" not in translator.names:
        translator.put("max_tokens", DEFAULT_MAX_TOKENS, "max_tokens")
    options = await api_call.parsed(lambda: translator.finish(refused=("tools", "messages")))
    shared = CompletionRequest(api_call.owner, api_call.route, [], options, n=0 if is_prompt_only else count)
    head = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion", "created": int(time.time())}
    head["model"] = generator.model.name

    with renaming_fields(translator.names):
        async with AsyncExitStack() as running:
            groups: list[TextChoices] = []
            for prompt in prompts:
                own = replace(shared, raw_prompt=prompt, loose=translator.loose)
                completion = await running.enter_async_context(run_completion(backend.services, generator, own))
                echo = _text_of(prompt, generator.model.vocabulary) if echoes else None
                groups.append(TextChoices(completion, len(groups) * max(1, shared.n), echo))
            for group in groups:
                async for index, update in group.completion.updates():
                    if is_streamed and (update.text or update.scores or update.end):
                        choice = group.choice(index, update.text, update.scores, _reason(update.end))
                        await api_call.event(head | {"choices": [choice]})
                    elif is_streamed:
                        await api_call.keep_alive()
    usage = usage_fields(total_usage([group.completion.usage for group in groups]))
    if not is_streamed:
        return head | {"choices": [choice for group in groups for choice in group.whole()], "usage": usage}
    if with_usage:
        await api_call.event(head | {"choices": [], "usage": usage})
    return None
