"""The limits of this process's control groups, version 1 or 2. /proc/meminfo and sysfs know nothing of them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path


def free_bytes(root: Path) -> float:
    """Cached files count as free: the kernel drops them before it kills."""
    room = math.inf
    for folder in _folders(root, "memory"):
        limit = min(_number(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        used = min(_number(folder / name) for name in ("memory.current", "memory.usage_in_bytes"))
        if limit < math.inf:
            counts = dict(re.findall(r"(\w+) (\d+)", _text(folder / "memory.stat")))
            cached = sum(
                int(counts.get(f"total_{key}", counts.get(key, 0))) for key in ("active_file", "inactive_file")
            )
            room = min(room, limit - (max(used - cached, 0) if used < math.inf else 0))
    return room


def cpu_quota(root: Path) -> float:
    """In cores."""
    quotas = [math.inf]
    for folder in _folders(root, "cpu"):
        text = (
            _text(folder / "cpu.max") or f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
        )
        if found := re.fullmatch(r"(\d+) (\d+)", text):
            quotas.append(int(found[1]) / int(found[2]))
    return min(quotas)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The group and its ancestors, each of which may limit it. In a container, the mount's top is the group itself."""
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / path for path in (Path(group), *Path(group).parents))


def _number(path: Path) -> float:
    return int(text) if (text := _text(path)).isdecimal() else math.inf


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
