"""Times the two purges, one after the other, beside their peers on the same generated state.

Every run gets a new lab host. "drop" deletes whole tables, which no real tool may do: it shows
what the kernel's own work costs. Prints the medians of wall time and CPU time, and each peer's as a
multiple of ours.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from shlex import quote

import node_states as states

from lab import hosts, nodes, tools

OURS = "unproxy"
PURGE = "{ipvs_purge} --diff >/run/ipvs.json && {netfilter_purge} --diff >/run/netfilter.json"
BOOT = {"boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip()}
AFTER = {"machine": BOOT, "change": "remove", "verify": {"purge": "due"}}
HOST = {
    "settings": {"variables": {"unproxy_node_name": "node"}},
    "spec": AFTER | {"status": {"state": "changing"}},
    "results": {"before": {"traffic": {"is_listening": True}}},
}
CALL = {"run": {"operation": "remove", "batches_follow": True}, "hosts": [HOST]}
# Two tasks of `remove` on a node. The first begins to listen. The second detaches, compares the
# real connections, purges and looks again. There is nothing to probe.
CHECKS = "{rollout_node} /run/check >/run/check.json"
ROLLOUT = "{rollout_node} /run/after >/run/after.json"
LOOKS = {"--check": PURGE.replace("--diff", "--check --diff"), "checks": CHECKS}
GREP = "iptables-save | grep -v KUBE | iptables-restore"
NFT_PEERS = {"grep": GREP, "drop": "nft flush ruleset"}
LEGACY_PEERS = {"grep": GREP, "drop": r"printf '*nat\nCOMMIT\n' | iptables-restore"}

# The pause lets the kernel finish freeing the previous host.
TIME = """
export PATH=/run/bin:$PATH LC_ALL=C
sleep 1
start=$EPOCHREALTIME
command time -o /run/memory -f "%M %U %S" sh -c "$1" >/dev/null 2>&1 || true
echo "$start $EPOCHREALTIME $(tail -n 1 /run/memory)"
"""
LEFT = """
{ /run/bin/iptables-save; nft list tables; ipset -n list; ip link; cat /proc/net/ip_vs; \
  conntrack -L; } 2>/dev/null | grep -ciE 'kube|^udp.* sport=40000 ' || true
"""
UDP_SOCKET = """
ip link add uplink up type bridge; ip address add 192.0.2.2/24 dev uplink
ip route add default via 192.0.2.1
exec 3<>/dev/udp/10.96.0.1/53; echo >&3
sleep infinity >/dev/null 2>&1 &
"""


@dataclass(frozen=True)
class Case:
    inputs: Callable[[], dict[str, str]]
    """For each program that loads a part of the state, what it reads."""
    peers: dict[str, str]
    backend: str = "nft"
    repeats: int = 1
    runs: int = 3
    needs_ipvs: bool = False
    ours: str = PURGE
    earlier: dict[str, str] = field(default_factory=dict)
    """What runs ahead of ours, on the same host. It is shown as a peer."""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    mebibytes: float
    result_bytes: int


def iptables_mode(count: int, endpoints: int = 5) -> dict[str, str]:
    return {"iptables-restore": states.iptables(count, endpoints)}


def nftables_mode(count: int, endpoints: int = 5) -> dict[str, str]:
    return {"nft -f -": states.nftables(count, endpoints)}


def beside_foreign_rules(chains: int) -> dict[str, str]:
    return iptables_mode(10) | {"iptables-restore -n": states.foreign_rules(100_000, chains)}


def with_flows(count: int) -> dict[str, str]:
    return iptables_mode(100) | {"conntrack --load-file -": states.flows(count, 100)}


def with_stale_chain(count: int, endpoints: int) -> dict[str, str]:
    """The newest chain is one that nothing jumps to, so the kernel must list them all."""
    stale = states.restore_input("nat", [states.hashed("KUBE-SEP-", "stale")], [])
    return iptables_mode(count, endpoints) | {"iptables-restore -n": stale}


def with_udp_socket(state: Callable[[int, int], dict[str, str]], *shape: int) -> dict[str, str]:
    return state(*shape) | {"bash -e": UDP_SOCKET}


def beside_kubelet() -> dict[str, str]:
    return nftables_mode(10_000) | {"iptables-restore": states.restore_input("nat", ["OTHER"], [])}


def all_cases() -> dict[str, Case]:
    cases, drop = {}, {"drop": NFT_PEERS["drop"]}
    for size, shape in {"1000": (1000, 5), "10000": (10_000, 5), "5000x50": (5000, 50)}.items():
        # The stock programs take minutes to load the largest.
        case = partial(Case, runs=1 if size == "5000x50" else 3)
        cases[f"nft-{size}"] = case(partial(iptables_mode, *shape), NFT_PEERS)
        cases[f"legacy-{size}"] = case(partial(iptables_mode, *shape), LEGACY_PEERS, "legacy")
        cases[f"nftables-{size}"] = case(partial(nftables_mode, *shape), drop)
    ipvs_drop = {"drop": "ipvsadm --clear; ip link delete kube-ipvs0; ipset destroy"}
    removal = partial(Case, peers=drop, ours=ROLLOUT, earlier={"checks": CHECKS})
    looks = partial(Case, peers={}, runs=1, earlier=LOOKS)
    return cases | {
        "nft-10000-detach": removal(partial(iptables_mode, 10_000, 5)),
        "nft-10000-detach-udp": removal(partial(with_udp_socket, iptables_mode, 10_000, 5)),
        "nft-5000x50-looks": looks(partial(with_udp_socket, iptables_mode, 5000, 50)),
        "nft-5000x50-stale-looks": looks(partial(with_udp_socket, with_stale_chain, 5000, 50)),
        "nft-10000-stale": Case(partial(with_stale_chain, 10_000, 5), drop),
        "nft-5000x50-stale": Case(partial(with_stale_chain, 5000, 50), drop, runs=1),
        "nftables-10000-mixed": Case(beside_kubelet, drop),
        "foreign-nft-1-chain": Case(partial(beside_foreign_rules, 1), {"grep": GREP}),
        "foreign-nft-100-chains": Case(partial(beside_foreign_rules, 100), {"grep": GREP}),
        "foreign-legacy": Case(partial(beside_foreign_rules, 1), {"grep": GREP}, "legacy"),
        "flows-200000": Case(partial(with_flows, 200_000), {"drop": "conntrack --flush"}),
        "clean": Case(dict, {"true": "/bin/true && /bin/true"}, repeats=200),
        "ipvs-2000": Case(partial(states.ipvs, 2000), ipvs_drop, needs_ipvs=True),
    }


def measure(case: Case, inputs: dict[str, str], commands: dict[str, str]) -> dict[str, Run]:
    """One after the other, on a new host."""
    with hosts.Lab() as lab:
        host = lab.add("node")
        nodes.use_backend(host, case.backend)
        for program, text in inputs.items():
            host.run("sh", "-c", f"PATH=/run/bin:$PATH {program}", input=text, timeout=3000)
        for task in ("check", "after"):
            host.write(f"/run/{task}", json.dumps({"call": CALL | {"task": task}}))
        runs = {tool: time_on(host, it, case.repeats) for tool, it in commands.items()}
        if OURS in commands and int(host.sh(LEFT)):
            sys.exit("the purge left something")
        return runs


def time_on(host: hosts.Host, command: str, repeats: int) -> Run:
    timed = host.run("bash", "-ec", TIME, "bash", "\n".join([command] * repeats), timeout=3000)
    start, end, kibibytes, user, system = map(float, timed.stdout.split())
    results = host.sh("cat /run/*.json 2>/dev/null || true; rm -f /run/*.json").splitlines()
    for result in map(json.loads, results):
        found = result.get("found", [])
        if "failed" in result or any(it["error"] or it["traffic"]["obstacle"] for it in found):
            sys.exit(f"a module failed: {result}")
    largest_result = max(map(len, results), default=0)
    return Run((end - start) / repeats, (user + system) / repeats, kibibytes / 1024, largest_result)


def compare(name: str, case: Case, runs: int, with_cleanup: bool) -> None:
    modules = ("ipvs_purge", "netfilter_purge", "rollout_node")
    binaries = {it: quote(str(tools.binary(it))) for it in modules}
    own = {tool: it.format(**binaries) for tool, it in (case.earlier | {OURS: case.ours}).items()}
    peers = dict(case.peers)
    if with_cleanup:
        peers["cleanup"] = f"{quote(str(tools.kubernetes('kube-proxy')))} --cleanup"
    inputs, commands = case.inputs(), own | peers
    each_host = [own, *({tool: command} for tool, command in peers.items())]
    rounds = [
        {tool: run for it in each_host for tool, run in measure(case, inputs, it).items()}
        for _ in range(runs)
    ]
    seconds = {tool: statistics.median(it[tool].seconds for it in rounds) for tool in commands}
    cpu = {tool: statistics.median(it[tool].cpu_seconds for it in rounds) for tool in commands}
    for tool in commands:
        memory = statistics.median(it[tool].mebibytes for it in rounds)
        ratio = f"{seconds[tool] / seconds[OURS]:.2f}x ours"
        if cpu[OURS]:
            ratio += f", {cpu[tool] / cpu[OURS]:.2f}x in CPU time"
        remark = f"result {rounds[0][tool].result_bytes} bytes" if tool == OURS else ratio
        times = f"{seconds[tool]:9.4f} s {cpu[tool]:8.3f} CPU s"
        print(f"{name:24}{tool:9}{times} {memory:6.1f} MiB  {remark}", flush=True)


def main() -> None:
    cases = all_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"all, or some of: {' '.join(cases)}")
    parser.add_argument("--runs", type=int, help="by default 3, and 1 for the largest")
    parser.add_argument("--cleanup", action="store_true", help="also the slow kube-proxy --cleanup")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {' '.join(unknown)}")
    for name in options.cases or cases:
        runs = options.runs or cases[name].runs
        if cases[name].needs_ipvs and not os.environ.get("UNPROXY_GUEST"):
            again = [sys.executable, __file__, name, f"--runs={runs}"]
            again += ["--cleanup"] * options.cleanup
            path = f"PYTHONPATH={tools.ROOT / 'tests'}"
            subprocess.run([tools.ROOT / "tests/lab/guest", "env", path, *again], check=True)
        else:
            compare(name, cases[name], runs, options.cleanup)


if __name__ == "__main__":
    main()
