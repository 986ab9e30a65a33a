"""vLLM and SGLang, through their Completions routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from warmchat.errors import StartupError
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.params import Choice
from warmchat.serving.outside.dialect import Call, Dialect, Piece
from warmchat.serving.outside.link import Broken, Link
from warmchat.serving.outside.slots import Slot

SLOTS = 256


class Vllm(Dialect):
    name = "vLLM"
    health_path = "/v1/models"
    lacks: tuple[str, ...] = ("dry_multiplier", "xtc_probability", "temperature_last", "penalty_last_n")
    penalises_whole_prompt = True
    counting_flag = "--enable-prompt-tokens-details"

    def __init__(self, link: Link, vocabulary: Vocabulary, card: dict[str, Any]) -> None:
        """`card` is the model's entry in `/v1/models`."""
        super().__init__(link, vocabulary)
        self._model, self.context, self.slot_count = card["id"], card["max_model_len"], SLOTS

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        return list((await self._link.post("/tokenize", body))["tokens"])

    async def check_cache(self, tokens: list[int], *, must_isolate: bool) -> None:
        """A version without token ids in its streams also fails here. The cache salt is older than those."""
        counts = [await self.cached_for(Call(tokens, salt), Slot(0)) for salt in (b"a", b"a")]
        if not counts[-1]:
            self.advice = f"it reports no cached tokens: start {self.name} with {self.counting_flag}"

    async def stream(self, call: Call, slot: Slot) -> AsyncGenerator[Piece]:
        slot.salt, is_finished = call.salt, False
        async with aclosing(self._link.events("/v1/completions", self._body(call))) as events:
            async for event in events:
                if usage := event.get("usage"):
                    yield Piece(cached=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
                for choice in event["choices"]:
                    is_finished = is_finished or choice.get("finish_reason") in ("stop", "length")
                    yield Piece(self._choices(choice, call))
        if not is_finished:
            raise Broken("its stream ended early")

    def _choices(self, choice: dict[str, Any], call: Call) -> list[Choice]:
        if (tokens := choice.get("token_ids")) is None and choice["text"]:
            raise StartupError(f"it does not send token ids: upgrade {self.name}")
        if not (scores := choice.get("logprobs")):
            return list(map(Choice, tokens or ()))
        choices = []
        for token, logprob, top in zip(tokens or (), scores["token_logprobs"], scores["top_logprobs"], strict=True):
            ranked = sorted(
                ((int(name.removeprefix("token_id:")), top[name]) for name in top), key=lambda each: -each[1]
            )
            choices.append(Choice(token, logprob, tuple(ranked[: call.sampling.logprobs])))
        return choices

    def _body(self, call: Call) -> dict[str, Any]:
        """Every sampler is given, as the engine may take defaults from the model's files."""
        sampling, options = call.sampling, call.penalties
        return self._schema_fields(call.schema) | {
            "model": self._model,
            "prompt": call.tokens,
            "max_tokens": call.max_tokens,
            "cache_salt": call.salt.hex(),
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stop_token_ids": sorted(call.end_tokens),
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "logprobs": sampling.logprobs,
            "logit_bias": {str(token): bias for token, bias in call.biases.items()} or None,
            "repetition_penalty": options.repetition_penalty or 1,
            "presence_penalty": options.presence_penalty or 0,
            "frequency_penalty": options.frequency_penalty or 0,
        }

    def _schema_fields(self, schema: dict[str, Any] | None) -> dict[str, Any]:
        if schema is None:
            return {}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


class Sglang(Vllm):
    name = "SGLang"
    lacks = (*Vllm.lacks, "logprobs")  # its alternatives come as text, without their ids
    counting_flag = "--enable-cache-report"

    def __init__(self, link: Link, vocabulary: Vocabulary, card: dict[str, Any]) -> None:
        super().__init__(link, vocabulary, card)
        self.context -= 1  # it refuses a request that would fill its context
