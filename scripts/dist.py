"""Writes the collection's tarball, with the binaries of both architectures, and SHA256SUMS."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab import tools
from plugins.plugin_utils import cargo
from scripts import build, licences, version

# Named one by one, so that no stray file of a checkout is published.
FILES = (
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "Cargo.lock",
    "Cargo.toml",
    "Containerfile",
    "LICENSE",
    "README.md",
    "galaxy.yml",
)
FOLDERS = ("docs", "meta", "playbooks", "plugins", "roles", "src")

# Every task uploads its binary to every node, and Galaxy refuses large collections.
LARGEST_NODE_MODULE = 5_000_000
LARGEST_TARBALL = 16_000_000


def tarball_name() -> str:
    return f"unproxy-kube-{version.current()}.tar.gz"


def pack(binaries: dict[str, Path], output: Path) -> Path:
    """`binaries` has a folder for each architecture."""
    with tempfile.TemporaryDirectory() as name:
        stage = Path(name)
        for file in FILES:
            shutil.copy(tools.ROOT / file, stage)
        for folder in FOLDERS:
            ignore = shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(tools.ROOT / folder, stage / folder, ignore=ignore)
        for architecture, built in binaries.items():
            libexec = stage / "libexec" / architecture
            libexec.mkdir(parents=True)
            for binary, aliases in cargo.BINARIES.items():
                shutil.copy(built / binary, libexec)
                for alias in aliases:
                    (libexec / alias).symlink_to(binary)
        (stage / "libexec/THIRD-PARTY-LICENSES.txt").write_text(licences.notices(binaries))
        galaxy = [str(tools.ansible("ansible-galaxy")), "collection", "build", "--force"]
        subprocess.run(
            [*galaxy, f"--output-path={output}", stage],
            env=tools.ansible_environment(),
            stdin=subprocess.DEVNULL,
            check=True,
        )
    return output / tarball_name()


def check_size(path: Path, limit: int) -> None:
    if path.stat().st_size >= limit:
        sys.exit(f"{path} has {path.stat().st_size} bytes, and must stay under {limit}")


def main() -> None:
    # These two may refuse, which is better learnt before minutes of compiling.
    version.current()
    licences.glibc_notices()
    binaries = {architecture: build.build(architecture) for architecture in cargo.ARCHITECTURES}
    for folder in binaries.values():
        check_size(folder / "rollout_node", LARGEST_NODE_MODULE)
    tarball = pack(binaries, tools.ROOT / "dist")
    check_size(tarball, LARGEST_TARBALL)
    digest = hashlib.sha256(tarball.read_bytes()).hexdigest()
    tarball.with_name("SHA256SUMS").write_text(f"{digest}  {tarball.name}\n")


if __name__ == "__main__":
    main()
