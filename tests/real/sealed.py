"""Hosts on which kubelet may run: with every namespace but the user's, and a root in memory."""

import contextlib
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from lab.hosts import Host, Lab, LabError, holding
from real import cgroups

LAB = "real-cluster"
# A cluster that a killed test left behind ends by itself.
LIFETIME_SECONDS = 3600
NAMESPACES = ["--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts"]
PATH = "/opt/runtime/bin:/opt/kubernetes:/usr/sbin:/usr/bin"

KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
"""They belong to the whole machine, and kubelet sets them unless it finds these values."""


@contextlib.contextmanager
def sealed_lab() -> Iterator[Lab]:
    """There is one at a time. What a killed run left goes first."""
    lab = Lab(LAB)
    lab.destroy()
    cgroups.remove()
    try:
        cgroups.create()
        yield lab
    finally:
        lab.destroy()
        cgroups.remove()


def add(lab: Lab, name: str, shared: dict[str, Path]) -> Host:
    """`shared` has the machine's folders that the host can read, by their place there."""
    command = [
        *_joining(cgroups.add_host(name)),
        *("setsid", "unshare", *NAMESPACES, "--fork", "--kill-child", "--propagation=private"),
        *(str(Path(__file__).with_name("boot")), name, str(lab.folder / "root")),
        str(LIFETIME_SECONDS),
        " ".join(f"{name}={value}" for name, value in KUBELET_SYSCTLS.items()),
        " ".join(map(str, cgroups.tops())),
        *(f"{folder}:{place}" for place, folder in shared.items()),
    ]
    log = lab.folder / f"{name}.boot"
    lab.folder.mkdir(exist_ok=True)
    with open(log, "w") as output:
        parent = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    while not log.read_text().endswith("ready\n"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            parent.wait(0.05)
            raise LabError(f"{name} did not start: {log.read_text()}")
    pid = int(subprocess.check_output(["pgrep", f"--parent={parent.pid}"]))
    enter = [
        *_joining(cgroups.make_room(name)),
        *("nsenter", f"--target={pid}", *NAMESPACES, "--root", "--wd"),
        *("/usr/bin/env", "-i", f"PATH={PATH}", "HOME=/root", "LC_ALL=C.UTF-8"),
    ]
    return lab.adopt(holding(name, pid, shlex.join(enter)))


def network_of(name: str, pid: int) -> Host:
    """For running this machine's programs in the network of a sealed host or of a pod."""
    return holding(name, pid, f"nsenter --target={pid} --net")


def _joining(folders: list[Path]) -> list[str]:
    joins = [f"echo $$ >{shlex.quote(str(folder / 'cgroup.procs'))}" for folder in folders]
    return ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "sh"]
