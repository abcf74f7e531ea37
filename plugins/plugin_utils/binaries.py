# SPDX-License-Identifier: Apache-2.0
"""Find a module's binary on the controller, compiling it if the collection has none."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

from ansible.errors import AnsibleActionFail
from ansible.module_utils.parsing.convert_bool import boolean
from ansible.utils.display import Display

from . import cargo

# Resolved, because a checkout that serves as a collections path reaches this file through links.
ROOT = Path(__file__).resolve().parents[2]


def find(module: str, architecture: str) -> Path:
    override = os.environ.get("UNPROXY_BIN")
    if override and architecture == platform.machine():
        binary = Path(override, module).resolve()
        if not binary.is_file():
            raise AnsibleActionFail(f"UNPROXY_BIN is set, but {binary} does not exist")
        return binary
    bundled = ROOT / "libexec" / architecture / module
    return bundled if bundled.is_file() else _compile_once(cargo.BINARY_OF[module], architecture)


def _compile_once(module: str, architecture: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unproxy"
    folder = cache / _source_digest()
    binary = folder / architecture / module
    if binary.is_file():
        return binary
    if not boolean(os.environ.get("UNPROXY_COMPILE") or True, strict=False):
        raise _no_binary(module, architecture, "UNPROXY_COMPILE forbids compiling it")
    if not shutil.which("cargo"):
        raise _no_binary(module, architecture, "cargo is not on the controller's PATH")
    try:
        binary.parent.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Another fork may have compiled it while this one waited.
            if not binary.is_file():
                _compile(module, architecture, folder / "target").replace(binary)
    except OSError as error:
        cause = f"compiling it into {cache} (XDG_CACHE_HOME moves that) failed: {error}"
        raise _no_binary(module, architecture, cause) from error
    return binary


def _compile(module: str, architecture: str, target_dir: Path) -> Path:
    Display().warning(
        f"This copy of unproxy.kube has no binaries: compiling {module} for {architecture}, "
        f"once, in {target_dir.parent}. That takes a few minutes."
    )
    done = subprocess.run(
        ["cargo", *cargo.arguments([module], architecture, target_dir), "--quiet"],
        cwd=ROOT,
        env=cargo.environment(architecture),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise _no_binary(module, architecture, f"cargo failed: {done.stderr.strip()[-2000:]}")
    return cargo.output(module, architecture, target_dir)


def _source_digest() -> str:
    digest = hashlib.sha256()
    recipe = [ROOT / "Cargo.toml", ROOT / "Cargo.lock", Path(cargo.__file__).resolve()]
    for path in [*recipe, *sorted((ROOT / "src").rglob("*"))]:
        if path.is_file():
            digest.update(os.fsencode(path.relative_to(ROOT)) + b"\0")
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _no_binary(module: str, architecture: str, cause: str) -> AnsibleActionFail:
    needs = "Rust"
    if architecture != platform.machine():
        needs += f" with the target {cargo.target(architecture)} and {architecture}-linux-gnu-gcc"
    return AnsibleActionFail(
        f"{ROOT / 'libexec' / architecture} has no {module} for this {architecture} host, and "
        f"{cause}. Either install the release tarball of unproxy.kube, which has the binaries, "
        f"or let the first use compile them: that needs {needs} on the controller."
    )
