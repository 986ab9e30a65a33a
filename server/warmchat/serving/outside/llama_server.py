"""llama.cpp's server, through `/completion`.

It has no cache salt, so each call names its slot, and reuses that slot's KV only if the same identity put it there.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from warmchat.errors import StartupError
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.params import Choice
from warmchat.serving.outside.dialect import Call, Dialect, Piece
from warmchat.serving.outside.link import Broken, Link
from warmchat.serving.outside.slots import Slot

CHARACTER_TOKENS = 4  # the most that one character takes
USUAL_WINDOW = 64  # of its presence and frequency penalties, which count the prompt's tokens too
FILTERS = ["top_k", "top_p", "min_p"]
FINAL_FIELDS = ["stop", "tokens", "timings", "completion_probabilities"]  # and not the whole prompt as text
# Some versions parse each reply as a chat message, and fail on bytes that are not UTF-8. This parser reads nothing.
NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class LlamaServer(Dialect):
    name = "llama-server"
    health_path = "/health"
    prefetch_chunk = 64

    def __init__(self, link: Link, vocabulary: Vocabulary, properties: dict[str, Any]) -> None:
        super().__init__(link, vocabulary)
        self.context, self.slot_count = properties["default_generation_settings"]["n_ctx"], properties["total_slots"]

    async def tokenize(self, text: str) -> list[int]:
        return list((await self._link.post("/tokenize", {"content": text}))["tokens"])

    async def check_cache(self, tokens: list[int], *, must_isolate: bool) -> None:
        """What it does with a named slot depends on its version and flags."""

        async def survives_call_on(number: int) -> bool:
            mine, other = Call(tokens, b""), Call(tokens[::-1], b"")
            await self.cached_for(mine, Slot(0, b""))
            await self.cached_for(other, Slot(number, b""))
            return await self.cached_for(mine, Slot(0, b"")) > len(tokens) // 2

        if must_isolate and await survives_call_on(0):
            raise StartupError(
                "it restores any identity's prompts from its cache in RAM: start llama-server with --cache-ram 0"
            )
        if self.slot_count > 1 and not await survives_call_on(1):
            self.advice = "it drops the KV of idle chats: start llama-server with --cache-ram 0"

    async def stream(self, call: Call, slot: Slot) -> AsyncGenerator[Piece]:
        if call.max_tokens <= CHARACTER_TOKENS:
            yield await self._whole(call, slot)
            return
        tokens: list[int] = []
        async with aclosing(self._link.events("/completion", self._body(call, slot) | {"stream": True})) as events:
            async for event in events:
                slot.salt = call.salt
                if progress := event.get("prompt_progress"):
                    yield Piece(cached=progress["cache"], read=progress["processed"])
                elif event["stop"]:
                    if tokens:
                        return
                    break  # it has written only a part of a character
                elif (left_out := self._left_out(event, len(tokens))) is None:
                    break
                else:
                    tokens += [*left_out, *event["tokens"]]
                    yield Piece([*map(Choice, left_out), *_choices(event, call)])
            else:
                raise Broken("its stream ended early")
        rest = replace(call, tokens=call.tokens + tokens, max_tokens=CHARACTER_TOKENS, schema=None)
        yield (await self._whole(rest, slot))._replace(cached=None)

    async def _whole(self, call: Call, slot: Slot) -> Piece:
        """Unlike a stream, this gives the id of every token."""
        answer = await self._link.post("/completion", self._body(call, slot))
        slot.salt = call.salt
        return Piece(_choices(answer, call), answer["timings"]["cache_n"])

    def _left_out(self, event: dict[str, Any], earlier: int) -> list[int] | None:
        """A stream has no event for a token that ends inside a character, so find it from the next event's text.

        None if that cannot be done, as the text is not valid UTF-8.
        """
        count, text = event["tokens_predicted"] - earlier - 1, event["content"].encode()
        own = self._vocabulary.spell(event["tokens"])
        if count <= 0 or text == own:  # with a draft model, the count runs ahead
            return []
        if "\ufffd" in event["content"] or not text.endswith(own):
            return None
        ways = self._splits(text, 0, len(text) - len(own), count)
        return max(ways, key=len, default=None)

    def _splits(self, text: bytes, start: int, end: int, most: int) -> Iterator[list[int]]:
        """The ways to spell `text[start:end]` with tokens that each end inside a character."""
        if start == end:
            yield []
        for cut in range(start + 1, min(end + 1, len(text))) if most else ():
            if text[cut] & 0xC0 == 0x80 and (tokens := self._vocabulary.by_spelling.get(text[start:cut])):
                yield from ([tokens[0], *rest] for rest in self._splits(text, cut, end, most - 1))

    def _body(self, call: Call, slot: Slot) -> dict[str, Any]:
        """Every sampler is given, as the engine has defaults of its own."""
        sampling, options = call.sampling, call.penalties
        scaled = [*FILTERS, "xtc", "temperature"] if sampling.temperature_last else ["temperature", *FILTERS, "xtc"]
        visible = len(call.tokens) - call.hidden_length if call.hidden_length else self.context

        def window(given: int | None, usual: int = visible) -> int:
            return min(visible, usual if given is None else visible if given < 0 else given)

        is_counted = options.presence_penalty or options.frequency_penalty
        optional = {
            "json_schema": call.schema,
            "dry_base": options.dry_base,
            "dry_allowed_length": options.dry_allowed_length,
            "dry_sequence_breakers": options.dry_sequence_breakers or None,
        }
        return {name: value for name, value in optional.items() if value is not None} | {
            "prompt": call.tokens,
            "n_predict": call.max_tokens,
            "id_slot": slot.number,
            "cache_prompt": slot.salt == call.salt,
            "return_tokens": True,
            "return_progress": True,
            "response_fields": FINAL_FIELDS,
            "chat_parser": NO_PARSER,
            "samplers": ["penalties", "dry", *scaled],
            "mirostat": 0,
            "dynatemp_range": 0,
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            **{name: getattr(sampling, name) for name in (*FILTERS, "xtc_probability", "xtc_threshold")},
            "n_probs": 0 if sampling.logprobs is None else max(1, sampling.logprobs),
            "logit_bias": [[token, bias] for token, bias in call.biases.items()],
            "repeat_penalty": options.repetition_penalty or 1,
            "presence_penalty": options.presence_penalty or 0,
            "frequency_penalty": options.frequency_penalty or 0,
            "repeat_last_n": window(options.penalty_last_n, USUAL_WINDOW if is_counted else visible),
            "dry_multiplier": options.dry_multiplier or 0,
            "dry_penalty_last_n": window(options.dry_penalty_last_n),
        }


def _choices(answer: dict[str, Any], call: Call) -> list[Choice]:
    """A token that ends inside a character has no score."""
    scores, choices = list(answer.get("completion_probabilities") or ()), []
    for token in answer["tokens"]:
        if scores and scores[0]["id"] == token:
            score = scores.pop(0)
            top = [(each["id"], each["logprob"]) for each in score["top_logprobs"][: call.sampling.logprobs]]
            choices.append(Choice(token, score["logprob"], tuple(top)))
        else:
            choices.append(Choice(token))
    return choices
