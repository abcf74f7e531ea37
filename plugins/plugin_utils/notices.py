# SPDX-License-Identifier: Apache-2.0
"""A role's warnings. Ansible would name no host, and would hide them along with `ok` results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ansible import constants

from . import role_words, run_state, screen


def show_new(by_host: Mapping[str, Iterable[str]], of_cluster: Iterable[str] = ()) -> None:
    """Each once in a run, with all the hosts that it is new for."""
    told: dict[str, list[str | None]] = run_state.read("warned") or {}
    new: dict[str, list[str | None]] = {}
    for host, warnings in [(None, of_cluster), *sorted(by_host.items())]:
        for warning in dict.fromkeys(warnings):
            if host not in told.setdefault(warning, []):
                told[warning].append(host)
                new.setdefault(warning, []).append(host)
    if new:
        run_state.write("warned", told)
        screen.show(map(_line, new, new.values()), constants.COLOR_WARN)


def _line(warning: str, hosts: list[str | None]) -> str:
    names = screen.some_of([host for host in hosts if host is not None])
    return f"[WARNING]: {names}{': ' if names else ''}{role_words.of(warning)}"
