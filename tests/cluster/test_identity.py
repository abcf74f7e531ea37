"""A host must be its Node. kubelet is a stand-in, which reports the lab host's ids and address."""

import json
import re

from lab.baseline import LEASE, marks, unchanged
from lab.cluster import Cluster
from lab.hosts import Lab
from lab.runs import AUDIT, REMOVE, with_host_vars


def test_a_host_that_leads_to_another_node_is_refused_whatever_is_skipped(cluster, play):
    cluster.install_replacement()
    inventory = with_host_vars(cluster.inventory(), node3={"lab_host": "node2"})
    with unchanged(cluster):
        said = play(REMOVE, fails=True, inventory=inventory)
        assert "[machine] node3: this host is the machine of Node node2, and not" in said
        said = play(REMOVE, "-eunproxy_skip_checks=machine", fails=True, inventory=inventory)
        assert "[settings] node1, node2, node3: unproxy_skip_checks" in said


def test_a_host_that_is_named_by_its_address_finds_its_node(cluster, play, tmp_path):
    cluster.install_replacement()
    groups = {"kube_control_plane": ["NODE1"], "kube_node": ["192.168.77.12", "c.example.org"]}
    hosts = zip((name for names in groups.values() for name in names), cluster.nodes, strict=True)
    inventory = cluster.lab.inventory(groups, unproxy_report=str(tmp_path / "report.json"))
    with_host_vars(inventory, **{name: {"lab_host": host.name} for name, host in hosts})
    cluster.nodes[2].sh("ip address add 192.168.78.13/32 dev eth0")
    try:
        said = play(AUDIT, inventory=inventory)
    finally:
        cluster.nodes[2].sh("ip address delete 192.168.78.13/32 dev eth0")
    assert "primary addresses, so no longer on 192.168.78.13" in said

    play(REMOVE, "--limit=192.168.77.12", inventory=inventory)
    assert marks(cluster) == {"node2": "finished"}
    nodes = json.loads((tmp_path / "report.json").read_text())["nodes"]
    assert nodes["192.168.77.12"]["node"] == "node2"


def test_a_cluster_with_the_same_names_and_addresses_is_never_touched(cluster, play):
    cluster.install_replacement()
    with Lab() as lab:
        production = Cluster.create(lab, size=2)
        production.install_replacement()
        groups = {"kube_control_plane": ["foreign", "node1"], "kube_node": ["node2"]}
        foreign = {"lab_name": lab.name, "lab_host": "node1"}
        inventory = with_host_vars(cluster.lab.inventory(groups), foreign=foreign)
        with unchanged(production):
            limit = "--limit=node2"
            said = play(
                REMOVE, limit, "-eunproxy_api_host=foreign", fails=True, inventory=inventory
            )
            assert re.search(r"\[machine\] node2: .*kubelet reports another machine id", said)
            assert marks(cluster) == {}

            assert "-> foreign" in play(REMOVE, limit, inventory=inventory)
            assert marks(cluster) == {"node2": "finished"}
            assert "A rollout is unfinished" in play(AUDIT, limit, inventory=inventory)
        assert production.api.find(LEASE) is None
