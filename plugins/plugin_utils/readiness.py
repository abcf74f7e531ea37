# SPDX-License-Identifier: Apache-2.0
"""The audit's answers: whether kube-proxy can be removed or switched, and which steps remain."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from . import screen

Result = Mapping[str, Any]
PLAYBOOK = "ansible-playbook unproxy.kube."
REMOVE = "remove"
MODES = ("nftables", "iptables", "ipvs")


@dataclass
class Answer:
    possible: Literal["yes", "not yet", "unknown"]
    steps: list[str]
    """What stands in the way, in the order in which to see to it."""
    commands: list[str]
    warnings: list[str]


@dataclass
class Sight:
    """All that the audit has seen."""

    nodes: Mapping[str, Result]
    """Each host's result of kube_proxy_info."""
    cluster: Result | None
    """As `Reply` in src/cluster/reconcile/audit.rs, if the API server has answered."""
    skipped: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Each host's unproxy_skip_checks."""

    @property
    def seen(self) -> dict[str, Result]:
        return {name: info for name, info in sorted(self.nodes.items()) if "hazards" in info}

    @property
    def unseen(self) -> list[str]:
        others = self.cluster["other_nodes"] if self.cluster else []
        return sorted({*(self.nodes.keys() - self.seen.keys()), *others})


def answers(sight: Sight) -> dict[str, Answer]:
    """By `remove`, or by the new mode. There are none where there is no kube-proxy."""
    modes = {it["mode"] for info in sight.seen.values() for it in info["processes"]}
    if sight.cluster and sight.cluster["mode"]:
        modes.add(sight.cluster["mode"])
    changes = [REMOVE, *(mode for mode in MODES if modes - {None} != {mode})] if modes else []
    return {change: _answer(sight, change) for change in changes}


def lines(sight: Sight) -> list[str]:
    found = answers(sight)
    if not found:
        has_seen_all = sight.cluster is not None and not sight.unseen
        where = "in this cluster" if has_seen_all else "on the nodes that were looked at"
        return ["", f"No kube-proxy runs {where}, so there is nothing to switch or to remove."]
    return [line for change, answer in found.items() for line in _section(change, answer, sight)]


def _answer(sight: Sight, change: str) -> Answer:
    refusals: dict[tuple[str, str, str], list[str]] = {}
    warnings: dict[str, list[str]] = {}
    sources = [([name], _of_node(info, change)) for name, info in sight.seen.items()]
    if sight.cluster and change in sight.cluster["checks"]:
        sources.insert(0, ([], sight.cluster["checks"][change]))
    for hosts, findings in sources:
        for it in findings["refusals"]:
            if not all(it["check"] in sight.skipped.get(host, ()) for host in hosts or sight.nodes):
                refusals.setdefault((it["check"], it["problem"], it["remedy"]), []).extend(hosts)
        for warning in findings["warnings"]:
            warnings.setdefault(warning, []).extend(hosts)
    mismatches = sight.cluster["mismatches"] if sight.cluster else {}
    steps = [f"{host}: {mismatch}" for host, mismatch in mismatches.items()]
    # An upgrade by Kubespray must not find the new settings before the cluster is ready for them.
    for check, problem, remedy in sorted(refusals, key=lambda refusal: refusal[0] == "inventory"):
        hosts = refusals[check, problem, remedy]
        steps.append(f"[{check}] {_on(hosts, problem).rstrip('.')}. {remedy}.")
    is_whole = sight.cluster is not None and not sight.unseen
    return Answer(
        possible="not yet" if steps else "yes" if is_whole else "unknown",
        steps=steps,
        commands=list(_commands(change)),
        warnings=[_on(hosts, warning) for warning, hosts in warnings.items()],
    )


def _of_node(info: Result, change: str) -> Result:
    findings = info["hazards"].get(change, {"refusals": [], "warnings": []})
    own = (
        {"check": check, "problem": problem, "remedy": remedy}
        for check, problem, remedy in _against_starting(info, change)
    )
    return {"refusals": [*own, *findings["refusals"]], "warnings": findings["warnings"]}


def _against_starting(info: Result, change: str) -> Iterator[tuple[str, str, str]]:
    if change in MODES and change not in info["supported_modes"]:
        problem = f"Linux {info['kernel']} cannot run kube-proxy in {change} mode"
        yield "kernel", problem, "Install the kernel's modules for it, or a newer kernel"
    foreign = info["foreign_ipvs_services"]
    exposed = [it["service"] for it in foreign if change == "nftables" or not it["excluded"]]
    remedy = {
        "nftables": "Move those services off IPVS",
        "ipvs": "Add their addresses to ipvs.excludeCIDRs in unproxy_proxy_config",
    }.get(change)
    if exposed and remedy:
        yield "foreign_ipvs", f"{change} mode would delete {screen.some_of(exposed)}", remedy


def _commands(change: str) -> Iterator[str]:
    if change == REMOVE:
        yield f"{PLAYBOOK}rehearse"
        yield f"{PLAYBOOK}remove"
    else:
        yield f"{PLAYBOOK}switch_mode -e unproxy_mode={change}"


def _section(change: str, answer: Answer, sight: Sight) -> Iterator[str]:
    question = "be removed" if change == REMOVE else f"switch to {change} mode"
    doubt = "no API server answered"
    if sight.cluster:
        verb = "was" if len(sight.unseen) == 1 else "were"
        doubt = f"{screen.some_of(sight.unseen)} {verb} not looked at"
    verdict = {
        "yes": "Yes.",
        "not yet": "Not yet. These steps remain, in order:",
        "unknown": f"Nothing that was seen stands in the way, but {doubt}.",
    }[answer.possible]
    yield from ("", f"Can kube-proxy {question}? {verdict}")
    steps = [*answer.steps, *(f"Run {command}" for command in answer.commands)]
    yield from (f"  {number}. {step}" for number, step in enumerate(steps, 1))
    yield from (f"  Note: {warning}" for warning in answer.warnings)


def _on(hosts: list[str], text: str) -> str:
    return f"{screen.some_of(hosts)}: {text}" if hosts else text
