"""Finds the cgroups that hold this process, which on Linux may limit its cores and its memory."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Yield the folder and the version of each cgroup that holds this process and may set limits for `controller`."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        relative = Path(group.lstrip("/"))
        for part in (relative, *relative.parents):
            yield mount / part, 1 if controllers else 2


def read_text(path: Path) -> str:
    """Return a file's stripped text, or an empty string if it can't be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
