"""Finds the control groups that limit this process, in either version of the hierarchy."""

from pathlib import Path, PurePosixPath

from moorage.plugins.llama.backends.sysfs import read


def folders(root: Path, controller: str) -> list[Path]:
    """The process's group and its ancestors, each of which may set a limit.

    Some may not exist: a container is told the host's path, but has its own group mounted as the top.
    """
    mount, group = parse_membership(read(root / "proc/self/cgroup"), controller)
    top = root / "sys/fs/cgroup" / mount
    parts = PurePosixPath(group.lstrip("/")).parts
    if ".." in parts:  # the group lies outside this namespace
        return [top]
    return [top.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]


def parse_membership(text: str, controller: str) -> tuple[str, str]:
    """The mount's name (empty for version 2) and the group. Version 1 wins: a mixed system lists both."""
    unified = "/"
    for line in text.splitlines():
        controllers, found, group = line.partition(":")[2].partition(":")
        if found and controller in controllers.split(","):
            return controller, group
        if found and not controllers:
            unified = group
    return "", unified
