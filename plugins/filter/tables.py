# SPDX-License-Identifier: Apache-2.0
"""The tables that close a playbook run. Private: the roles are their only users."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ..plugin_utils.untrusted import text_filter

Result = Mapping[str, Any]


def purge_table(nodes: Iterable[tuple[str, Result, Result]], check_mode: bool) -> list[str]:
    """From each node's name and its two purge results, which are empty where they never ran."""
    rows = [["NODE", "RESULT", "TO REMOVE" if check_mode else "REMOVED", "KEPT"]]
    notes = _Notes()
    for name, *results in sorted(nodes, key=itemgetter(0)):
        removed: Counter[str] = Counter()
        for result in results:
            removed.update(result.get("removed") or {})
        kept = notes.add(name, results)
        outcome = _trouble(results) or _purge_outcome(results, check_mode)
        rows.append([name, outcome, _counts(removed), str(kept or "-")])
    return _aligned(rows) + notes.lines()


def audit_table(nodes: Iterable[tuple[str, Result]]) -> list[str]:
    """From each node's name and its result of kube_proxy_info."""
    rows = [["NODE", "MODE", "BACKEND", "RUNNING", "FOUND", "WOULD KEEP"]]
    notes = _Notes()
    for name, info in sorted(nodes, key=itemgetter(0)):
        kept = notes.add(name, [info])
        if trouble := _trouble([info]):
            rows.append([name, "?", "?", "?", trouble, "?"])
            continue
        starters = sorted({process["started_by"] for process in info["processes"]})
        rows.append(
            [
                name,
                ", ".join(info["modes"]) or "-",
                ", ".join(info["backends"]) or "-",
                f"yes ({', '.join(starters)})" if info["running"] else "no",
                "clean" if info["clean"] else _counts(info["found"]),
                str(kept or "-"),
            ]
        )
    return _aligned(rows) + notes.lines()


class _Notes:
    """What does not fit in a cell. Nodes of a fleet are alike, so each note is given once."""

    MOST_NAMES = 5

    def __init__(self) -> None:
        self._nodes: dict[str, list[str]] = {}

    def add(self, node: str, results: Sequence[Result]) -> int:
        """Returns how many objects the node kept."""
        kept = {item["object"]: item["reason"] for one in results for item in one.get("kept", [])}
        notes = [f"kept {name}: {reason}" for name, reason in kept.items()]
        notes += [f"failed: {one.get('msg')}" for one in results if one.get("failed")]
        for note in notes:
            self._nodes.setdefault(note, []).append(node)
        return len(kept)

    def lines(self) -> list[str]:
        by_nodes: dict[tuple[str, ...], list[str]] = {}
        for note, nodes in self._nodes.items():
            by_nodes.setdefault(tuple(nodes), []).append(note)
        lines = []
        for names, notes in by_nodes.items():
            rest = len(names) - self.MOST_NAMES
            heading = ", ".join(names[: self.MOST_NAMES]) + (
                f" and {rest} more" if rest > 0 else ""
            )
            lines += ["", f"{heading}:", *(f"  {note}" for note in notes)]
        return lines


def _trouble(results: Sequence[Result]) -> str | None:
    for word in ("unreachable", "failed"):
        if any(result.get(word) for result in results):
            return word
    if not all(results) or any(result.get("skipped") for result in results):
        return "not run"
    return None


def _purge_outcome(results: Sequence[Result], check_mode: bool) -> str:
    if not any(result.get("changed") for result in results):
        return "unchanged"
    return "would purge" if check_mode else "purged"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n} {kind.replace('_', ' ')}" for kind, n in sorted(counts.items())) or "-"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        return {"_purge_table": text_filter(purge_table), "_audit_table": text_filter(audit_table)}
