"""What the real network plugins taught, on stand-ins that need a guest's kernel."""

import json

from lab import socket_balancer, traffic
from lab.cluster import Cluster
from lab.hosts import Lab

FORWARDING = """
echo 1 >/proc/sys/net/ipv4/ip_forward
nft 'table ip vpn {
  chain in { type nat hook prerouting priority -100; tcp dport 80 dnat to 10.96.0.80; }
  chain out { type nat hook postrouting priority 100; masquerade; }
}'
"""

# As Felix, it notices kube-proxy's device, and has its chain for IPVS some seconds later.
FELIX = """#!/bin/sh
until [ -e /sys/class/net/kube-ipvs0 ]; do sleep 1; done
sleep 10
ipvsadm --save --numeric >/run/served-meanwhile
ip route show table local | grep 10.96.0.80 >/run/local-meanwhile
iptables-nft -N cali-forward-check
sleep 600
"""


def test_a_socket_balancer_and_felix_are_not_taken_on_trust(tmp_path):
    def play(name, status, *flags, **variables):
        report = tmp_path / "report.json"
        variables |= {"unproxy_report": str(report), "unproxy_wait_timeout": 600}
        done = cluster.playbook(f"unproxy.kube.{name}", *flags, **variables)
        assert done.returncode == status, done.stdout
        return json.loads(report.read_text())["nodes"]

    with Lab() as lab:
        cluster = Cluster.create(lab, size=2, guest=True)
        guest, other = cluster.nodes
        cluster.install_replacement()
        guest.run("nft", "delete table ip stand-in")

        socket_balancer.start(guest, cluster.address(other), host_only=True)
        nodes = play("rehearse", 2)
        failed = {(it["from"], it["address"]) for it in nodes["node1"]["rehearsal"]["failed"]}
        assert ("pod", "10.96.0.80:80") in failed
        assert ("host", "10.96.0.80:80") not in failed
        node2 = play("remove", 0, "--limit=node2", unproxy_probe_from="node1")["node2"]
        assert "translates it before it leaves" in str(node2["not_verified"])
        assert {it["from"] for it in node2["verified"]} == {"host", "pod"}
        play("restore", 0, "--limit=node2")

        # As a VPN's proxy does, the pod sends another host's packets on, and opens no socket.
        socket_balancer.start(guest, cluster.address(guest))
        cluster.pod(guest).sh(FORWARDING)
        with traffic.asking(cluster.control.host, ("10.244.1.2", 80)):
            node1 = play("rehearse", 2, "--limit=node1", unproxy_listen=3)["node1"]
        (found,) = node1["traffic"]["clients"]
        assert (found["client"], found["service"]) == ("pod 10.244.1.2", "default/web")
        assert "hostNamespaceOnly" in node1["checks"]["refusals"][0]["remedy"]
        cluster.pod(guest).run("nft", "delete table ip vpn")
        socket_balancer.stop(guest)

        guest.write("/run/calico-felix", FELIX)
        # The route is as an earlier switch from IPVS leaves it for a socket of the host.
        guest.sh(
            """
            ip route add local 10.96.0.80 dev lo proto 117 metric 117117 src "$1"
            iptables-nft -N cali-FORWARD
            chmod +x /run/calico-felix
            setsid --fork /run/calico-felix &>/dev/null
        """,
            cluster.address(guest),
        )
        play("switch_mode", 0, "--limit=node1", unproxy_mode="ipvs")
        assert guest.sh("cat /run/served-meanwhile") == ""
        # On any other device, Felix would exempt the address from the pods' ingress policies.
        (route,) = guest.sh("cat /run/local-meanwhile").splitlines()
        assert route.startswith("local 10.96.0.80 dev kube-ipvs0 ")
        assert "10.96.0.80:80" in guest.sh("ipvsadm --save --numeric")
