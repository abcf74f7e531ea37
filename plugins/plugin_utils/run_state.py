# SPDX-License-Identifier: Apache-2.0
"""What a rollout knows between its tasks. src/rollout/protocol.rs has the other side.

It is kept in the folder that Ansible makes for each of its runs and removes at the end. In
variables, the words of nodes would pass through the templar, and each task would copy them all.
"""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ansible import constants

Entry = dict[str, Any]
HOLDERS = "unproxy-holders"
LISTENERS = "unproxy-listeners"
MOST_LOST_CALLS = 3
# As `Ended` in src/rollout/run.rs.
PASSED = "passed"


@dataclass
class Cursor:
    """Where the run stands. Each task reads it for each host, so it lists no hosts."""

    operation: str = ""
    batching: str = "unknown"
    next: str | None = "report"
    """The stage that is due. There is none once the report is out."""
    is_new_batch: bool = False
    is_last_batch: bool = False
    if_lost: str = "report"
    errors: list[str] = field(default_factory=list)
    """Of the API hosts that the present call has tried."""
    lost: list[str] = field(default_factory=list)
    """Why no host has answered each of the last calls."""
    api_host: str = ""
    keeps_binaries: bool = False
    has_forecast: bool = False
    """In check mode: nothing is refused, so what would change on the hosts counts."""
    pause: Any = None
    prompt: str = ""

    def save(self) -> None:
        write("cursor", asdict(self))

    def is_due(self, stage: str) -> bool:
        return self.is_new_batch if stage == "finish" else self.next == stage

    def has_tasks(self, stage: str) -> bool:
        """After a lost call a host's spec may be out of date."""
        return self.is_due(stage) and not self.lost

    def lose_call(self) -> None:
        self.lost.append("; ".join(self.errors))
        self.is_new_batch = False
        if len(self.lost) < MOST_LOST_CALLS:
            self.next = self.if_lost
        elif len(self.lost) == MOST_LOST_CALLS and any(map(awaits_close, batch())):
            self.next = "close"
        else:
            self.next = "report"


def cursor() -> Cursor:
    return Cursor(**read("cursor") or {})


def read(name: str) -> Any:
    try:
        return json.loads(_path(name).read_text())
    except FileNotFoundError:
        return None


def write(name: str, value: object) -> None:
    path = _path(name)
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(value, default=str))
    draft.replace(path)


def is_first(occasion: str) -> bool:
    """True for only one of the processes that ask."""
    try:
        _path(occasion).mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def names(of: str) -> list[str]:
    """Those of the `members`, of the `batch` under way, or of the hosts `in doubt`."""
    return list(read(of) or [])


def batch() -> list[Entry]:
    return [entry for name in names("batch") if (entry := host(name))]


def host(name: str) -> Entry:
    return read(f"host {name}") or {}


def write_host(entry: Entry) -> None:
    write(f"host {entry['name']}", entry)


def for_call(entry: Entry) -> Entry:
    """As `Host` in src/rollout/run.rs. The other keys are the controller's own."""
    keys = ("name", "control_plane", "settings", "spec", "results", "notes")
    return {key: entry[key] for key in keys if key in entry}


def awaits_task(entry: Entry, task: str) -> bool:
    """The next peer has it only if the last could not be reached."""
    is_ordered = task in entry.get("spec", {}).get("tasks", [])
    return is_ordered and bool(entry["results"].get(task, {"unreachable": True})["unreachable"])


def awaiting_peer(entries: list[Entry], task: str, peer: str) -> list[Entry]:
    return [it for it in entries if awaits_task(it, task) and peer in it["spec"]["peers"]]


def awaits_close(entry: Entry) -> bool:
    notes = entry.get("notes", {})
    has_files = bool(entry["settings"]["task_files"]["always_after_batch"])
    return has_files and "before_batch" in notes and "always_after_batch" not in notes


def note_binaries(host: str) -> None:
    path = _path(host, HOLDERS)
    path.parent.mkdir(exist_ok=True)
    path.write_text(host)


def has_binaries(host: str) -> bool:
    return _path(host, HOLDERS).exists()


def note_listening(host: str, *, is_listening: bool) -> None:
    path = _path(host, LISTENERS)
    path.parent.mkdir(exist_ok=True)
    if is_listening:
        path.write_text(host)
    else:
        path.unlink(missing_ok=True)


def is_listening(host: str) -> bool:
    return _path(host, LISTENERS).exists()


def hosts_to_tidy() -> set[str]:
    folders = (_path("", it).parent for it in (HOLDERS, LISTENERS))
    return {path.read_text() for folder in folders for path in folder.glob("*")}


def _path(name: str, folder: str = "unproxy-run") -> Path:
    return Path(constants.DEFAULT_LOCAL_TMP, folder, hashlib.sha256(name.encode()).hexdigest())
