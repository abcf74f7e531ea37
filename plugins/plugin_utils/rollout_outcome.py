# SPDX-License-Identifier: Apache-2.0
"""A rollout's report, from the last reply. It also says what it means if no API host answers."""

from __future__ import annotations

from typing import Any

from . import report_file, run_state, variables

NO_API_HOST = "kube_control_plane has no host; set unproxy_api_host to one with a kubeconfig"
NO_CHECKS = "Refused, since the checks have not run: give all of a role's tasks the same tags"
UNFINISHED = (
    "The run is under way, or was cut short. A node whose state is changing or rolling_back "
    "MAY HAVE NO SERVICES."
)


def so_far(hosts: list[run_state.Entry], check_mode: bool) -> dict[str, Any]:
    outcome = run_state.read("outcome") or {}
    each = [it.get("variables", {}) for it in hosts] or [{}]
    shared = {key: it for key, it in each[0].items() if all(own.get(key) == it for own in each)}
    return {
        "playbook": variables.role_of(run_state.cursor().operation) or None,
        "version": outcome.get("version"),
        "user": run_state.read("user"),
        "cluster": outcome.get("cluster"),
        "before": outcome.get("before"),
        "replacement": outcome.get("replacement", []),
        "settings": shared,
        "check_mode": check_mode,
        "failed": True,
        "messages": [UNFINISHED],
        "checks": outcome.get("checks", {"refusals": [], "warnings": []}),
        "changes": run_state.read("changes") or [],
        "started": report_file.moment(outcome.get("started")),
        "nodes": {it["name"]: report_file.node(it, shared) for it in hosts},
    }


def final(hosts: list[run_state.Entry], check_mode: bool) -> dict[str, Any]:
    outcome, cursor = run_state.read("outcome") or {}, run_state.cursor()
    lines = outcome.get("messages", [])
    if not cursor.operation:
        lines = [f"{f'[api] {NO_API_HOST}' if hosts else NO_CHECKS}. Nothing was changed."]
    elif cursor.lost:
        lines = _unanswered(cursor, lines if outcome.get("failed") else [])
    failed = outcome.get("failed", True) or bool(cursor.lost)
    return so_far(hosts, check_mode) | {"failed": failed, "messages": lines}


def members(play_batch: list[str]) -> list[run_state.Entry]:
    names = run_state.names("members") or play_batch
    return [entry for name in names if (entry := run_state.host(name))]


def in_doubt() -> list[str]:
    """Lines that name the hosts which the run has changed and not verified."""
    if not (names := run_state.names("in doubt")):
        return []
    lines = [f"{', '.join(names)} MAY HAVE NO SERVICES, and the next run begins there."]
    for name in names:
        after = run_state.host(name).get("results", {}).get("after", {})
        lines += [f"{name}: {after['error']}"] if after.get("error") else []
    return lines


def _unanswered(cursor: run_state.Cursor, earlier: list[str]) -> list[str]:
    cause = f"[api] {cursor.lost[-1]}"
    if cursor.if_lost == "report":
        return [*(earlier or ["Refused, and nothing was changed."]), cause]
    again = "Next: run the same command again once the API server answers."
    return [*in_doubt(), *earlier, cause, again]
