"""A model that this process computes, with its runner and KV cache."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmchat.cache.interface import Cache
from warmchat.engine.costs import TokenCost
from warmchat.engine.device_lock import DeviceLock
from warmchat.engine.loop import Engine
from warmchat.engine.scheduler import DEFAULT_MAX_RUNNING
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.forced import Forced
from warmchat.engine.speculative.head_drafter import HeadDrafter
from warmchat.engine.speculative.lookup import Lookup
from warmchat.engine.speculative.speculator import Proposer
from warmchat.prompt.builder import Prompt
from warmchat.protocol.errors import bad_option
from warmchat.protocol.options import Options
from warmchat.runners.interface import DraftHead, Runner, fast_parts
from warmchat.serving.model import LoadedModel
from warmchat.serving.text_translation import DraftText


@dataclass(frozen=True)
class LoadedDraft:
    name: str
    runner: Runner
    cache: Cache
    context: int
    step_cost: float  # as a fraction of the target model's step
    text: DraftText | None  # None if it reads the target's own tokens

    def proposer(self, target_vocabulary: int) -> DraftModel:
        if self.text:
            return DraftModel(self.runner, self.cache, self.context, None, self.step_cost, self.text.noise_keys)
        return DraftModel(self.runner, self.cache, self.context, target_vocabulary, self.step_cost)

    def close(self) -> None:
        self.cache.close()
        self.runner.close()


@dataclass(frozen=True)
class LoadedHead:
    name: str
    head: DraftHead
    size: int  # of its weights, in bytes
    hidden: int  # the width of the states that it takes
    step_cost: float = 1.0  # as a fraction of the target model's step


@dataclass(frozen=True, kw_only=True)
class LocalModel(LoadedModel):
    runner: Runner
    cache: Cache
    head: LoadedHead | None = None
    step_time: float = 1.0  # seconds, for one token
    token_cost: TokenCost = field(default_factory=TokenCost)
    max_running: int = DEFAULT_MAX_RUNNING
    step_seconds: float | None = None  # see `StepPacer`

    @property
    def can_share_kv(self) -> bool:
        return self.cache.capabilities.can_share

    @property
    def saves_states(self) -> bool:
        return bool(self.cache.saved_states)

    def start_engine(self, after_step: Callable[[bool], bool], device: DeviceLock) -> Engine:
        sizes = self.token_cost, self.max_running, self.step_seconds
        engine = Engine(self.runner, self.cache, after_step, self.proposers(), *sizes, device)
        engine.start()
        return engine

    def check(self, options: Options, prompt: Prompt, max_tokens: int) -> None:
        if options.scores_prompt and self.prompts.template.for_encoder:
            name = "prompt_logits" if options.prompt_logits else "prompt_logprobs"
            raise bad_option("unsupported", name, "an encoder-decoder model does not predict its prompt")
        shortest, longest = len(prompt.tokens), len(prompt.tokens) + max(0, max_tokens - 1)
        if (options.beams or 1) > 1 and self.runner.rope_variant(shortest) != self.runner.rope_variant(longest):
            reason = "the reply could reach the length at which this model's positions change: lower max_tokens"
            raise bad_option("unsupported", "beams", reason)
        if options.prompt_logits and any(each.block.layout.is_span for each in prompt.placeholders):
            reason = (
                "this model reads an image in one step, which would give more logits than a client may have waiting"
            )
            raise bad_option("unsupported", "prompt_logits", reason)

    def running(self) -> dict[str, Any]:
        runner = self.runner
        how = {"runner": runner.name, "device": runner.device, "precision": runner.precision}
        return how | {"fast_parts": fast_parts(runner), "context": self.context, "cache_tokens": self.cache.capacity}

    def banner(self) -> dict[str, str]:
        runner, capacity, tokens = self.runner, self.cache.capacity, self.runner.step_tokens
        # Other servers use a Mac's GPU by default, so its owner would assume that this one does.
        leaves_gpu_idle = (sys.platform, runner.device) == ("darwin", "cpu")
        slots = self.cache.saved_states.device.page_count if self.cache.saved_states else 0
        lines = {
            "device": runner.device,
            "GPU": "not in use: the fast kernels run on the CPU, and --engine can use it" if leaves_gpu_idle else "",
            "runner": runner.name,
            "fast parts": ", ".join(f"{name} {'on' if on else 'off'}" for name, on in fast_parts(runner).items()),
            "precision": runner.precision,
            "cache": f"{capacity:,} tokens ({capacity * runner.token_bytes >> 20:,}MB), context {self.context:,}",
            **self._tiers(),
            "states": f"{slots:,} recurrent states ({slots * runner.state_bytes >> 20:,}MB)" if slots else "",
            "batches": f"{min(self.max_running, tokens // 2)} replies, {tokens:,} tokens, "
            f"prompts in {runner.shared_step_tokens:,} beside replies",
        }
        return {name: line for name, line in lines.items() if line}

    def proposers(self) -> list[Proposer]:
        """The sources of draft tokens. There are none if the cache cannot drop a rejected draft's KV."""
        if not self.cache.capabilities.can_rewind:
            return []
        proposers: list[Proposer] = [Forced(), Lookup()]
        if self.draft:
            proposers.append(self.draft.proposer(self.runner.vocabulary))
        if self.head:
            proposers.append(HeadDrafter(self.head.head, self.cache, self.runner.vocabulary, self.head.step_cost))
        return proposers

    def _tiers(self) -> dict[str, str]:
        if not (memory := self.cache.memory):
            return {}
        size, page_bytes = memory.page_size, memory.page_bytes
        tiers = {f"{use.tier} cache": use.capacity for use in self.cache.usage() if use.tier != "device"}
        return {
            name: f"{pages * size:,} tokens ({pages * page_bytes >> 20:,}MB)" for name, pages in tiers.items() if pages
        }
