"""Makes the record of a load from its checkpoint."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warmchat.models.tokenizer.wrapper import settings_of
from warmchat.models.weights.disk_table import DiskTable
from warmchat.prompt.multimodal.soft_prompts import embedding_width
from warmchat.runners.choice import RunnerChoice
from warmchat.runners.cpu.draft_heads import FusedHead
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.interface import Runner
from warmchat.serving.load.contexts import Contexts
from warmchat.serving.load.record import Facts, HeadFacts, PackedFiles, Record
from warmchat.serving.load.weight_memory import needed_bytes
from warmchat.serving.local_model import LoadedHead
from warmchat.serving.pool.details import details_of


class Warnings(logging.Handler):
    """Notes whether this thread logs a warning. Such a load is not recorded, so the next one warns again."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._thread, self.has_any = threading.get_ident(), False

    def emit(self, record: logging.LogRecord) -> None:
        self.has_any |= record.thread == self._thread


@contextmanager
def noting_warnings() -> Iterator[Warnings]:
    logger, warnings = logging.getLogger("warmchat"), Warnings()
    logger.addHandler(warnings)
    try:
        yield warnings
    finally:
        logger.removeHandler(warnings)


def make_record(
    key: str, choice: RunnerChoice, runner: Runner, tokenizer: Any, head: LoadedHead | None = None, **facts: Any
) -> Record | None:
    """None for a model that cannot start without its checkpoint. `facts` are the remaining fields of `Facts`."""
    checkpoint = choice.checkpoint
    if not isinstance(runner, FusedRunner):
        return None
    if not all(isinstance(each.table, DiskTable) for each in runner.model.packed.ngram_embeddings):
        return None  # an adapter has changed the table
    vectors = {}
    if head and isinstance(head.head, FusedHead):
        facts["head"] = HeadFacts(name=head.name, size=head.size, packed=PackedFiles.of(head.head.own.packed))
        vectors = dict(head.head.vectors)
    all_facts = Facts(
        packed=PackedFiles.of(runner.model.packed),
        precision=runner.precision,
        fingerprint=checkpoint.fingerprint,
        memory=needed_bytes(choice),
        has_smaller_precision=choice.asked == "auto" and len(choice.alternatives) > 1,
        contexts=Contexts.of(checkpoint),
        embedding_width=embedding_width(checkpoint),
        tokenizer_settings=settings_of(tokenizer),
        preamble=checkpoint.container.preamble,
        details=details_of(checkpoint),
        **facts,
    )
    record = Record(key, all_facts, tokenizer.backend_tokenizer.to_str().encode(), vectors)
    return record if _is_same_tokenizer(record.tokenizer(), tokenizer) else None


def _is_same_tokenizer(copy: Any, original: Any) -> bool:
    """A tokenizer's class may do more than its backend does, and a copy has no such class."""

    def traits(each: Any) -> tuple[Any, ...]:
        return (
            each.backend_tokenizer.to_str(),
            each.encode("a"),
            settings_of(each),
            each.bos_token_id,
            each.eos_token_id,
        )

    return traits(copy) == traits(original)
