#!/usr/bin/env python3
"""Lab hosts: each has its own network, host name, /etc and /run, and shares all other files.

A sleeping process holds a host's namespaces, so the host outlives the program that made it and
nothing is mounted or linked on the machine itself.

    hosts.py create LAB HOST...
    hosts.py run LAB HOST COMMAND...
    hosts.py destroy LAB
"""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

# A lab that a killed test left behind ends by itself.
LIFETIME_SECONDS = 4 * 3600

BOOT = """
mount -t tmpfs -o mode=755 run /run
mkdir -p /run/lab/etc /run/lab/etc.work /run/lock
mount -t overlay etc -o lowerdir=/etc,upperdir=/run/lab/etc,workdir=/run/lab/etc.work /etc
mount -t sysfs sys /sys
echo "$1" >/proc/sys/kernel/hostname
rm -f /etc/hostname /etc/hosts /etc/resolv.conf /etc/machine-id
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
echo "$1" >/etc/hostname
printf '127.0.0.1 localhost\\n::1 localhost\\n127.0.1.1 %s\\n' "$1" >/etc/hosts
: >/etc/resolv.conf
ip link set lo up
echo ready
exec sleep "$2" >/dev/null 2>&1
"""

OVERLAY = """
layer=$(mktemp -d /run/lab/layer.XXXXXX)
mkdir "$layer/upper" "$layer/work"
mount -t overlay private -o "lowerdir=$1,upperdir=$layer/upper,workdir=$layer/work" "$1"
"""


class LabError(Exception):
    pass


@dataclass(frozen=True)
class Host:
    name: str
    pid: int
    """Of the process that holds the namespaces: what `ip link set ... netns` takes."""
    namespace: str
    machine_namespace: str
    enter: str = ""
    """The command line that leads here, for a host that `Lab.add` did not make."""

    def command(self, *words: str | Path) -> list[str]:
        """The command line that runs `words` here. It execs, so signals reach the program."""
        if self.namespace in (self.machine_namespace, _namespace_of(1)):
            raise LabError(f"refusing to run in the machine's own network namespace ({self.name})")
        if not self.alive():
            raise LabError(f"the lab host {self.name} is gone")
        if self.enter:
            return [*shlex.split(self.enter), *map(str, words)]
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        return [*enter, "env", f"--chdir={Path.cwd()}", *map(str, words)]

    def run(
        self, *words: str | Path, check: bool = True, timeout: float = 300, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        command = self.command(*words)
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, check=False, **options
        )
        if check and done.returncode:
            said = done.stdout + done.stderr
            raise LabError(f"{words} on {self.name} exited with {done.returncode}: {said}")
        return done

    def sh(self, script: str, *arguments: str | Path) -> str:
        """The output of a bash script that stops at its first failure."""
        return self.run("bash", "-euo", "pipefail", "-c", script, "bash", *arguments).stdout

    def start(self, *words: str | Path, **options: Any) -> subprocess.Popen[Any]:
        """A background process, which ends with the host at the latest."""
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(self.command(*words), **options)

    def write(self, path: str | Path, text: str) -> None:
        self.run("sh", "-ec", 'mkdir -p "${1%/*}"; cat >"$1"', "sh", path, input=text)

    def make_private(self, folder: str | Path) -> None:
        """From now on this host's changes to an existing folder are its own, as those to /etc."""
        self.sh(OVERLAY, folder)

    def alive(self) -> bool:
        return _namespace_of(self.pid) == self.namespace

    def stop(self) -> None:
        """Ends all that was started on this host, and with that its namespaces."""
        if not self.alive() or self.namespace == self.machine_namespace:
            return
        # While this is open, no other namespace can get the same number.
        with open(f"/proc/{self.pid}/ns/net"):
            while pids := list(_processes_in(self.namespace)):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.02)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


class Lab:
    """A set of hosts. Any process that knows the lab's name can use them."""

    def __init__(self, name: str | None = None) -> None:
        self.name = _checked(name or f"lab-{secrets.token_hex(4)}")
        self.folder = Path(tempfile.gettempdir(), f"unproxy-{self.name}")
        """For the lab's files. Every host sees it, and it goes with the lab."""

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def add(self, name: str) -> Host:
        record = self._record(name)
        if record.exists() and self.host(name).alive():
            raise LabError(f"the lab {self.name} already has a host {name}")
        return self.adopt(holding(name, _boot(name)))

    def adopt(self, host: Host) -> Host:
        """From now on it ends with the lab."""
        record = self._record(host.name)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(asdict(host)))
        return host

    def host(self, name: str) -> Host:
        try:
            return Host(**json.loads(self._record(name).read_text()))
        except FileNotFoundError:
            raise LabError(f"the lab {self.name} has no host {name}") from None

    def hosts(self) -> list[Host]:
        return [self.host(record.stem) for record in sorted(self.folder.glob("hosts/*.json"))]

    def inventory(self, groups: dict[str, list[str]], **variables: Any) -> Path:
        """Writes an Ansible inventory of these groups of hosts, with variables for all."""
        children: dict[str, Any] = {
            group: {"hosts": {name: {} for name in names}} for group, names in groups.items()
        }
        own = {"ansible_connection": "lab_host", "lab_name": self.name, "unproxy_listen": 1}
        variables = own | variables
        path = self.folder / "inventory.json"
        path.write_text(json.dumps({"all": {"children": children, "vars": variables}}))
        return path

    def destroy(self) -> None:
        for host in self.hosts():
            host.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _record(self, name: str) -> Path:
        return self.folder / "hosts" / f"{_checked(name)}.json"


def holding(name: str, pid: int, enter: str = "") -> Host:
    """The host whose namespaces that process is in."""
    return Host(name, pid, str(_namespace_of(pid)), os.readlink("/proc/self/ns/net"), enter)


def connect(one: Host, one_device: str, other: Host, other_device: str) -> None:
    """A cable between two hosts, with both ends up and no addresses."""
    peer = ["peer", "name", other_device, "netns", str(other.pid)]
    one.run("ip", "link", "add", "name", one_device, "up", "type", "veth", *peer)
    other.run("ip", "link", "set", "dev", other_device, "up")


def _boot(name: str) -> int:
    unshare = ["unshare", "--net", "--uts", "--mount", "--propagation=private"]
    reader, writer = os.pipe()
    # Not a Popen, which would complain of a child that is meant to outlive it.
    pid = os.posix_spawnp(
        unshare[0],
        [*unshare, "sh", "-ec", f"cd /\n{BOOT}", "sh", name, str(LIFETIME_SECONDS)],
        os.environ,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, writer, 1),
            (os.POSIX_SPAWN_DUP2, writer, 2),
        ],
        setsid=True,
    )
    os.close(writer)
    with open(reader) as output:
        said = output.read()
    if not said.endswith("ready\n"):
        os.waitpid(pid, 0)
        raise LabError(f"cannot make the host {name} (labs need root): {said}")
    return pid


def _checked(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise LabError(f"{name!r} cannot name a lab or a host")
    return name


def _namespace_of(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None


def _processes_in(namespace: str) -> Iterator[int]:
    pids = (int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    return (pid for pid in pids if _namespace_of(pid) == namespace)


def main() -> None:
    match sys.argv[1:]:
        case ["create", lab, *names] if names:
            for name in names:
                Lab(lab).add(name)
        case ["run", lab, name, *words] if words:
            command = Lab(lab).host(name).command(*words)
            os.execvp(command[0], command)
        case ["destroy", lab]:
            Lab(lab).destroy()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
