"""The number of CPUs that this process can use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_allowed_cpus() -> int:
    """Return the number of CPUs in the affinity mask."""
    return os.process_cpu_count() or 1


def count_usable_cpus() -> int:
    """Return the number of allowed CPUs, limited by any cgroup quota such as that of `docker run --cpus`."""
    return min([count_allowed_cpus(), *map(math.ceil, _read_cgroup_quotas())])


def _read_cgroup_quotas() -> Iterator[float]:
    """Yield the quota, in CPUs, of each cgroup that contains this process and has one."""
    for line in _read_text(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own cgroup at the root, under a path that may name the host's hierarchy.
        relative_path = PurePosixPath(group.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            if controllers:  # cgroup v1
                directory = CGROUP_ROOT / "cpu" / ancestor
                fields = [
                    _read_text(directory / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
                ]
            else:
                fields = _read_text(CGROUP_ROOT / ancestor / "cpu.max").split()
            if fields and all(map(str.isdigit, fields)):  # "max" and "-1" mean unlimited.
                yield int(fields[0]) / int(fields[1])


def _read_text(path: Path) -> str:
    """Return the content of `path`, or an empty string where the system has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
