# SPDX-License-Identifier: Apache-2.0
"""Lines for the operator, which no setting of a callback hides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ansible import constants
from ansible.utils.display import Display

MOST_NAMES = 5


def is_parsed() -> bool:
    """A program reads the whole standard output of these callbacks."""
    return str(constants.DEFAULT_STDOUT_CALLBACK).endswith(("json", "jsonl"))


def show(lines: Iterable[str], color: str | None = None) -> None:
    # A node's words must not steer the terminal.
    safe = ("".join(it if it.isprintable() else ascii(it)[1:-1] for it in line) for line in lines)
    if text := "\n".join(safe):
        Display().display(text, color=color, stderr=is_parsed())


def some_of(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
