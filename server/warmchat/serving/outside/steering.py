"""Keeps a reply within its grammar and bans, which an outside engine does not have.

Each token that the engine sends is checked here before it counts. After one that is refused, the engine is asked for
that one token again, with biases towards those that are allowed.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from warmchat.constraints.logits_processor import OptionsProcessor
from warmchat.sampling.sampler import NoChoice

BIAS = 100.0  # the most that engines take
MOST_BIASES = 1000  # likewise
FREE_TRIES, MOST_TRIES = 4, 12  # for one token: while only the refused ones are ruled out; and in all


class Plan(NamedTuple):
    """For the next call."""

    biases: dict[int, float]
    max_tokens: int | None = None
    schema: dict[str, Any] | None = None


class Steering:
    def __init__(self, processor: OptionsProcessor | None, end_tokens: Collection[int]) -> None:
        self._processor, self._end_tokens = processor, end_tokens
        self._refused: list[int] = []  # after the reply as it stands
        self.may_send_schema = True

    def accepts(self, reply: list[int], token: int) -> bool:
        if self._processor and not self._processor.permits(reply, token):
            self._refused.append(token)
            return False
        self._refused.clear()
        return True

    def forced(self, reply: list[int]) -> list[int]:
        """After a refusal, the tokens that must come whatever the model would choose."""
        if not (self._processor and self._refused):
            return []
        allowed = self._processor.permitted(reply)
        return self._processor.forced(reply) or (allowed.tolist() if len(allowed) == 1 else [])

    def plan(self, reply: list[int]) -> Plan:
        if not (processor := self._processor):
            return Plan({})
        options = processor.options
        biases = {int(token): bias for token, bias in (options.logit_bias or {}).items()}
        if self._refused:
            return Plan(self._correction(processor, reply, biases), max_tokens=1)
        if (missing := (options.min_tokens or 0) - len(reply)) > 0:
            return Plan(biases | dict.fromkeys(self._end_tokens, -BIAS), missing)
        # An engine's own grammar starts at the schema's start, so it cannot take up a reply in the middle.
        return Plan(biases, schema=processor.schema if self.may_send_schema and not reply else None)

    def _correction(self, processor: OptionsProcessor, reply: list[int], biases: dict[int, float]) -> dict[int, float]:
        allowed = processor.permitted(reply)
        if not len(allowed) or len(self._refused) > MOST_TRIES:
            raise NoChoice()
        if len(allowed) > MOST_BIASES and len(self._refused) < FREE_TRIES:
            return biases | dict.fromkeys(self._refused, -BIAS)
        likeliest: list[int] = allowed[:MOST_BIASES].tolist()  # a vocabulary begins with its common tokens
        return {token: min(BIAS, BIAS + biases.get(token, 0)) for token in likeliest}
