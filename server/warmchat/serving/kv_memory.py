"""Sizes the KV cache and its lower tiers."""

import logging
import shutil
from collections.abc import Sequence

import psutil

from warmchat.cache.disk.files import PageFiles
from warmchat.cache.interface import Cache
from warmchat.errors import StartupError, first_line
from warmchat.runners.interface import Runner, fast_parts
from warmchat.runners.selection import free_memory
from warmchat.settings import Settings

log = logging.getLogger(__name__)

LEAST_CONTEXT = 8
CPU_KV_MEMORY = 2 << 30
DISK_CACHE = 8 << 30


def open_caches(runners: Sequence[Runner], settings: Settings, context: int) -> tuple[list[Cache], int]:
    """A cache of about as many tokens for each runner, and the context that the first can hold."""
    memory, device = settings.kv_memory, runners[0].device
    token_bytes = sum(runner.token_bytes for runner in runners)
    if memory is None:
        free, roomy = free_memory(device), max(CPU_KV_MEMORY, (context + 64) * token_bytes)
        # The fast path's largest step has been run by now, and torch has kept its memory.
        share = 0.9 if fast_parts(runners[0]).get("attention") else 0.75
        memory = int(free * share) if device.startswith("cuda") else min(roomy, free // 2)
    try:
        caches = [runner.open_cache(memory * runner.token_bytes // token_bytes) for runner in runners]
    except (OSError, RuntimeError, OverflowError) as error:
        raise StartupError(f"--kv-memory: cannot set aside {memory >> 20}MB: {first_line(error)}") from error
    capacity = caches[0].capacity
    if capacity >= context:
        return caches, context
    wanted = f"a context of {context} needs --kv-memory {((context + 64) * token_bytes >> 20) + 1}MB"
    if settings.context or capacity < LEAST_CONTEXT:
        raise StartupError(f"the KV cache holds only {capacity} tokens: {wanted}")
    log.warning("The context is cut to the %d tokens that the KV cache holds: %s", capacity, wanted)
    return caches, capacity


def add_tiers(cache: Cache, runner: Runner, fingerprint: str, settings: Settings, context: int) -> None:
    if not (memory := cache.memory) or runner.device == "mps":  # which only one thread may use
        if settings.host_cache or settings.disk_cache:
            raise StartupError(
                f"--host-cache and --disk-cache: the {runner.name} runner on {runner.device} has no lower tiers"
            )
        return
    host, disk, files = settings.host_cache, settings.disk_cache, None
    if host is None:
        host = 0 if runner.device == "cpu" else psutil.virtual_memory().available // 4
    page_bytes = memory.page_bytes
    if disk != 0:
        identity = f"{fingerprint} {runner.name} {runner.precision} {memory.layout}"
        try:
            files = PageFiles(settings.cache_dir, identity, page_bytes)
            disk = disk or min(DISK_CACHE, shutil.disk_usage(files.folder).total // 20)
        except OSError as error:
            if disk:
                raise StartupError(f"--disk-cache: cannot use {settings.cache_dir}: {first_line(error)}") from error
            log.warning("KV is not kept on disk, as --cache-dir cannot be used: %s", first_line(error))
    pinned_bytes = page_bytes if runner.device == "cpu" else 1 << (page_bytes - 1).bit_length()  # torch rounds it up
    cache.add_tiers(host // pinned_bytes, files, (disk or 0) // page_bytes, context)
