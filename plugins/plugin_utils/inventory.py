# SPDX-License-Identifier: Apache-2.0
"""The cluster's hosts. A play of the operator's may lack the run-time groups: all names count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

CONTROL_PLANE = ("kube_control_plane", "kube-master")
OTHERS = ("kube_node", "kube-node", "k8s_cluster", "k8s-cluster", "calico_rr", "calico-rr")
RUN_TIME_GROUPS = {
    "kube_control_plane": ("kube-master",),
    "kube_node": ("kube-node",),
    "calico_rr": ("calico-rr",),
    "k8s_cluster": CONTROL_PLANE + OTHERS,
}


def control_plane(variables: Mapping[str, Any]) -> list[str]:
    return _members(variables, CONTROL_PLANE)


def fleet(variables: Mapping[str, Any]) -> list[str]:
    return _members(variables, CONTROL_PLANE + OTHERS)


def missing_groups(variables: Mapping[str, Any]) -> dict[str, list[str]]:
    """By host: those of Kubespray's run-time groups that it is not yet in."""
    missing: dict[str, list[str]] = {}
    for group, sources in RUN_TIME_GROUPS.items():
        present = set(_members(variables, [group]))
        for host in _members(variables, sources):
            if host not in present:
                missing.setdefault(host, []).append(group)
    return missing


def is_last_batch(variables: Mapping[str, Any], order: str | None, passed: Sequence[str]) -> bool:
    """`passed` lacks the hosts that a `when` has skipped, so the play's `order` counts too."""
    hosts = list(variables["ansible_play_hosts"])
    last = {"sorted": max(hosts), "reverse_sorted": min(hosts), "reverse_inventory": hosts[0]}
    if order == "shuffle":
        return set(hosts) <= set(passed)
    return last.get(order or "", hosts[-1]) in variables["ansible_play_batch"]


def _members(variables: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    groups = variables["groups"]
    return list(dict.fromkeys(str(host) for name in names for host in groups.get(name, [])))
