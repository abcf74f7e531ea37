# SPDX-License-Identifier: Apache-2.0
"""The decisions of the roles that roll a change out. Private: those roles are their only users."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..plugin_utils.untrusted import text_filter

Result = Mapping[str, Any]
Refusal = dict[str, str]

MOST_NAMES = 10


def words(value: object) -> list[str]:
    """A list option as people give it: a list, `a,b`, or a list printed as text."""
    return re.findall(r"(?:\[[0-9a-fA-F:.]+\]:\d+|[^\s,'\"\[\]])+", str(value or ""))


def targets(probes: object, cluster: Result, node: str, node_port: object) -> list[str]:
    """What a node must reach. Its own node port is last, if there is one."""
    service = cluster.get("api_service")
    found = [service if probe == "kubernetes" else probe for probe in words(probes)]
    address = cluster.get("node_addresses", {}).get(node)
    if address and int(str(node_port or 0)):
        found.append(f"[{address}]:{node_port}" if ":" in address else f"{address}:{node_port}")
    return [target for target in found if target]


def probe_failures(own: Result, from_peer: Result, purged: bool) -> list[str]:
    """Why the results of kube_proxy_info, on a node and on its peer, are no proof."""
    failures = []
    for result, origin in ((own, ""), (from_peer, " from another host")):
        if "probes" not in result and not result.get("skipped"):
            failures.append(f"the probe{origin} could not run: {result.get('msg')}")
        for probe in result.get("probes", []):
            if not probe["ok"]:
                failures.append(f"{probe['target']} does not answer{origin} ({probe['error']})")
            elif purged and not origin and probe["served_by_kube_proxy"]:
                failures.append(
                    f"{probe['target']} answers, but that proves nothing: "
                    "kube-proxy's kept state still serves it"
                )
    return failures


def node_refusals(
    info: Result, from_peer: Result, job: str, cluster: Result, node: str
) -> list[Refusal]:
    """For one node. `cluster` is the cluster module's result in check mode."""
    if "running" not in info:
        problem = f"cannot look at the node: {info.get('msg')}"
        return [] if info.get("skipped") else [_refusal("node", problem, "Mend that first")]
    mode = cluster["mode"]
    if job == "restore":
        return list(_before_a_start(info, mode)) if mode and not info["running"] else []
    if job == "remove":
        return [*_before_a_purge(info, drops_accepts=True), *_before_a_proof(info, from_peer)]

    found = list(_before_a_purge(info, drops_accepts=mode == "nftables"))
    # Such a node may be broken, which is the very reason to go back.
    goes_back = mode == cluster["previous_mode"] and node in cluster["pending_nodes"]
    if not goes_back:
        found += _before_a_proof(info, from_peer)
        found += _before_a_switch(info, cluster["previous_mode"], mode)
    # Also a node that is finished: the end of the switch starts its kube-proxy once more.
    if node in cluster["awaited_nodes"]:
        found += _before_a_start(info, mode)
    return found


def _before_a_purge(info: Result, drops_accepts: bool) -> Iterator[Refusal]:
    for process in info["processes"]:
        if process["started_by"] in ("static_pod", "unit", "embedded"):
            how = process["started_by"].replace("_", " ")
            problem = f"kube-proxy is not the DaemonSet's ({how}: {process['detail']})"
            yield _refusal("owner", problem, "Turn it off there")
    for sentence in info["relies_on_accept_rules"] if drops_accepts else []:
        yield _refusal("accept_rules", sentence, "Accept that traffic in the node's firewall")


def _before_a_proof(info: Result, from_peer: Result) -> Iterator[Refusal]:
    for failure in probe_failures(info, from_peer, purged=False):
        yield _refusal(
            "probe",
            f"even before the change, {failure}",
            "Mend that first (after a run that was cut short: restore, or switch back), "
            "or set unproxy_probe",
        )


def _before_a_switch(info: Result, configured: str | None, mode: str) -> Iterator[Refusal]:
    """The way back, and a pod that restarts outside the batch, go by the ConfigMap."""
    for running in (process["mode"] for process in info["processes"]):
        if configured and running not in (None, configured, mode):
            yield _refusal(
                "rollout",
                f"kube-proxy runs in {running} mode, but its ConfigMap says {configured}",
                f"Set mode: {running} there again, and leave the change to this playbook",
            )


def _before_a_start(info: Result, mode: str) -> Iterator[Refusal]:
    if mode not in info["supported_modes"]:
        problem = f"Linux {info['kernel']} cannot run kube-proxy in {mode} mode"
        yield _refusal("kernel", problem, "Install the kernel's modules for it, or a newer kernel")
    foreign = info["foreign_ipvs_services"]
    if mode == "nftables" and foreign:
        yield _refusal(
            "foreign_ipvs",
            "kube-proxy in nftables mode flushes all of IPVS when it starts, excludeCIDRs or not, "
            f"and would delete {_some(it['service'] for it in foreign)}",
            "Move those services off IPVS (kube-vip: kube_vip_lb_enable: false)",
        )
    exposed = [it["service"] for it in foreign if not it["excluded"]]
    if mode == "ipvs" and exposed:
        yield _refusal(
            "foreign_ipvs",
            f"kube-proxy in IPVS mode would delete {_some(exposed)}",
            "Add their addresses to ipvs.excludeCIDRs in kube-proxy's ConfigMap",
        )


def refusal_lines(
    cluster: Result, hosts: Iterable[tuple[str, Sequence[Refusal]]], skipped: Sequence[str]
) -> list[str]:
    """The cluster module's refusals and those of all hosts, each given once."""
    if "refusals" not in cluster:
        return [f"[api] {cluster.get('msg')}"]
    by_refusal: dict[tuple[str, str, str], list[str]] = {}
    for host, refusals in [("", cluster["refusals"]), *hosts]:
        for it in refusals:
            if it["check"] not in skipped:
                key = (it["check"], it["problem"].rstrip("."), it["remedy"])
                by_refusal.setdefault(key, []).append(host)
    return [
        f"[{check}] {_some(names)}{': ' if any(names) else ''}{problem}. {remedy}."
        for (check, problem, remedy), names in by_refusal.items()
    ]


def way_back_outcome(result: Result) -> str:
    """Of the cluster module that was to take a batch back. Empty where it was not called."""
    if result.get("skipped"):
        return ""
    if result.get("failed") or result.get("unreachable"):
        return f"TAKING THE BATCH BACK FAILED: {result.get('msg')}"
    if down := result["down_nodes"]:
        return f"TAKING THE BATCH BACK FAILED on {_some(down)}, which Kubernetes sees as not Ready."
    return f"The batch was taken back: {result['msg']}"


def _refusal(check: str, problem: str, remedy: str) -> Refusal:
    return {"check": check, "problem": problem, "remedy": remedy}


def _some(items: Iterable[str]) -> str:
    names = list(items)
    rest = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        own: dict[str, Callable[..., object]] = {
            "_some": _some,
            "_targets": targets,
            "_probe_failures": probe_failures,
            "_node_refusals": node_refusals,
            "_refusal_lines": refusal_lines,
            "_way_back_outcome": way_back_outcome,
        }
        return {"_words": words} | {name: text_filter(it) for name, it in own.items()}
