"""The notices that must travel with the static binaries."""

import glob
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lab.tools import ROOT
from plugins.plugin_utils import cargo
from scripts.build import rust_program

PERMISSIVE = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0"),
    *("CDLA-Permissive-2.0", "ISC", "MIT", "MIT-0", "Unicode-3.0", "Unlicense", "Zlib"),
}
LICENCE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice|unlicense", re.IGNORECASE)
# Where Debian keeps glibc's notices, and where Fedora, SUSE and Arch do.
GLIBC_NOTICES = (
    "/usr/share/doc/libc6/copyright:/usr/share/common-licenses/LGPL-2.1:"
    "/usr/share/licenses/glibc/*:/usr/share/licenses/spdx/LGPL-2.1-or-later.txt"
)
RULE = "\n\n" + "=" * 79 + "\n"

PREFACE = """\
Third-party software in the binaries of unproxy.kube

The binaries are linked statically with the GNU C Library, which is under the GNU Lesser General
Public License, version 2.1 or later. They were built on {system} with these builds of
it, whose source that distribution provides:

{glibc}

You may modify the library and link the binaries anew. The collection has their whole source, in
src/, Cargo.toml and Cargo.lock; plugins/plugin_utils/cargo.py has the command that builds them.

They also contain GCC's runtime library (GPL 3 with the GCC Runtime Library Exception), Rust's
standard library (MIT or Apache-2.0, copyright The Rust Project Contributors), and these crates:

{crates}"""


def permitted(expression: str) -> bool:
    """Whether an SPDX expression can be met with permissive licences alone."""
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if permitted(inner[1]) else "other")
    choices = re.split(r" OR |/", expression)
    return any({name.strip() for name in choice.split(" AND ")} <= PERMISSIVE for choice in choices)


def glibc_notices() -> list[str]:
    places = os.environ.get("UNPROXY_GLIBC_NOTICES") or GLIBC_NOTICES
    files = [Path(name) for place in places.split(":") for name in sorted(glob.glob(place))]
    texts = [file.read_text(errors="replace") for file in files if file.is_file()]
    if not any("GNU LESSER GENERAL PUBLIC LICENSE" in text for text in texts):
        sys.exit(
            f"glibc's licence must travel with the binaries, and is not in {places}. Set "
            "UNPROXY_GLIBC_NOTICES to its files COPYING.LIB and LICENSES, with a colon between"
        )
    return texts


def notices(architectures: Collection[str]) -> str:
    crates = _linked_crates(architectures)
    if others := [crate["name"] for crate in crates if not permitted(crate["license"] or "")]:
        sys.exit(f"these crates have no licence that is known to be permissive: {others}")
    users: dict[str, list[str]] = {}
    for crate in crates:
        for text in _licence_texts(crate):
            users.setdefault(text, []).append(crate["name"])
    users |= {text: ["GNU C Library"] for text in glibc_notices()}
    preface = PREFACE.format(
        system=platform.freedesktop_os_release()["PRETTY_NAME"],
        glibc="\n".join(f"{name}: {_glibc_build(name)}" for name in architectures),
        crates="\n".join("{name} {version}: {license}".format_map(crate) for crate in crates),
    )
    sections = [f"{', '.join(names)}\n\n{text}" for text, names in users.items()]
    return RULE.join([preface, *sections]) + "\n"


def _glibc_build(architecture: str) -> str:
    """The package that owns the static library, or else the version that its headers state."""
    compiler = "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"
    if shutil.which("dpkg-query"):
        library = Path(_output(compiler, "-print-file-name=libc.a").strip()).resolve()
        owner = subprocess.run(
            ["dpkg-query", "--search", library], capture_output=True, text=True, check=False
        )
        if not owner.returncode:
            package = owner.stdout.partition(": ")[0]
            return " ".join(_output("dpkg-query", "--show", package).split())
    macros = _output(compiler, "-E", "-dM", "-include", "features.h", "-xc", os.devnull)
    version = dict(re.findall(r"#define (__GLIBC\w*) (\d+)", macros))
    return f"glibc {version['__GLIBC__']}.{version['__GLIBC_MINOR__']}"


def _linked_crates(architectures: Collection[str]) -> list[dict[str, Any]]:
    platforms = [f"--filter-platform={cargo.target(name)}" for name in architectures]
    metadata = json.loads(
        _output(rust_program("cargo"), "metadata", "--locked", "--format-version=1", *platforms)
    )
    needs = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    linked, pending = set(), [metadata["resolve"]["root"]]
    while pending:
        for need in needs[pending.pop()]:
            at_run_time = any(kind["kind"] is None for kind in need["dep_kinds"])
            if at_run_time and need["pkg"] not in linked:
                linked.add(need["pkg"])
                pending.append(need["pkg"])
    return [crate for crate in metadata["packages"] if crate["id"] in linked]


def _licence_texts(crate: dict[str, Any]) -> list[str]:
    folder = Path(crate["manifest_path"]).parent
    files = sorted(path for path in folder.iterdir() if LICENCE_FILE.match(path.name))
    texts = [path.read_text(errors="replace").strip() for path in files if path.is_file()]
    authors = ", ".join(crate["authors"]) or "its authors"
    return texts or [f"By {authors}, under {crate['license']}. The crate has no licence file."]


def _output(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
