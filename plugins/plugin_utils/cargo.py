# SPDX-License-Identifier: Apache-2.0
"""How the static binaries are compiled, for a release and on first use alike."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from pathlib import Path

ARCHITECTURES = ("x86_64", "aarch64")
NODE_MODULES = ("netfilter_purge", "ipvs_purge", "kube_proxy_info")
CLUSTER_MODULES = ("kube_proxy_remove", "kube_proxy_switch")
MODULES = NODE_MODULES + CLUSTER_MODULES
# Each file is a private module of the roles, and also the others when called by their names.
BINARIES = {"rollout_node": NODE_MODULES, "rollout_cluster": CLUSTER_MODULES}
BINARY_OF = {name: binary for binary, others in BINARIES.items() for name in (binary, *others)}


def target(architecture: str) -> str:
    return f"{architecture}-unknown-linux-gnu"


def arguments(modules: Sequence[str], architecture: str, target_dir: Path) -> list[str]:
    # Without --target, cargo would link its build scripts and macros statically too, and fail.
    words = ["build", "--release", "--locked", f"--target={target(architecture)}"]
    words += [f"--target-dir={target_dir}", *(f"--bin={module}" for module in modules)]
    if "rollout_cluster" not in modules:
        words.append("--no-default-features")
    return words


def environment(architecture: str) -> dict[str, str]:
    flags = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"]
    flags += ["-Cforce-unwind-tables=no"]  # A tenth of a binary, and a panic never unwinds.
    # This form overrides RUSTFLAGS and cargo's config files, which could undo the static link.
    variables = {**os.environ, "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(flags)}
    if architecture != platform.machine():
        linker = f"CARGO_TARGET_{target(architecture).upper().replace('-', '_')}_LINKER"
        variables.setdefault(linker, f"{architecture}-linux-gnu-gcc")
    return variables


def output(module: str, architecture: str, target_dir: Path) -> Path:
    return target_dir / target(architecture) / "release" / module
