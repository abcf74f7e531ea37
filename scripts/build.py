"""Compiles the static binaries, and puts this machine's in target/release/."""

import argparse
import filecmp
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from lab.tools import ROOT, TOOLS
from plugins.plugin_utils import cargo

TARGET_DIR = ROOT / "target"


def rust_program(name: str) -> str:
    """One toolchain builds both architectures: the one that `scripts/setup cross` added, if any."""
    added = TOOLS / "rust-1.94/bin" / name
    return str(added) if added.exists() else name


def build(architecture: str) -> Path:
    """Returns the folder that has the binaries."""
    arguments = cargo.arguments(list(cargo.BINARIES), architecture, TARGET_DIR)
    environment = cargo.environment(architecture) | {"RUSTC": rust_program("rustc")}
    command = [rust_program("cargo"), *arguments]
    if subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode:
        sys.exit(f"the build for {architecture} failed")
    return cargo.output("rollout_node", architecture, TARGET_DIR).parent


def install(binary: Path, destination: Path) -> None:
    if not (destination.exists() and filecmp.cmp(binary, destination, shallow=False)):
        # By a rename, since the old one may be running.
        os.replace(shutil.copy(binary, f"{destination}.new"), destination)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    built = build(platform.machine())
    for module, binary in cargo.BINARY_OF.items():
        install(built / binary, TARGET_DIR / "release" / module)


if __name__ == "__main__":
    main()
