"""Reads the order in which a front end wants its samplers applied. Ours is fixed, but for the temperature's place."""

from collections.abc import Mapping
from typing import Any

from warmchat.api.common.errors import invalid, unsupported

FIELDS = ("samplers", "sampler_priority", "sampler_order")  # llama.cpp's, text-generation-webui's and KoboldCpp's
OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "xtc_probability": 0}  # in our order, each with the value that has no effect
SCALED = ("top_p", "min_p")  # their results depend on the temperature
NAMES = {"xtc": ["xtc_probability"], "temp": ["temperature"], 0: ["top_k"], 2: ["top_p", "min_p"], 5: ["temperature"]}


def is_temperature_last(field: str, given: Any, options: Mapping[str, Any]) -> bool:
    """Raises `Refusal` unless the samplers that `options` turn on come in an order that the server has."""
    listed = given.split(";") if isinstance(given, str) else given
    if not isinstance(listed, list) or not all(isinstance(each, str | int) for each in listed):
        raise invalid(field, "expected a list of samplers")
    active = [name for name, off in OFF.items() if options.get(name, off) != off]
    names = dict.fromkeys(name for each in listed for name in NAMES.get(each, [each]))
    order = [name for name in names if name in (*active, "temperature")]
    if field == "samplers" and (left_out := [name for name in active if name not in order]):
        raise unsupported(field, f"it leaves out {left_out[0]}, which is on: add it to the list, or turn it off")
    before = order[: order.index("temperature")] if "temperature" in order else []
    sides = {name in before for name in order if name in SCALED}
    is_our_order = [name for name in order if name != "temperature"] == [name for name in active if name in order]
    if not is_our_order or len(sides) > 1:
        raise unsupported(field, "expected top_k, top_p, min_p and xtc in this order, with temperature first or last")
    return sides == {True}
