"""Reads the limits of this process's control groups, version 1 or 2. psutil and sysfs know nothing of them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
_MEMORY_USAGE_FILES = ("memory.current", "memory.usage_in_bytes")


def free_bytes(root: Path) -> float:
    """Returns how much more memory the groups allow, which is infinite if none has a limit.

    `root` is the folder that holds `proc` and `sys`, which is `/` except in tests.
    """
    room_bytes = math.inf
    for folder in _group_folders(root, "memory"):
        limit_bytes = min(_read_number(folder / name) for name in _MEMORY_LIMIT_FILES)
        if limit_bytes < math.inf:
            room_bytes = min(room_bytes, limit_bytes - _used_bytes(folder))
    return room_bytes


def quota_cores(root: Path) -> float:
    """Returns the tightest CPU quota as a number of cores, which is infinite if there is none.

    `root` is the folder that holds `proc` and `sys`, which is `/` except in tests.
    """
    cores = math.inf
    for folder in _group_folders(root, "cpu"):
        setting = _read_text(folder / "cpu.max")
        if not setting:  # Version 1 has a file for each of the two numbers.
            setting = f"{_read_text(folder / 'cpu.cfs_quota_us')} {_read_text(folder / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"(?P<quota_us>\d+) (?P<period_us>\d+)", setting):
            cores = min(cores, int(match["quota_us"]) / int(match["period_us"]))
    return cores


def _used_bytes(folder: Path) -> float:
    """Returns a group's usage without its cached files, which the kernel drops before it kills."""
    usage_bytes = min(_read_number(folder / name) for name in _MEMORY_USAGE_FILES)
    if usage_bytes == math.inf:
        return 0
    stats = dict(re.findall(r"(\w+) (\d+)", _read_text(folder / "memory.stat")))
    # In version 1, only the keys with `total_` include the groups below.
    cached_bytes = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
    return max(usage_bytes - cached_bytes, 0)


def _group_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the group and its ancestors, each of which may limit it. In a container, the mount's top is the group."""
    memberships = re.findall(r"^\d+:([^:]*):/(.*)$", _read_text(root / "proc/self/cgroup"), re.MULTILINE)
    for controllers, group in memberships:
        if not controllers:  # Version 2 has one hierarchy for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        yield mount / group
        yield from (mount / ancestor for ancestor in Path(group).parents)


def _read_number(path: Path) -> float:
    """Returns infinity for a file that is missing or says `max`."""
    text = _read_text(path)
    return int(text) if text.isdecimal() else math.inf


def _read_text(path: Path) -> str:
    """Returns a file's stripped text, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
