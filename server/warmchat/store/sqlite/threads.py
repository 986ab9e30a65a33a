"""Runs SQLite's blocking calls off the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from warmchat.store.interface import StoreUnavailable

Result = TypeVar("Result")


async def run_on(threads: ThreadPoolExecutor, work: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
    except (sqlite3.DatabaseError, OSError) as error:
        raise StoreUnavailable(f"SQLite: {error}") from error
