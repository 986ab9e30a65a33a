"""A batch's segments laid end to end. A runner flattens each batch once, and all its parts read the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.types import StatePlan
from warmchat.runners.interface import Segment

NO_SLOT = -1  # the token's keys and values are not written
NO_STATE = -1  # a segment starts from zeros, or a token's state is not saved


@dataclass(slots=True)
class FlatBatch:
    segments: Sequence[Segment]

    # One entry for each token in the batch.
    tokens: list[int] = field(default_factory=list)
    rope_positions: list[int] = field(default_factory=list)
    rope_variants: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # page * page size + place in the page, or NO_SLOT

    # One entry for each segment.
    token_starts: list[int] = field(default_factory=list)  # where its tokens begin
    table_starts: list[int] = field(default_factory=list)  # where its page table begins in `page_tables`

    page_tables: list[int] = field(default_factory=list)
    logits_indices: list[int] = field(default_factory=list)  # indexes of the tokens whose logits are wanted
    embeddings: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # by index, in place of a token's own
    lags: dict[int, int] = field(default_factory=dict)  # by index, how far a leaf's position lies before its slot
    leads: dict[int, int] = field(default_factory=dict)  # by index, how many later tokens of its span a token sees
    axis_positions: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # by index, in place of RoPE's

    # Slots of recurrent state, once `add_states` has been called.
    state_sources: list[int] = field(default_factory=list)  # for each segment
    state_targets: list[int] = field(default_factory=list)  # for each token

    def add_states(self, slots: int) -> None:
        """`slots` is the size of the pool, as the kernels check no bounds."""
        for segment in self.segments:
            plan = StatePlan(0, {}) if segment.read_only and not segment.start else segment.states
            if plan is None or not all(0 <= slot < slots for slot in (plan.source, *plan.targets.values())):
                raise ValueError(f"recurrent layers need a plan for their {slots} slots of state, got {plan}")
            self.state_sources.append(plan.source if segment.start else NO_STATE)
            self.state_targets += [plan.targets.get(at + 1, NO_STATE) for at in range(segment.start, segment.end)]


def flatten(batch: Sequence[Segment], page_size: int | None = None) -> FlatBatch:
    """A runner that has no pages gives no `page_size`, and gets no slots or page tables."""
    flat = FlatBatch(batch)
    for segment in batch:
        first, count = len(flat.tokens), len(segment.tokens)
        flat.token_starts.append(first)
        flat.tokens += segment.tokens
        flat.rope_positions += range(segment.start + segment.rope_offset, segment.end + segment.rope_offset)
        flat.rope_variants += [segment.rope_variant] * count
        flat.logits_indices += range(first + count - segment.logits, first + count)
        for index, embedding in segment.embeddings.items():
            flat.embeddings[first + index] = embedding
        for index, place in segment.axis_positions.items():
            flat.axis_positions[first + index] = place
        for span in segment.spans:
            if span.start < segment.start or span.stop > segment.end:
                raise ValueError(f"the span {span} must lie within its segment, from {segment.start} to {segment.end}")
            flat.leads |= {first + position - segment.start: span.stop - 1 - position for position in span}
        for index, position in enumerate(segment.leaves, count - len(segment.leaves)):
            flat.lags[first + index] = segment.start + index - position
            flat.rope_positions[first + index] = position + segment.rope_offset
        if page_size:
            flat.slots += _slots(segment, page_size)
            flat.table_starts.append(len(flat.page_tables))
            flat.page_tables += segment.pages
    return flat


def _slots(segment: Segment, page_size: int) -> list[int]:
    if segment.end > len(segment.pages) * page_size:  # the kernels check no bounds
        raise ValueError(f"position {segment.end} lies beyond the sequence's pages")
    if segment.read_only:
        return [NO_SLOT] * len(segment.tokens)
    return [segment.pages[at // page_size] * page_size + at % page_size for at in range(segment.start, segment.end)]
