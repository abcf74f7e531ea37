"""The cgroups that cap the cluster, on cgroup v1 and v2."""

import contextlib
from pathlib import Path

from lab.api import eventually
from lab.hosts import LabError

MOUNT = Path("/sys/fs/cgroup")
NAME = "unproxy-real-cluster"
# The hosts' files are in memory, and count too.
MOST_BYTES = 6 << 30
MOST_TASKS = 8192


def is_v2() -> bool:
    return (MOUNT / "cgroup.controllers").exists()


def tops() -> dict[Path, Path]:
    """The cluster's cgroup in each hierarchy, by where that is mounted."""
    if is_v2():
        # Not below our own: a cgroup with processes cannot hand controllers down.
        return {MOUNT: MOUNT / NAME}
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        mount = MOUNT / (controllers.removeprefix("name=") or "unified")
        if mount.is_dir():
            found[mount] = mount / own.lstrip("/") / NAME
    return found


def caps() -> dict[Path, int]:
    if is_v2():
        return {MOUNT / NAME / "memory.max": MOST_BYTES, MOUNT / NAME / "pids.max": MOST_TASKS}
    return {
        tops()[MOUNT / "memory"] / "memory.limit_in_bytes": MOST_BYTES,
        tops()[MOUNT / "pids"] / "pids.max": MOST_TASKS,
    }


def create() -> None:
    if is_v2():
        control = MOUNT / "cgroup.subtree_control"
        if missing := {"cpu", "cpuset", "memory", "pids"} - set(control.read_text().split()):
            raise LabError(f"first run: echo {_enabling(sorted(missing))} >{control}")
    for top in tops().values():
        _make(top)
        _hand_down(top)
    for file, most in caps().items():
        file.write_text(str(most))


def add_host(name: str) -> list[Path]:
    """Returns the cgroups in which the host must start."""
    return [_make(top / name) for top in tops().values()]


def make_room(name: str) -> list[Path]:
    """Lets a started host make cgroups of its own. Returns those for its processes."""
    if not is_v2():
        return [top / name for top in tops().values()]
    own = MOUNT / NAME / name
    leaf = _make(own / "system")
    # One of them may be forking.
    while pids := (own / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (leaf / "cgroup.procs").write_text(pids[0])
    _hand_down(own)
    return [leaf]


def remove() -> None:
    """They can go once their processes have ended."""

    def are_gone() -> bool:
        for top in tops().values():
            for folder in sorted(top.glob("**/"), reverse=True):
                with contextlib.suppress(OSError):
                    folder.rmdir()
        return not any(top.exists() for top in tops().values())

    eventually(f"the cgroups {NAME} are empty", are_gone, 60)


def _make(cgroup: Path) -> Path:
    cgroup.mkdir()
    # On v1, a new cpuset has no processor and takes no process.
    for name in ("cpuset.cpus", "cpuset.mems"):
        if not is_v2() and (cgroup / name).exists():
            (cgroup / name).write_text((cgroup.parent / name).read_text())
    return cgroup


def _hand_down(cgroup: Path) -> None:
    if is_v2():
        available = (cgroup / "cgroup.controllers").read_text().split()
        (cgroup / "cgroup.subtree_control").write_text(_enabling(available))


def _enabling(controllers: list[str]) -> str:
    return " ".join(f"+{name}" for name in controllers)
