"""A model whose tokenizer and template are ours, and whose weights are an outside engine's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmchat.engine.device_lock import DeviceLock
from warmchat.prompt.builder import Prompt
from warmchat.protocol.errors import bad_option
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel
from warmchat.serving.options import is_on
from warmchat.serving.outside.dialect import Dialect
from warmchat.serving.outside.engine import OutsideEngine

NO_ENGINE_HAS = ("beams", "logits", "prompt_logits", "prompt_logprobs", "word_bias")


@dataclass(frozen=True, kw_only=True)
class OutsideModel(LoadedModel):
    engine: OutsideEngine
    kind: Dialect  # of the first engine that answered

    can_share_kv = True
    saves_states = False
    follows_schemas_itself = True

    def start_engine(self, after_step: Callable[[bool], bool], device: DeviceLock) -> OutsideEngine:
        self.engine.after_step = after_step
        return self.engine

    def check(self, options: Options, prompt: Prompt, max_tokens: int) -> None:
        for name in (*NO_ENGINE_HAS, *self.kind.lacks):
            if is_on(options, name):
                raise bad_option("unsupported", name, f"this server's engine, {self.kind.name}, cannot do that")
        is_clients = options.repetition_penalty not in (None, 1, self.defaults.repetition_penalty)
        if is_clients and prompt.hidden_length and self.kind.penalises_whole_prompt:
            reason = f"{self.kind.name} would apply it to the server's system prompt, which could then be probed"
            raise bad_option("unsupported", "repetition_penalty", reason)

    def running(self) -> dict[str, Any]:
        how = {"runner": self.kind.name, "device": "engine", "precision": "engine", "fast_parts": {}}
        return how | {"context": self.context, "cache_tokens": 0}

    def banner(self) -> dict[str, str]:
        servers = self.engine.pool.servers
        urls = ", ".join(server.link.url + ("" if server.dialect else " (down)") for server in servers)
        lines = {"engine": f"{self.kind.name} at {urls}", "context": f"{self.context:,} tokens"}
        advice = dict.fromkeys(server.dialect.advice for server in servers if server.dialect and server.dialect.advice)
        return lines | ({"advice": "; ".join(advice)} if advice else {})
