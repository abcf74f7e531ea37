# SPDX-License-Identifier: Apache-2.0
"""The cluster's hosts. Groups made at run time lack those outside --limit, so all names count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

CONTROL_PLANE = ("kube_control_plane", "kube-master")
OTHERS = ("kube_node", "kube-node", "k8s_cluster", "k8s-cluster", "calico_rr", "calico-rr")


def control_plane(variables: Mapping[str, Any]) -> list[str]:
    return _members(variables, CONTROL_PLANE)


def fleet(variables: Mapping[str, Any]) -> list[str]:
    return _members(variables, CONTROL_PLANE + OTHERS)


def _members(variables: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    groups = variables["groups"]
    return list(dict.fromkeys(str(host) for name in names for host in groups.get(name, [])))
