"""`response.steer`: a user's input for a response that is still running, which its successor takes in."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from warmchat.api.common.errors import ApiError, invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.messages import MessageConverter
from warmchat.api.openai.responses.events import Event, ResponseEvents
from warmchat.protocol.errors import Refusal

MAX_STEERS = 16  # for one response
RESULT_KINDS = {"function_call": "function_call_output", "custom_tool_call": "custom_tool_call_output"}


def steered_items(request: dict[str, Any]) -> list[Any]:
    """Raises `ApiError` unless the event has only a user's messages."""
    fields, given = RequestFields(request), request.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    try:
        fields.require("previous_response_id", str)
        fields.finish(("type", "input"))
        if not isinstance(items, list) or not items:
            raise invalid("input", "expected a string or an array of messages")
        converter = MessageConverter(system_is_fixed=False)
        converter.add_items(RequestFields(item, f"input.{index}") for index, item in enumerate(items))
        if len(converter.messages) < len(items) or any(each["role"] != "user" for each in converter.messages):
            raise invalid("input", "expected only messages with the role user")
    except Refusal as refusal:
        raise ApiError(400, "invalid_input", str(refusal)) from None
    return items


def steer_failure(steer: dict[str, Any], error: ApiError, sequence_number: int = 0) -> Event:
    fields = {name: value for name, value in error.fields().items() if name != "param"}
    return {"type": "response.steer.failed", "sequence_number": sequence_number, "steer": steer, "error": fields}


@dataclass
class Steering:
    """The input that has been accepted for one response."""

    events: ResponseEvents
    stream_fields: dict[str, str]
    steers: list[dict[str, Any]] = field(default_factory=list)  # as `response.steer.failed` would return them
    items: list[Any] = field(default_factory=list)
    size: int = 0

    def accept(self, request: dict[str, Any], items: list[Any], size: int, max_size: int) -> Event:
        if self.events.is_finished:
            raise ApiError(400, "response_already_completed", "the response has ended: create another")
        if len(self.steers) >= MAX_STEERS or self.size + size > max_size:
            raise ApiError(400, "too_many_pending_steers", "too much input is waiting for this response")
        names = {"id": f"steer_{secrets.token_hex(12)}", "previous_response_id": self.events.response["id"]}
        self.steers.append(names | {"input": request["input"]})
        self.items += items
        self.size += size
        self.events.interrupt()
        return self.events.event("steer.accepted", steer=names) | self.stream_fields

    def pending(self) -> list[Event]:
        """Empty unless the response has ended with calls, whose results must come first."""
        calls = [item for item in self.events.response["output"] if item["type"] in RESULT_KINDS]
        required = [
            {"type": RESULT_KINDS[call["type"]], "call_id": call["call_id"]}
            | ({"name": call["name"]} if call["type"] == "function_call" else {})
            for call in calls
        ]
        names = [{name: steer[name] for name in ("id", "previous_response_id")} for steer in self.steers if calls]
        reason = {"reason": "waiting_for_required_input", "required_input": required}
        return [self.events.event("steer.pending", steer=each, **reason) | self.stream_fields for each in names]

    def failures(self, code: str, message: str) -> list[Event]:
        error = ApiError(400, code, message)
        return [steer_failure(steer, error, self.events.next_number()) | self.stream_fields for steer in self.steers]

    def clear(self) -> None:
        self.steers, self.items = [], []

    def added_to(self, given: Any) -> Any:
        """A successor's input. Results stay first, as a chat template needs them next to their calls."""
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        if not isinstance(items, list):
            return given
        results = [item for item in items if isinstance(item, dict) and item.get("type") in RESULT_KINDS.values()]
        return [*results, *self.items, *(item for item in items if item not in results)]
