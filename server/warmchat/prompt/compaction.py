"""Decides which messages of a conversation a summary is due for."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmchat.prompt.history import Dialogue
from warmchat.prompt.summaries import SummaryPlan, chunks_of
from warmchat.prompt.trimming import CountTokens, Cut, Trimmer
from warmchat.protocol.messages import Message


@dataclass(frozen=True, slots=True)
class Compaction:
    plan: SummaryPlan
    target: str  # the id of the message to store the summary on
    sources: list[Message]  # as they were stored when the plan was made


def plan_compaction(
    path: Sequence[Message], dialogue: Dialogue, trimmer: Trimmer, context: int, count: CountTokens, *, ahead: bool
) -> Compaction | None:
    """For what has been dropped with no summary. If there is none, then `ahead` for what the next trim will drop."""
    end = trimmer.floor.first
    if any(index > end for index in dialogue.summaries):
        return None
    start, previous = trimmer.summary_at(end) or (0, None)
    if not any(dialogue.exchanges[start:end]):
        end = next(iter(trimmer.later_starts()), end) if ahead else end
    sources = [message for message in path if start <= dialogue.exchange_of.get(message["id"], -1) < end]
    replies = [message for message in sources if message["role"] == "assistant"]
    if not (replies and any(dialogue.exchanges[start:end])):
        return None

    kept = iter(trimmer.kept(Cut(start, trimmer.floor.cleared_until)))
    exchanges = [[next(kept) for _ in exchange] for exchange in dialogue.exchanges[start:end]]
    chunks = list(chunks_of(exchanges, context, count))
    plan = SummaryPlan(dialogue.leading, previous["summary"] if previous else "", chunks)
    system_prompt = [each for each in path if any(each["id"] == leading["id"] for leading in dialogue.leading)]
    return Compaction(plan, replies[-1]["id"], [*system_prompt, *filter(None, [previous]), *sources])
