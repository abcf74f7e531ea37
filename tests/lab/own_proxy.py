"""A lab cluster whose nodes start the real kube-proxy: as a systemd unit, or as a plain process.

python -m lab.own_proxy LAB     # one guest, with the unit in IPVS mode
"""

import sys
from pathlib import Path

from lab import guest_node, node_state, tools
from lab.api import eventually, path
from lab.baseline import ADDON, KUBEADM_CONFIG
from lab.cluster import Cluster
from lab.hosts import Host, Lab

FOLDER = "/etc/kube-proxy"
UNIT_FILE = "/etc/systemd/system/kube-proxy.service"
DISK = ("etc/kube-proxy", "etc/systemd/system", "etc/unproxy")

# Laid out as kubeasz has them.
UNIT = """[Unit]
Description=kube-proxy

[Service]
WorkingDirectory={folder}
ExecStart={program} \\
  {arguments}
Restart=always
RestartSec=5
StandardOutput=append:/run/kube-proxy.log
StandardError=inherit

[Install]
WantedBy=multi-user.target
"""
CONFIG = """kind: KubeProxyConfiguration
apiVersion: kubeproxy.config.k8s.io/v1alpha1
clientConnection:
  kubeconfig: "{folder}/kubeconfig"
# The pods' range, for masquerading.
clusterCIDR: "10.244.0.0/16"
conntrack:
  maxPerCore: 0
hostnameOverride: "{node}"
metricsBindAddress: 0.0.0.0:10249
mode: "{mode}"
oomScoreAdj: 0
"""
# Anything else would change settings of the whole machine.
FLAGS = (
    "--kubeconfig={folder}/kubeconfig --hostname-override={node} --cluster-cidr=10.244.0.0/16 "
    "--conntrack-max-per-core=0 --oom-score-adj=0 --metrics-bind-address=0.0.0.0:10249"
)
# With a mode it starts kube-proxy anew, and without one it only ends it.
SCRIPT = """#!/bin/bash
if pid=$(cat /run/kube-proxy.pid 2>/dev/null); then
  kill "$pid"
  while grep -qs kube-proxy "/proc/$pid/cmdline"; do sleep 0.1; done
  rm /run/kube-proxy.pid
fi
if [ -n "${{1:-}}" ]; then
  PATH=/run/lab/bin:$PATH
  setsid {program} {flags} --proxy-mode="$1" &>>/run/kube-proxy.log </dev/null &
  echo $! >/run/kube-proxy.pid
fi
"""


def leave_kubeadm(cluster: Cluster) -> None:
    """The rules of the DaemonSet's pods stay."""
    for url in [*reversed(ADDON), KUBEADM_CONFIG]:
        cluster.api.delete(url)
    eventually("the pods are gone", lambda: not cluster.pods())
    for node in cluster.nodes:
        node.write(f"{FOLDER}/kubeconfig", (cluster.control.files / "admin.conf").read_text())


def install_unit(node: Host, mode: str, on_flags: bool = False) -> None:
    """As an installer does, also for a unit that exists."""
    values = {"folder": FOLDER, "node": node.name, "mode": mode}
    arguments = f"{FLAGS} --proxy-mode={mode}" if on_flags else "--config=config.yaml"
    program = tools.kubernetes("kube-proxy")
    node.write(f"{FOLDER}/config.yaml", CONFIG.format(**values))
    node.write(
        UNIT_FILE, UNIT.format(program=program, arguments=arguments.format(**values), **values)
    )
    node.sh("systemctl daemon-reload; systemctl enable kube-proxy; systemctl restart kube-proxy")


def install_script(node: Host) -> Path:
    flags = FLAGS.format(folder=FOLDER, node=node.name)
    script = Path(FOLDER, "run")
    node.write(script, SCRIPT.format(program=tools.kubernetes("kube-proxy"), flags=flags))
    node.run("chmod", "+x", script)
    return script


def await_mode(cluster: Cluster, node: Host, mode: str) -> None:
    def has_synced() -> bool:
        return node_state.synced_mode(cluster.control.host, cluster.address(node)) == mode

    eventually(f"kube-proxy has synced in {mode} mode on {node.name}", has_synced, 600)


def create(lab: Lab, mode: str) -> Cluster:
    cluster = Cluster.create(lab, mode, size=1, guest=True, systemd=True)
    leave_kubeadm(cluster)
    install_unit(cluster.nodes[0], mode)
    await_mode(cluster, cluster.nodes[0], mode)
    return cluster


def reboot(cluster: Cluster) -> None:
    """The node has no pod afterwards."""
    (node,) = cluster.nodes
    guest_node.reboot(cluster.control, node.name, cluster.address(node), *DISK)
    boot_id = node.sh("cat /proc/sys/kernel/random/boot_id").strip()
    status = {"status": {"nodeInfo": {"bootID": boot_id}}}
    cluster.api.patch(f"{path('Node', node.name)}/status", status)


if __name__ == "__main__":
    Lab(sys.argv[1]).destroy()
    create(Lab(sys.argv[1]), "ipvs")
