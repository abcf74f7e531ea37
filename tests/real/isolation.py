"""Whether a host can change the machine, and whether one has. Everything here only reads."""

import difflib
import os
import re
import subprocess
from pathlib import Path

from lab.hosts import Host
from real import cgroups
from real.sealed import KUBELET_SYSCTLS

MACHINE_SYSCTLS = [
    *KUBELET_SYSCTLS,
    "fs/file-max",
    "fs/nr_open",
    "kernel/hostname",
    "net/ipv4/conf/all/route_localnet",
    "net/ipv4/ip_forward",
    "net/netfilter/nf_conntrack_buckets",
    "net/netfilter/nf_conntrack_max",
]
NODE_FOLDERS = "/etc/{cni,containerd,kubernetes} /opt/cni /run/containerd /var/log/pods"
NODE_FOLDERS += " /var/lib/{cni,containerd,etcd,kubelet}"
NO_DISK = {"cgroup", "cgroup2", "devpts", "overlay", "proc", "tmpfs"}


def machine_state() -> list[str]:
    """What a kubelet, a runtime or a kube-proxy that got out would change."""
    script = f"""
        nft --stateless list ruleset || exit
        grep . /proc/net/ip{{,6}}_tables_names
        (cd /proc/sys && grep . {" ".join(MACHINE_SYSCTLS)})
        findmnt --raw --noheadings --output TARGET
        ls -d /sys/class/net/* /sys/fs/cgroup/{{,*/}}kubepods* {NODE_FOLDERS}
        true
    """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def changes_since(before: list[str]) -> list[str]:
    now = machine_state()
    # These appear when the first rule in any namespace loads the kernel's module.
    if not any(it.startswith("net/netfilter/") for it in before):
        now = [it for it in now if not it.startswith("net/netfilter/")]
    return [it for it in difflib.ndiff(before, now) if it[0] in "+-"]


def leaks(host: Host) -> list[str]:
    """Each way in which a program on the host could reach the machine."""
    found = [
        f"it shares the {kind} namespace"
        for kind in ("cgroup", "ipc", "mnt", "net", "pid", "uts")
        if host.sh(f"readlink /proc/self/ns/{kind}").strip() == os.readlink(f"/proc/self/ns/{kind}")
    ]
    for mount, top in cgroups.tops().items():
        seen, own = Path(f"/proc/{host.pid}/root{mount}"), top / host.name
        if not (seen.exists() and own.exists() and seen.samefile(own)):
            found.append(f"its {mount} is not {own}")
    memberships = host.sh("cat /proc/self/cgroup").splitlines()
    found += [f"its programs run in the cgroup {it}" for it in memberships if "/.." in it]
    found += [
        f"{file} is not {most}"
        for file, most in cgroups.caps().items()
        if not file.exists() or file.read_text().strip() != str(most)
    ]
    if devices := host.sh("find /dev -type b").split():
        found.append(f"it has the disk {devices[0]}")
    return found + _leaky_mounts(host)


def _leaky_mounts(host: Host) -> list[str]:
    table = host.sh("findmnt --raw --noheadings --output TARGET,FSTYPE,VFS-OPTIONS,PROPAGATION")
    # Of several on one folder, the last hides the others.
    mounts = {target: rest for target, *rest in map(str.split, table.splitlines())}
    writable = {it: kind for it, (kind, options, _) in mounts.items() if options.startswith("rw")}
    found = [f"it can write to {it}" for it, kind in writable.items() if kind not in NO_DISK]
    found += [f"{it} follows another mount" for it, rest in mounts.items() if "slave" in rest[2]]
    if _peer_groups(host.pid) & _peer_groups(os.getpid()):
        found.append("its mounts spread to the machine")
    if writable.get("/") != "tmpfs":
        found.append("its root is not in memory")
    if "/proc/sys" in writable or "/proc/sys" not in mounts:
        found.append("it can write to /proc/sys")
    decoys = {name: writable.get(f"/proc/sys/{name}") for name in KUBELET_SYSCTLS}
    return found + [f"{name} is the machine's" for name, kind in decoys.items() if kind != "tmpfs"]


def _peer_groups(pid: int) -> set[str]:
    return set(re.findall(r" shared:(\d+)", Path(f"/proc/{pid}/mountinfo").read_text()))
