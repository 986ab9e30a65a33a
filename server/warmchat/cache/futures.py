"""Joins the futures of work that runs on several threads."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any


def all_done(futures: Sequence[Future[Any]]) -> Future[None]:
    """A future that is done once all of these are, however they end."""
    joined: Future[None] = Future()
    finished, total = itertools.count(1), len(futures)

    def count(_: object) -> None:
        if next(finished) == total:
            joined.set_result(None)

    for future in futures:
        future.add_done_callback(count)
    if not total:
        joined.set_result(None)
    return joined
