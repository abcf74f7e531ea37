"""Times each batch of `remove` as its operator sees it, over a real sshd and sudo on each node.

The controller, the control plane and all nodes share this machine's cores. A relay in front of each
sshd delays the data, and counts the round trips. kubelet and the replacement are stand-ins.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from slow_link import SlowLink

from lab import ssh, tools
from lab.cluster import Cluster
from lab.hosts import Lab

RELAY_PORT = 2222


def inventory(cluster: Cluster, key: Path, *, pipelining: bool) -> Path:
    variables = ssh.settings(key.parent) | {"ansible_ssh_private_key_file": str(key)}
    file = cluster.inventory(ansible_pipelining=pipelining, ansible_port=RELAY_PORT, **variables)
    content = json.loads(file.read_text())
    content["all"]["hosts"] = {
        node.name: {"ansible_host": cluster.address(node)} for node in cluster.nodes
    }
    file.write_text(json.dumps(content))
    return file


def time_batches(cluster: Cluster, hosts: Path) -> None:
    process = cluster.control.host.start(
        tools.ansible(),
        f"--inventory={hosts}",
        "unproxy.kube.remove",
        env=tools.ansible_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    start = last = time.monotonic()
    said, done = [], 0
    print("| Part | Hosts | Seconds |\n|---|--:|--:|")
    for line in process.stdout or []:
        said.append(line)
        if "Batch 1 of" in line:
            part = f"Checks | {len(cluster.nodes)}"
        elif found := re.search(r"Nodes done: (\d+)", line):
            part, done = f"Batch | {int(found[1]) - done}", int(found[1])
        else:
            continue
        print(f"| {part} | {time.monotonic() - last:.1f} |", flush=True)
        last = time.monotonic()
    if process.wait():
        sys.exit("".join(said))
    print(f"| The whole run | {done} | {time.monotonic() - start:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=20)
    parser.add_argument("--delay", type=float, default=50, help="of a round trip, in milliseconds")
    parser.add_argument("--pipelining", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    with Lab() as lab, contextlib.ExitStack() as servers:
        cluster, key = Cluster.create(lab, size=options.hosts), lab.folder / "key"
        cluster.install_replacement()
        links = []
        for node in cluster.nodes:
            address = cluster.address(node)
            servers.enter_context(ssh.server(node, address, key))
            link = SlowLink(node, (address, RELAY_PORT), (address, 22), options.delay / 1000)
            links.append(servers.enter_context(contextlib.closing(link)))
        time_batches(cluster, inventory(cluster, key, pipelining=options.pipelining))
        api_host, *others = (it.round_trips for it in links)
        print(f"\nRound trips: {statistics.median(others):.0f} to the median host,", end=" ")
        print(f"and {api_host} to the one that also calls the API server.")


if __name__ == "__main__":
    main()
