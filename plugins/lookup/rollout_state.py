# SPDX-License-Identifier: Apache-2.0
from __future__ import annotations

import os
from typing import Any

from ansible import constants
from ansible.plugins.lookup import LookupBase

from ..plugin_utils import inventory, rollout_outcome, run_state

DOCUMENTATION = """
name: rollout_state
short_description: What the roles' tasks need to know of the running rollout
description: [Private. Only the roles of this collection use it.]
author: The unproxy.kube contributors
options:
  _terms:
    description: What to tell, and then what that needs, such as a host's name.
    required: true
"""

MOST_SHARERS = 10


class LookupModule(LookupBase):
    def run(self, terms: list[Any], variables: Any = None, **_: Any) -> list[Any]:
        cursor, own = run_state.cursor(), variables.get("inventory_hostname")
        match terms:
            case ["next"]:
                return ["forecast" if cursor.has_forecast else cursor.next]
            case ["has_next"]:
                return [cursor.next is not None and not cursor.is_new_batch]
            case ["is_due", stage]:
                return [cursor.is_due(stage)]
            case ["is_unanswered", stage]:
                return [bool(cursor.errors) and (stage == "audit" or cursor.is_due(stage))]
            case ["has_task", stage, task, host]:
                return [
                    cursor.has_tasks(stage) and run_state.awaits_task(run_state.host(host), task)
                ]
            case ["peers", stage, task, hosts]:
                return _peers(hosts, task) if cursor.has_tasks(stage) else []
            case ["needs_peer", task, hosts, peer]:
                return [bool(run_state.awaiting_peer(list(map(run_state.host, hosts)), task, peer))]
            case ["api_hosts", given]:
                return [given] if given and given.strip() else _api_hosts(variables, cursor)
            case ["batches"]:
                return (cursor.is_new_batch and run_state.read("batches")) or []
            case ["takes_part", which]:
                return [_takes_part(run_state.host(own), which)]
            case ["task_files", which]:
                entry = run_state.host(own)
                return entry["settings"]["task_files"][which] if _takes_part(entry, which) else []
            case ["state"]:
                return [run_state.host(own)["spec"]["status"]["state"]]
            case ["target_mode"]:
                return [run_state.host(own)["spec"]["verify"]["mode"] or ""]
            case ["needs_root", host, kubeconfig]:
                return [_needs_root(host, kubeconfig)]
            case ["pause"]:
                return [{} if _is_to_roll_back() else cursor.pause or {}]
            case ["prompt" | "is_last_batch" as field]:
                return [getattr(cursor, field)]
            case ["rounds"]:
                is_acting = cursor.is_new_batch and own in _actors(variables)
                return (is_acting and run_state.read("batches")) or []
            case ["is_last_round", hosts]:
                return [run_state.read("batches")[-1] == list(hosts)]
            case ["finishers"]:
                return _finishers(cursor)
            case ["hosts_to_tidy"]:
                return _hosts_to_tidy(variables)
            case ["stats"]:
                return [_stats(variables)]
            case ["info_options"]:
                return [run_state.read(f"info options {own}") or {}]
        raise ValueError(terms)


def _peers(hosts: list[str], task: str) -> list[str]:
    """Each host's in its own order. Those that tried its ports last time come first."""
    entries = [it for it in map(run_state.host, hosts) if run_state.awaits_task(it, task)]
    earlier = {it.get("last_peer") for it in entries}
    ranked = sorted(rank for it in entries for rank in enumerate(it["spec"]["peers"]))
    return sorted(dict.fromkeys(peer for _, peer in ranked), key=lambda peer: peer not in earlier)


def _api_hosts(variables: Any, cursor: run_state.Cursor) -> list[str]:
    """First the one that answered last. An inventory may hold two clusters, so then the play's."""
    in_play = set(variables["ansible_play_hosts_all"])
    hosts = inventory.control_plane(variables)
    return sorted(hosts, key=lambda host: (host != cursor.api_host, host not in in_play))


def _needs_root(host: str, kubeconfig: str) -> bool:
    """Not on the controller, for a kubeconfig that the operator can read there."""
    is_readable = bool(kubeconfig) and os.access(os.path.expanduser(kubeconfig), os.R_OK)
    return not (host in constants.LOCALHOST and is_readable)


def _takes_part(entry: run_state.Entry, which: str) -> bool:
    if which in ("apply_tasks", "revert_tasks"):
        return bool(entry.get("spec", {}).get("acts") == which)
    if which == "always_after_batch":
        return bool(entry) and run_state.awaits_close(entry)
    return bool(entry.get("spec", {}).get("is_active"))


def _is_to_roll_back() -> bool:
    """Whether the operator's tasks have failed on a host, or lost it."""
    changing = (it for it in run_state.batch() if it["spec"]["is_active"])
    return any(it.get("notes", {}).get("after_batch") != run_state.PASSED for it in changing)


def _actors(variables: Any) -> list[str]:
    """The hosts of the play that act for those of each batch in the hand-over."""
    most = max(map(len, run_state.read("batches") or []), default=1)
    return list(variables["ansible_play_batch"][:most])


def _finishers(cursor: run_state.Cursor) -> list[str]:
    """Each host of a play costs a fork for each task, and only a switch has work left for all."""
    members = run_state.names("members") if cursor.is_due("finish") else []
    return members if cursor.operation == "switch" else members[:MOST_SHARERS]


def _hosts_to_tidy(variables: Any) -> list[str]:
    """Each host sees to itself, and the first few share those outside the play's batch."""
    own, batch = variables["inventory_hostname"], list(variables["ansible_play_batch"])
    if "_unproxy_round" in variables:
        batch = _actors(variables)
    is_untidy = run_state.has_binaries(own) or run_state.is_listening(own)
    hosts, sharers = [own] if is_untidy else [], batch[:MOST_SHARERS]
    if own in sharers:
        others = sorted(run_state.hosts_to_tidy() - set(batch))
        hosts += others[sharers.index(own) :: len(sharers)]
    return hosts


def _stats(variables: Any) -> dict[str, Any]:
    hosts = rollout_outcome.members(variables["ansible_play_batch"])
    report = rollout_outcome.final(hosts, bool(variables["ansible_check_mode"]))
    states = {name: node["state"] for name, node in report["nodes"].items()}
    keys = ("playbook", "check_mode", "failed", "messages", "cluster")
    return {key: report[key] for key in keys} | {"nodes": states}
