"""Measures what `remove` costs the controller, on lab clusters with a live kube-proxy on each node.

The lab's hosts run on this machine too, so their commands' CPU time is counted and taken off. The
connection is local: SSH is not measured. kubelet and the replacement are stand-ins.
"""

import argparse
import os
import sys

from fleet import cpu_of_children

from lab.cluster import Cluster
from lab.hosts import Lab

LARGE_CLUSTER = 1000


def measure(size: int) -> tuple[int, float, float]:
    """The tasks, the megabytes sent and the controller's CPU seconds."""
    with Lab() as lab:
        cluster = Cluster.create(lab, size=size)
        cluster.install_replacement()
        log = lab.folder / "usage"
        os.environ["UNPROXY_LAB_USAGE"] = str(log)
        before = cpu_of_children()
        done = cluster.playbook("unproxy.kube.remove")
        cpu = cpu_of_children() - before
        if done.returncode:
            sys.exit(done.stdout)
        rows = [map(float, line.split()) for line in log.read_text().splitlines()]
        on_hosts, sent = map(sum, zip(*rows, strict=True))
        return done.stdout.count("\nTASK ["), sent / 1e6, cpu - on_hosts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[3, 5, 50])
    print("| Hosts | Tasks | Sent | Controller's CPU | Per host |\n|--:|--:|--:|--:|--:|")
    seconds = {}
    for size in parser.parse_args().hosts:
        tasks, sent, seconds[size] = measure(size)
        cpu = f"{seconds[size]:.1f} s | {seconds[size] / size:.2f} s"
        print(f"| {size} | {tasks} | {sent:.0f} MB | {cpu} |", flush=True)
    if len(seconds) > 1:
        small, large = sorted(seconds)[-2:]
        each = (seconds[large] - seconds[small]) / (large - small)
        minutes = (seconds[large] + each * (LARGE_CLUSTER - large)) / 60
        print(f"\nOne more host costs {each:.2f} s, so {LARGE_CLUSTER} cost {minutes:.0f} minutes.")


if __name__ == "__main__":
    main()
