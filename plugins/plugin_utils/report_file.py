# SPDX-License-Identifier: Apache-2.0
"""The file of `unproxy_report`. docs/report.md has its format."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FORMAT = 1
_NO_CONNECTIONS = {"kept": 0, "carried": 0, "lost": 0}


def problems(name: object) -> list[str]:
    if not name:
        return []
    path = _path(name)
    if path.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK) or not path.parent.is_dir():
        return [f"unproxy_report: cannot write the file {path}"]
    return []


def write_all(
    hosts: Iterable[Mapping[str, Any]], report: Mapping[str, Any]
) -> tuple[list[Path], list[str]]:
    """To each file that one of the hosts names. Returns those written, and what went wrong."""
    text = json.dumps({"format": FORMAT, **report, "ended": moment(time.time())}, indent=2) + "\n"
    written, failures = [], []
    for path in dict.fromkeys(_path(it["report"]) for it in hosts if it.get("report")):
        draft = path.parent / f".{path.name}.{os.getpid()}"
        try:
            draft.write_text(text)
            written.append(draft.replace(path))
        except OSError as error:
            failures.append(f"unproxy_report: cannot write the file {path}: {error.strerror}")
            with contextlib.suppress(OSError):
                draft.unlink()
    return written, failures


def moment(seconds: float | None) -> str | None:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds)) if seconds else None


def node(entry: Mapping[str, Any], shared_settings: Mapping[str, Any]) -> dict[str, Any]:
    spec, settings = entry.get("spec", {}), entry.get("variables", {}).items()
    status = spec.get("status", {})
    purges = status.get("purges", [])
    kept = {item["object"]: item for purge in purges for item in purge.get("kept") or []}
    return {
        "node": spec.get("node"),
        "state": status.get("state", "unchanged"),
        "settings": {key: it for key, it in settings if key not in shared_settings},
        "checks": status.get("checks", {"refusals": [], "warnings": []}),
        "warnings": entry.get("warnings", []),
        "rehearsal": _rehearsal(status.get("rehearsal")),
        "traffic": status.get("traffic", {"before": None, "after": None, "clients": []}),
        "verified": [_probe(probe) for probe in entry.get("verified", [])],
        "not_verified": status.get("not_verified", []),
        "problems": status.get("problems", []),
        "removed": _sum(purge.get("removed") for purge in purges),
        "kept": list(kept.values()),
        "connections": _sum([_NO_CONNECTIONS, *(purge.get("connections") for purge in purges)]),
        "backups": [file for purge in purges for file in purge.get("backups") or []],
        "started": moment(status.get("started")),
        "ended": moment(status.get("ended")),
    }


def _rehearsal(rehearsal: Any) -> dict[str, Any] | None:
    match rehearsal:
        case {"failed": outcomes}:
            failed = [_probe(it["probe"]) | {"error": it["error"]} for it in outcomes]
            return {"result": "failed", "failed": failed}
        case {"not_rehearsed": reason}:
            return {"result": "not rehearsed", "reason": reason}
    return {"result": rehearsal} if rehearsal else None


def _probe(probe: Mapping[str, Any]) -> dict[str, Any]:
    target = probe["target"]
    shown = {key: target[key] for key in ("address", "protocol", "kind")}
    # Format 1 has text there, also for an address that the operator gave.
    return {"from": probe["origin"], **shown, "service": target["service"] or ""}


def _sum(counts: Iterable[Mapping[str, int] | None]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def _path(name: object) -> Path:
    return Path(str(name)).expanduser().absolute()
