"""What a client whose token is bound to an assistant may send, and what it is shown."""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

from warmchat.assistant_file import Assistant
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.frames import Input
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import Options
from warmchat.protocol.transcript import Transcript

InputT = TypeVar("InputT", bound=Input)

LIMITS = ("max_tokens", "reasoning_tokens", "beams")  # options that a client may only lower


def assistant_of(first_message: Message) -> str | None:
    """A chat belongs to the assistant that it was begun with."""
    name: str | None = first_message.get("options", {}).get("assistant")
    return name


@dataclass(frozen=True, slots=True)
class Binding:
    name: str
    assistant: Assistant
    model: str
    defaults: Options  # the assistant's, over the server's

    def applied_to(self, frame: InputT) -> InputT:
        """The frame with this assistant chosen. Raises `Refusal` for an option that is not the client's to set."""
        fixed = {"assistant": self.name, "model": self.model}
        for name, value in frame.options:
            if value is None or value == fixed.get(name):
                continue
            if name not in self.assistant.client_options:
                raise bad_option("forbidden", name, "this assistant does not let a client set it")
            if name in LIMITS and (limit := getattr(self.defaults, name)) is not None and value > limit:
                raise bad_option("forbidden", name, f"this assistant allows at most {limit}")
        options = frame.options.model_copy(update={"assistant": self.name, "model": None})
        return frame.model_copy(update={"options": options}).restricted()

    def shown(self, frame: Frame) -> Frame:
        """A frame or a body, without what this client must not see."""
        if isinstance(frame.get("message"), dict):
            return frame | {"message": self.shown_message(frame["message"])}
        if "messages" in frame:
            return frame | {"messages": [self.shown_message(each) for each in frame["messages"]]}
        if frame.get("type") == "models":
            return frame | {"models": [each for each in frame["models"] if each["name"] == self.model]}
        return frame

    def shown_message(self, message: Message) -> Message:
        hides_results = not self.assistant.show_tool_results
        if "hidden" in message or (hides_results and message["role"] == "tool"):
            return {**message, "content": "", "hidden": True}
        if not hides_results:
            return message
        # A summary may retell a result, and the counts of draft tokens show how much of a guess the prompt holds.
        shown: dict[str, Any] = {name: value for name, value in message.items() if name != "summary"}
        if "usage" in message:
            shown["usage"] = {**message["usage"], "proposed_tokens": 0, "accepted_tokens": 0}
        return cast(Message, shown)


def _is_start_of(body: dict[str, Any], reply: Message) -> bool:
    has_no_new_reasoning = body.get("reasoning") in (None, reply.get("reasoning"))
    return reply["role"] == "assistant" and has_no_new_reasoning and text_of(reply).startswith(text_of(body))


def check_restricted_message(body: dict[str, Any], index: int, transcript: Transcript, parent: str) -> None:
    """A bound client adds user messages. It may also send the start of a reply, to cut that short or continue it."""
    if body["role"] == "user":
        return
    if body["role"] == "assistant" and body.keys() <= {"role", "content", "reasoning", "metadata"}:
        siblings = (transcript.messages[name] for name in transcript.children.get(parent, ()))
        if any(_is_start_of(body, each) for each in siblings):
            return
    field = f"messages.{index}.role"
    raise Refusal("forbidden", f"{field}: this token can add only a user's messages", field=field)
