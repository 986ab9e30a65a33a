"""Sizes the KV cache and its lower tiers."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress

from warmchat.cache.disk.files import PageFiles, remove_expired
from warmchat.cache.hybrid import wanted_state_memory
from warmchat.cache.interface import Cache, PageMemory
from warmchat.errors import StartupError, first_line
from warmchat.models.memory import free_host_memory, free_memory
from warmchat.runners.hf.pool import TensorPages
from warmchat.runners.interface import Accelerated, Runner, fast_parts
from warmchat.settings import Settings

log = logging.getLogger(__name__)

MIN_CONTEXT = 8
CPU_KV_MEMORY = 2 << 30
HOST_CACHE = 32 << 30
DISK_CACHE = 8 << 30


def full_context_bytes(runners: Sequence[Runner], context: int) -> int:
    return (context + 64) * sum(runner.token_bytes for runner in runners) + wanted_state_memory(runners[0].state_bytes)


def default_kv_memory(runners: Sequence[Runner], context: int) -> int:
    for runner in runners:
        if isinstance(runner, Accelerated):
            runner.warm_up()  # again, as loading another model has given the first one's working memory back
    free = free_memory(runners[0].device)
    if not runners[0].device.startswith("cuda"):
        return min(max(CPU_KV_MEMORY, full_context_bytes(runners, context)), free // 2)
    # With our attention kernel the largest step has already run, so torch has reserved the activations' memory.
    return int(free * (0.9 if fast_parts(runners[0]).get("attention") else 0.75))


def open_caches(runners: Sequence[Runner], settings: Settings, context: int) -> tuple[list[Cache], int]:
    """Open a cache for each runner, all of about the same length. Also returns the context that the first holds."""
    memory = settings.kv_memory or default_kv_memory(runners, context)
    token_bytes, needed = sum(runner.token_bytes for runner in runners), full_context_bytes(runners, context)
    try:
        caches = [runner.open_cache(memory * runner.token_bytes // token_bytes) for runner in runners]
    except (OSError, RuntimeError, OverflowError) as error:
        raise StartupError(f"--kv-memory: cannot set aside {memory >> 20}MB: {first_line(error)}") from error
    capacity = caches[0].capacity
    if capacity >= context:
        return caches, context
    advice = f"a context of {context} needs --kv-memory {(needed >> 20) + 1}MB"
    if settings.context or capacity < MIN_CONTEXT:
        raise StartupError(f"the KV cache holds only {capacity} tokens: {advice}")
    log.warning("The context is cut to the %d tokens that the KV cache holds: %s", capacity, advice)
    return caches, capacity


def add_tiers(cache: Cache, runner: Runner, fingerprint: str, settings: Settings, context: int) -> None:
    """Give a paged cache its host and disk tiers."""
    if not (memory := cache.memory) or runner.device == "mps":  # offloading needs a second thread, which MPS forbids
        if settings.host_cache or settings.disk_cache:
            raise StartupError(
                f"--host-cache and --disk-cache: the {runner.name} runner on {runner.device} has no lower tiers"
            )
        return
    host = settings.host_cache
    if host is None:
        host = 0 if runner.device == "cpu" else min(HOST_CACHE, free_host_memory() // 4)
    identity = f"{fingerprint} {runner.name} {runner.precision}"
    files, disk = _open_files(settings, identity, memory)
    if checkpoints := cache.checkpoints:
        host, disk, states = host // 2, disk // 2, checkpoints.memory
        state_files = _open_files(settings, identity, states)[0] if files else None
        checkpoints.add_tiers(_host_pages(states, host), state_files, disk // states.page_bytes)
    cache.add_tiers(_host_pages(memory, host), files, disk // memory.page_bytes, context)


def _open_files(settings: Settings, identity: str, memory: PageMemory) -> tuple[PageFiles | None, int]:
    """Also returns the disk budget."""
    if settings.disk_cache == 0:
        with suppress(OSError):
            remove_expired(settings.cache_dir)  # an earlier start may have had a disk tier
        return None, 0
    try:
        files = PageFiles(settings.cache_dir, f"{identity} {memory.layout}", memory.page_bytes)
        return files, settings.disk_cache or min(DISK_CACHE, shutil.disk_usage(files.folder).total // 20)
    except OSError as error:
        if settings.disk_cache:
            raise StartupError(f"--disk-cache: cannot use {settings.cache_dir}: {first_line(error)}") from error
        log.warning("KV is not kept on disk, as --cache-dir cannot be used: %s", first_line(error))
        return None, 0


def _host_pages(memory: PageMemory, size: int) -> int:
    """Set aside `size` bytes for the host tier, and return how many pages that holds."""
    if isinstance(memory, TensorPages):
        memory.pin_host_memory(size // memory.page_bytes)
    return size // memory.page_bytes
