"""Sets the version in every file that states it."""

import argparse
import re
import sys
from pathlib import Path

from lab.tools import ROOT

# What stands just before the version in each file.
PLACES = {
    "galaxy.yml": r"^version: ",
    "Cargo.toml": r'^name = "unproxy"\nversion = "',
    "Cargo.lock": r'^name = "unproxy"\nversion = "',
    "docs/examples/init-container.yml": r"^ +image: registry\.example/unproxy:",
}
NUMBER = r"(?:0|[1-9][0-9]*)"
SEMANTIC_VERSION = rf"{NUMBER}\.{NUMBER}\.{NUMBER}(?:-[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"


def _pattern(file: str) -> re.Pattern[str]:
    return re.compile(rf'({PLACES[file]})([^"\n]+)', re.M)


def _stated(root: Path, file: str) -> str:
    versions = {found[2] for found in _pattern(file).finditer((root / file).read_text())}
    return ", ".join(sorted(versions)) or sys.exit(f"{file} has no version")


def current(root: Path = ROOT) -> str:
    versions = {file: _stated(root, file) for file in PLACES}
    if len(set(versions.values())) > 1:
        sys.exit(f"the versions differ ({versions}): run `make release VERSION=X.Y.Z`")
    return versions["galaxy.yml"]


def change(version: str, root: Path = ROOT) -> None:
    if not re.fullmatch(SEMANTIC_VERSION, version):
        sys.exit(f"{version!r} is not a version: run `make release VERSION=X.Y.Z`")
    # All are read first, so that one without a version leaves the others as they are.
    for file in [file for file in PLACES if _stated(root, file) != version]:
        text = (root / file).read_text()
        (root / file).write_text(_pattern(file).sub(rf"\g<1>{version}", text))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    change(parser.parse_args().version.removeprefix("v"))
