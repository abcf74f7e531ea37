"""The container runtime and the images, made of Debian's packages and the programs at hand."""

import hashlib
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from lab import tools
from scripts import version

RUNTIME = tools.TOOLS / "container-runtime"
REGISTRY = "registry.example"
PAUSE = f"{REGISTRY}/pause:3.10.1"
ETCD_TAG = "3.4.23"
CONTROL_PLANE = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")

PACKAGES = {
    "containerd": {"bin": ["bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr"]},
    "runc": {"bin": ["sbin/runc"]},
    "containernetworking-plugins": {
        "cni": [f"lib/cni/{name}" for name in ("bridge", "host-local", "loopback", "portmap")]
    },
}
# conda-forge's Go programs need it, though ldd does not say so.
LOADER = Path("/lib64/ld-linux-x86-64.so.2")


def unpack_runtime() -> None:
    """Nothing is installed, since the package would start containerd on the machine."""
    if RUNTIME.exists():
        return
    with tempfile.TemporaryDirectory(dir=tools.TOOLS) as name:
        work = Path(name)
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=work, check=True)
        for package, folders in PACKAGES.items():
            subprocess.run(["dpkg", "-x", *work.glob(f"{package}_*.deb"), work], check=True)
            for folder, files in folders.items():
                (work / "runtime" / folder).mkdir(parents=True, exist_ok=True)
                for file in files:
                    shutil.copy(work / "usr" / file, work / "runtime" / folder)
        (work / "runtime").rename(RUNTIME)


def build(folder: Path) -> None:
    """Writes NAME.tar for each image."""
    tag = f"v{tools.KUBERNETES}"
    for name in CONTROL_PLANE:
        _write(folder, f"{name}:{tag}", {f"usr/local/bin/{name}": tools.kubernetes(name)})
    _write(folder, f"etcd:{ETCD_TAG}", {"usr/local/bin/etcd": Path("/usr/bin/etcd")})

    names = [f"ip{six}tables{end}" for six in ("", "6") for end in ("", "-save", "-restore")]
    iptables = {f"usr/sbin/{name}": Path("/usr/sbin/xtables-nft-multi") for name in names}
    others = [Path("/usr/sbin", name) for name in ("conntrack", "ipset", "nft")]
    others += [Path("/etc/protocols"), *Path("/usr/lib/x86_64-linux-gnu/xtables").iterdir()]
    proxy = {"usr/local/bin/kube-proxy": tools.kubernetes("kube-proxy")}
    _write(folder, f"kube-proxy:{tag}", proxy | iptables | _in_place(others))

    busybox = {"busybox": Path("/usr/bin/busybox")}
    _write(folder, PAUSE.partition("/")[2], busybox, ["/busybox", "sleep", "86400"])
    purges = {name: tools.binary(name) for name in ("ipvs_purge", "netfilter_purge")}
    _write(folder, f"unproxy:{version.current()}", purges)


def _in_place(files: Iterable[Path]) -> dict[str, Path]:
    return {str(file.relative_to("/")): file for file in files}


def _write(
    folder: Path, image: str, files: dict[str, Path], entrypoint: list[str] | None = None
) -> None:
    """A Docker archive with one layer: the files by their place, and the libraries they need."""
    linked = subprocess.run(["ldd", *files.values()], capture_output=True, text=True, check=False)
    libraries = map(Path, re.findall(r"=> (/\S+)", linked.stdout))
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work = Path(name)
        root = work / "root"
        for empty in ("run", "tmp", "usr/lib"):
            (root / empty).mkdir(parents=True)
        # As on Debian, so that a pod can borrow its node's /usr.
        (root / "lib").symlink_to("usr/lib")
        for place, file in (files | _in_place([LOADER, *libraries])).items():
            (root / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, root / place)
        with tarfile.open(work / "layer.tar", "w") as layer:
            for entry in root.iterdir():
                layer.add(entry, entry.name)
        digest = hashlib.sha256((work / "layer.tar").read_bytes()).hexdigest()
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"], "Entrypoint": entrypoint},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        tags = [f"{REGISTRY}/{image}"]
        manifest = {"Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"]}
        (work / "config.json").write_text(json.dumps(config))
        (work / "manifest.json").write_text(json.dumps([manifest]))
        with tarfile.open(folder / f"{image.partition(':')[0]}.tar", "w") as archive:
            for member in ("manifest.json", "config.json", "layer.tar"):
                archive.add(work / member, member)
