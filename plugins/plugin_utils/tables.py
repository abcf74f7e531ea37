# SPDX-License-Identifier: Apache-2.0
"""The tables that close a playbook run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from . import screen

Result = Mapping[str, Any]


def purges(nodes: Iterable[tuple[str, Result, Result]], check_mode: bool) -> list[str]:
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


def audit(nodes: Mapping[str, Result], mismatches: Mapping[str, str]) -> list[str]:
    """From each node's name and its result of kube_proxy_info."""
    rows = [["NODE", "MODE", "BACKEND", "RUNNING", "FOUND", "WOULD KEEP"]]
    notes = _Notes()
    for name, info in sorted(nodes.items()):
        kept = notes.add(name, [info])
        notes.note(name, [mismatches[name]] if name in mismatches else [])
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


def rollout(nodes: Mapping[str, Result], check_mode: bool) -> list[str]:
    """From each host's part of the report."""
    rows = [["NODE", "RESULT", "VERIFIED FROM", "REAL CONNECTIONS ANSWERED"]]
    notes = _Notes()
    for name, node in sorted(nodes.items()):
        state = node["state"].replace("_", " ")
        if state == "pending":
            state = "would change" if check_mode else "not begun"
        origins = _counts(Counter(probe["from"] for probe in node["verified"]))
        notes.add(name, [node])
        notes.note(name, (f"not verified: {line}" for line in node["not_verified"]))
        if reason := (node["rehearsal"] or {}).get("reason"):
            notes.note(name, [f"not rehearsed: {reason}"])
        if connections := {kind: count for kind, count in node["connections"].items() if count}:
            notes.note(name, [f"open connections: {_counts(connections)}"])
        if node["state"] == "done" and not node["verified"]:
            origins = "not verified"
        answered = _answered(name, node["traffic"], notes)
        rows.append([name, state, origins, answered])
    return _aligned(_without_empty_columns(rows)) + _clients(nodes) + notes.lines()


def outside(hosts: Sequence[str]) -> list[str]:
    """Those that --limit or the play's `hosts` leave out. The run says nothing of their state."""
    return ["", f"Not in this run: {screen.some_of(hosts)}."] if hosts else []


def rehearsal(nodes: Mapping[str, Result]) -> list[str]:
    rows = [["NODE", "REHEARSAL", "WHY", "REAL CONNECTIONS ANSWERED"]]
    notes = _Notes()
    for name, node in sorted(nodes.items()):
        notes.note(name, (f"not tried: {line}" for line in node["not_verified"]))
        found = node["rehearsal"] or {"result": "not rehearsed", "reason": node["state"]}
        failed = len(found.get("failed", []))
        why = f"{_counts({'probes': failed})} would fail" if failed else found.get("reason", "-")
        if node["traffic"]["clients"]:
            why = "clients rely on kube-proxy"
        answered = _answered(name, node["traffic"], notes)
        rows.append([name, found["result"], why.replace("_", " "), answered])
    return _aligned(rows) + _clients(nodes) + notes.lines()


def _answered(name: str, traffic: Result, notes: _Notes) -> str:
    counted = {when: traffic[when] for when in ("before", "after") if traffic[when]}
    if unnamed := sum(it["unnamed"] for it in counted.values()):
        notes.note(name, [f"{unnamed} connections came from clients that could not be listed"])
    if not any(it["seen"] for it in counted.values()):
        return "idle" if counted else "-"
    each = [f"{it['answered']} of {it['seen']}" for it in counted.values()]
    return " before, ".join(each) + (" after" if "after" in counted else "")


def _clients(nodes: Mapping[str, Result]) -> list[str]:
    """Those that only kube-proxy serves."""
    rows = [
        [name, it["client"], it["address"], it["service"] or "?", str(it["connections"])]
        for name, node in sorted(nodes.items())
        for it in node["traffic"]["clients"]
    ]
    heading = ["NODE", "CLIENT", "ADDRESS", "SERVICE", "CONNECTIONS"]
    return ["", *_aligned([heading, *rows])] if rows else []


def verification(nodes: Mapping[str, Result]) -> list[str]:
    rows = [["NODE", "RESULT", "VERIFIED FROM"]]
    notes = _Notes()
    for name, node in sorted(nodes.items()):
        notes.note(name, (f"not verified: {line}" for line in node["not_verified"]))
        state = "ok" if node["state"] == "done" else node["state"].replace("_", " ")
        rows.append([name, state, _counts(Counter(it["from"] for it in node["verified"]))])
    return _aligned(rows) + notes.lines()


class _Notes:
    """What does not fit in a cell. Nodes of a fleet are alike, so each note is given once."""

    def __init__(self) -> None:
        self._nodes: dict[str, list[str]] = {}

    def add(self, node: str, results: Sequence[Result]) -> int:
        """Returns how many objects the node kept."""
        kept = {item["object"]: item["reason"] for one in results for item in one.get("kept", [])}
        notes = [f"kept {name}: {reason}" for name, reason in kept.items()]
        notes += [f"failed: {one.get('msg')}" for one in results if one.get("failed")]
        self.note(node, notes)
        return len(kept)

    def note(self, node: str, notes: Iterable[str]) -> None:
        for note in notes:
            self._nodes.setdefault(note, []).append(node)

    def lines(self) -> list[str]:
        by_nodes: dict[tuple[str, ...], list[str]] = {}
        for note, nodes in self._nodes.items():
            by_nodes.setdefault(tuple(nodes), []).append(note)
        lines = []
        for names, notes in by_nodes.items():
            lines += ["", f"{screen.some_of(names)}:", *(f"  {note}" for note in notes)]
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
    def phrase(plural: str, count: int) -> str:
        singular = plural.removesuffix("es" if plural == "addresses" else "s")
        return f"{count} {singular if count == 1 else plural}".replace("_", " ")

    return ", ".join(phrase(*it) for it in sorted(counts.items())) or "-"


def _without_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return [list(row) for row in zip(*columns, strict=True)]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
