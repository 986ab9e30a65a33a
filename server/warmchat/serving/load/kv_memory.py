"""Sizes the KV cache and its lower tiers."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, runtime_checkable

from warmchat.cache.disk.files import PageFiles, remove_expired
from warmchat.cache.hybrid import MAX_SLOTS, wanted_state_memory
from warmchat.cache.interface import Cache
from warmchat.cache.types import PageMemory
from warmchat.errors import StartupError, first_line
from warmchat.models.memory import free_host_memory, free_memory
from warmchat.runners.interface import Accelerated, Runner, fast_parts
from warmchat.settings import Settings

log = logging.getLogger(__name__)

MIN_CONTEXT = 8
SPARE_TOKENS = 64  # beyond a full context, as a cache is rounded down to whole pages
CPU_KV_MEMORY = 2 << 30
KV_SHARE = 0.25  # of the budget, that one model's KV gets unless a full context needs more
HOST_CACHE = 32 << 30
DISK_CACHE = 8 << 30


@runtime_checkable
class Pinnable(Protocol):
    """Pages on a device whose copies to the host are quicker in memory that was set aside for them."""

    def pin_host_memory(self, pages: int) -> None: ...


def full_context_bytes(runner: Runner, context: int) -> int:
    """The memory with which the runner's cache holds one full context, beside its recurrent states."""
    kv, states = (context + SPARE_TOKENS) * runner.token_bytes, wanted_state_memory(runner.state_bytes)
    if fast_parts(runner).get("layers"):  # CUDA's fused layers give states half of the cache, however large it is
        states = max(states, min(kv, MAX_SLOTS * runner.state_bytes))
    return kv + states


def size_kv(
    runners: Sequence[Runner],
    context: int,
    requested: int | None,
    budget: int | None = None,
    weights: int = 0,
    *,
    unloaded: int = 0,
) -> list[int]:
    """The memory for each runner's cache. Together they get what is `requested`, or else a default.

    Each gets a full context first, if all can. The rest is divided so that it gives each as many tokens.
    `unloaded` is the part of the `weights` that the free memory still includes.
    """
    full = [full_context_bytes(runner, context) for runner in runners]
    memory = requested or _default_kv(runners, sum(full), budget, weights, unloaded)
    first = full if memory >= sum(full) else [0] * len(runners)
    rest, token_bytes = memory - sum(first), sum(runner.token_bytes for runner in runners)
    return [size + rest * runner.token_bytes // token_bytes for size, runner in zip(first, runners, strict=True)]


def _default_kv(runners: Sequence[Runner], full_context: int, budget: int | None, weights: int, unloaded: int) -> int:
    """The usual size, or one full context if that is more, but at most a share of what the weights leave."""
    is_cuda = runners[0].device.startswith("cuda")
    if budget:
        left = budget - weights if weights < budget else budget  # the latter under --no-memory-check
    else:
        for runner in runners:
            if isinstance(runner, Accelerated):
                runner.warm_up()  # again, as loading a draft model has freed the first runner's working memory
        free = free_memory(runners[0].device)
        left = free - unloaded if unloaded < free else free
    share = 0.5
    if is_cuda and not budget:
        # With our attention kernel the largest step has already run, so torch has reserved the activations' memory.
        share = 0.9 if fast_parts(runners[0]).get("attention") else 0.75
    usual = min(left if is_cuda else CPU_KV_MEMORY, KV_SHARE * budget if budget else left)
    return int(min(max(usual, full_context), share * left))


def open_caches(
    runners: Sequence[Runner], settings: Settings, context: int, sizes: Sequence[int] = ()
) -> tuple[list[Cache], int]:
    """Open a cache for each runner, of the planned size if there is one. Also returns the context that fits."""
    sizes = sizes or size_kv(runners, context, settings.kv_memory)
    try:
        caches = [runner.open_cache(size) for runner, size in zip(runners, sizes, strict=True)]
    except (OSError, RuntimeError, OverflowError) as error:
        raise StartupError(f"--kv-memory: cannot set aside {sum(sizes) >> 20}MB: {first_line(error)}") from error
    capacity = caches[0].capacity
    if capacity >= context:
        return caches, context
    needed = sum(full_context_bytes(runner, context) for runner in runners)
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
    if saved_states := cache.saved_states:
        host, disk, states = host // 2, disk // 2, saved_states.memory
        state_files = _open_files(settings, identity, states)[0] if files else None
        saved_states.add_tiers(_host_pages(states, host), state_files, disk // states.page_bytes)
    cache.add_tiers(_host_pages(memory, host), files, disk // memory.page_bytes, context)


def _open_files(settings: Settings, identity: str, memory: PageMemory) -> tuple[PageFiles | None, int]:
    """Open the disk tier's folder, and return it with the bytes that it may hold."""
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
    if isinstance(memory, Pinnable):
        memory.pin_host_memory(size // memory.page_bytes)
    return size // memory.page_bytes
