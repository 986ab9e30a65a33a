"""What a reply's stream yields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from warmchat.engine.stopping import Reason
from warmchat.protocol.messages import Call, CallPiece, PromptScore, TokenScore, joined_pieces
from warmchat.serving.usage import TokenUsage


@dataclass(frozen=True, slots=True)
class ReplyEnd:
    reason: Reason  # the engine's
    usage: TokenUsage
    error: str | None = None
    calls: list[Call] = field(default_factory=list)
    prompt_scores: list[PromptScore] | None = None
    stop_string: str | None = None  # that ended it

    @property
    def finish_reason(self) -> Reason | Literal["tool_calls"]:
        """The reason as clients and metrics see it."""
        return "tool_calls" if self.calls and self.reason == "stop" else self.reason

    def fills(self, context: int) -> bool:
        """Whether the reply was cut off by a context of this size, so that a higher `max_tokens` would not help."""
        return self.reason == "length" and self.usage.total_tokens >= context


@dataclass(slots=True)
class ReplyUpdate:
    """What is new in a reply.

    Replaying `tokens` through the detokenizer gives exactly `text`, `reasoning` and `calls`, apart from held-back text
    that the end releases. Resuming a reply relies on this.
    """

    text: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    logits: list[dict[str, Any]] = field(default_factory=list)  # the fields of `logits` frames
    content_start: int = 0  # the index in `scores` after the last token of reasoning, or of its markup
    status: dict[str, Any] | None = None
    end: ReplyEnd | None = None
    sampled_at: list[float] = field(default_factory=list)  # for each token, by `time.monotonic`; `extend` ignores it

    def extend(self, later: "ReplyUpdate") -> None:
        if later.content_start:
            self.content_start = len(self.tokens) + later.content_start
        self.text += later.text
        self.reasoning += later.reasoning
        if later.calls:
            self.calls = joined_pieces([*self.calls, *later.calls])
        self.tokens += later.tokens
        self.scores += later.scores
        self.logits += later.logits
        self.status = later.status
        self.end = later.end
