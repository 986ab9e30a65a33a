"""Finds a turn's messages in a transcript. A turn in which the server runs tools has several replies in a chain."""

from itertools import takewhile

from warmchat.protocol.messages import Message
from warmchat.protocol.transcript import Transcript


def last_of_turn(transcript: Transcript, turn: str, start: str) -> Message:
    """The newest message that the turn has added below `start`, or else `start` itself."""
    while later := [each for each in transcript.children.get(start, ()) if transcript.messages[each]["turn"] == turn]:
        start = later[-1]
    return transcript.messages[start]


def earlier_reasoning(transcript: Transcript, reply: Message) -> str:
    """The reasoning of the steps that led to this reply in its turn."""
    if "reason" not in reply:  # only generated messages have one
        return ""
    earlier = takewhile(lambda each: each["turn"] == reply["turn"], transcript.backwards(reply["parent"]))
    return "".join(reversed([each.get("reasoning", "") for each in earlier if "reason" in each]))
