"""Finds where a later prompt is likely to part from this one, so that a recurrent state can be saved there."""

from collections.abc import Collection, Sequence

RECENT_MESSAGES = 17  # an edit of any of the last 8 user messages finds a state
GENERATION_PROMPT_TOKENS = 16  # more than templates put after the last message


def message_boundaries(tokens: Sequence[int], end_tokens: Collection[int], shared_length: int) -> tuple[int, ...]:
    """The lengths at which the server's system prompt, the first message and the latest messages end.

    Templates close a message with a token that also ends a reply. Where one closes only replies, the generation prompt
    is taken to start a fixed distance from the end.
    """
    ends = [index + 1 for index, token in enumerate(tokens[:-1]) if token in end_tokens]
    boundaries = {shared_length, *ends[:1], *ends[-RECENT_MESSAGES:]}
    if max(boundaries) < len(tokens) - GENERATION_PROMPT_TOKENS:
        boundaries.add(len(tokens) - GENERATION_PROMPT_TOKENS)
    return tuple(sorted(boundaries - {0}))
