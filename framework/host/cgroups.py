"""Where Linux keeps the limits of a container or a batch job."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """The folders (v1 or v2) of this process's group and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may be told the host's path for its group, yet see that group at the mount's top.
        inner = PurePosixPath(group.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            yield from (root / "sys/fs/cgroup" / mount / level for level in (inner, *inner.parents))
