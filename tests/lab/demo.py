"""`make demo`: the playbook `remove` on a three-node lab cluster, refused and then let through."""

import difflib
import os
import subprocess
import sys

from lab import dataplane, node_state, tools, traffic
from lab.cluster import Cluster
from lab.hosts import Lab
from lab.replacements import WEB_SERVICE

SAMPLE = 4
SHORT_OUTPUT = {"ANSIBLE_DISPLAY_SKIPPED_HOSTS": "false", "ANSIBLE_CALLBACK_RESULT_FORMAT": "yaml"}


def heading(text: str) -> None:
    print(f"\n=== {text}\n", flush=True)


def show_nodes(cluster: Cluster) -> int:
    """Returns how many lines of all firewalls differ from before kube-proxy first ran."""
    total = 0
    for host in cluster.nodes:
        own = cluster.own_state(host)
        changes = [it for it in difflib.ndiff(own, cluster.state(host)) if it[0] in "+-"]
        runs = "runs" if node_state.kube_proxy_pids(host) else "does not run"
        answers = "answers" if traffic.answers(host, WEB_SERVICE) else "DOES NOT ANSWER"
        print(f"{host.name}: kube-proxy {runs}, and the Service {answers}.")
        print(f"  {len(changes)} lines of the firewall differ from the node's own {len(own)}.")
        for line in changes[:: max(1, len(changes) // SAMPLE)][:SAMPLE]:
            print(f"    {line[:110]}")
        total += len(changes)
    return total


def remove(cluster: Cluster) -> tuple[bool, int]:
    """Whether the playbook went through, and how many connections failed meanwhile."""
    origins = [*cluster.nodes, *map(cluster.pod, cluster.nodes)]
    clients = [traffic.Client(host, WEB_SERVICE) for host in origins]
    command = [str(tools.ansible()), f"--inventory={cluster.inventory()}", "unproxy.kube.remove"]
    env = tools.ansible_environment() | SHORT_OUTPUT
    status = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=False).returncode
    outcomes = [client.stop() for client in clients]
    failed = sum(sum(outcome.failures) for outcome in outcomes)
    opened = sum(outcome.attempts for outcome in outcomes)
    print(f"Hosts and pods opened {opened} connections to the Service meanwhile: {failed} failed.")
    return status == 0, failed


def main() -> None:
    if os.geteuid():
        sys.exit("The demo makes network namespaces, which needs root.")
    with Lab() as lab:
        heading("Starting three nodes: real control plane and kube-proxy, a stand-in for kubelet")
        cluster = Cluster.create(lab)
        show_nodes(cluster)

        heading("A stand-in for Cilium that serves hosts but not pods. unproxy.kube.remove:")
        cluster.install_replacement()
        for host in cluster.nodes:
            dataplane.damage(host, "pods")
        went_through, failed_in_the_rehearsal = remove(cluster)
        if went_through:
            sys.exit("The rehearsal should have refused.")

        heading("The stand-in now serves pods too. unproxy.kube.remove:")
        for host in cluster.nodes:
            dataplane.start(host)
        went_through, failed = remove(cluster)
        if not went_through:
            sys.exit("The playbook failed.")

        heading("Afterwards")
        left = show_nodes(cluster)
    print("\nThe lab is gone.")
    sys.exit(bool(left or failed or failed_in_the_rehearsal))


if __name__ == "__main__":
    main()
