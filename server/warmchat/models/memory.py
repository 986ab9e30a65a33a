"""How much memory is free, on a device or within the limits of this process's container."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

COMFORTABLE_SHARE = 0.75  # of the room; weights that need more leave too little for long chats


@dataclass(frozen=True)
class CgroupFiles:
    """What one version of Linux's control groups calls the memory controller's figures."""

    limit: str
    usage: str
    page_cache: tuple[str, str]  # lines of memory.stat; they leave out shared memory, which cannot be dropped


CGROUP_V2 = CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"))
CGROUP_V1 = CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


def free_memory(device: str) -> int:
    """An Apple GPU has no memory of its own, so it counts as the host."""
    if not device.startswith("cuda"):
        return free_host_memory()
    import torch

    return torch.cuda.mem_get_info(device)[0]


def free_host_memory(proc: Path = Path("/proc/self")) -> int:
    """The least that the machine or any enclosing control group has left. Reclaimable page cache counts as free."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):  # not Linux
        for group, names in _memory_cgroups(proc):
            with suppress(OSError, ValueError):  # the group has no limit, which version 2 writes as "max"
                free.append(_free_in_cgroup(group, names))
    return max(0, min(free))


def _free_in_cgroup(group: Path, names: CgroupFiles) -> int:
    limit, usage = (int((group / file).read_text()) for file in (names.limit, names.usage))
    page_cache = 0
    with suppress(OSError):  # some sandboxes have no memory.stat
        lines = (line.split() for line in (group / "memory.stat").read_text().splitlines())
        page_cache = sum(int(value) for key, value in lines if key in names.page_cache)
    return limit - max(0, usage - page_cache)


def _memory_cgroups(proc: Path) -> Iterator[tuple[Path, CgroupFiles]]:
    """The folders of this process's control group and of its ancestors, as far up as they are mounted."""
    memberships: dict[str, str] = {}  # by controller; version 2 has a single group, with an empty name
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), path)
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind == "cgroup2" and "" in memberships:
            own, names = PurePosixPath(memberships[""]), CGROUP_V2
        elif kind == "cgroup" and "memory" in options and "memory" in memberships:
            own, names = PurePosixPath(memberships["memory"]), CGROUP_V1
        else:
            continue
        # A container may have only its own group mounted, while its path is still given from the host's root.
        root, mount_point = mount.split(" ")[3:5]
        inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        for group in (inside, *inside.parents):
            yield Path(mount_point, group), names
