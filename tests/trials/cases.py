"""The playbooks beside real network plugins. A plain `pytest` does not collect this file."""

import json

import pytest

from lab import dataplane, measure_switches, traffic
from lab.api import eventually
from trials.agents import Felix, KubeRouter
from trials.scene import (
    GUARDED_SERVICE,
    HEALTH_CHECK_PORT,
    HOSTS_SERVICE,
    NODE_PORT,
    PODS,
    Scene,
    scene,
)

CLEANUP = "bpfKubeProxyIptablesCleanupEnabled"
EXCLUDED = "projectcalico.org/natExcludeService"


def play_in_vain(it: Scene, name: str, **variables: str) -> str:
    """If nothing else fails the node, the operator's check does so after the purge."""
    check = it.cluster.lab.folder / "check.yml"
    check.write_text("- ansible.builtin.fail: {msg: unhealthy}")
    said, node = it.play(name, True, unproxy_after_batch=str(check), **variables)
    assert node["state"] == "rolled_back"
    assert it.has_kube_proxys_rules()
    return said


def roll_back(it: Scene, plugin: str) -> str:
    with it.watched(f"{plugin}, a removal that is rolled back"):
        said = play_in_vain(it, "remove", unproxy_restart_agents="true")
    assert it.is_open(HEALTH_CHECK_PORT)
    return said


def remove(it: Scene, plugin: str) -> None:
    with it.watched(f"{plugin}, removal"):
        it.play("remove", unproxy_restart_agents=True)
    assert not it.has_kube_proxys_rules()
    assert it.is_open(HEALTH_CHECK_PORT)


def restore(it: Scene, plugin: str, **variables: str) -> None:
    with it.watched(f"{plugin}, restore"):
        it.play("restore", False, **variables)
    assert it.has_kube_proxys_rules()


def backends(it: Scene) -> set[str]:
    """Those in which some guest has Felix's rules."""
    chains = "".join(node.sh("nft list chains ip") for node in [it.node, *it.other_guests])
    names = {"nftables": "chain filter-cali-FORWARD", "iptables": "chain cali-FORWARD"}
    return {backend for backend, chain in names.items() if chain in chains}


def fail_on_node1(it: Scene, mode: str) -> None:
    """A switch to nftables mode, whose part that leads to `mode` fails on the last node."""
    check = it.cluster.lab.folder / "check.yml"
    ask = "busybox wget -qO- http://127.0.0.1:10249/proxyMode"
    fails = f"inventory_hostname == 'node1' and running.stdout.endswith('{mode}')"
    check.write_text(json.dumps([{"raw": ask, "register": "running", "failed_when": fails}]))
    _, node = it.play("switch_mode", True, unproxy_mode="nftables", unproxy_after_batch=str(check))
    assert node["state"] == "rolled_back"


@pytest.mark.parametrize("backend", ["Disabled", "Auto"])
def test_calico_in_a_switch(backend):
    with scene("ipvs", f"calico-{backend}") as it:
        with Felix(it.cluster, nftablesMode=backend).running():
            it.await_policy()
            for mode, wanted in (("nftables", "nftables"), ("ipvs", "iptables")):
                with it.watched(f"Calico, nftablesMode {backend}, to {mode}", may_wait=True):
                    it.play("switch_mode", unproxy_mode=mode)
                    assert backends(it) == {wanted}
        assert not it.harm()


@pytest.mark.parametrize("variable", ["Disabled", None], ids=["Kubespray", "Auto"])
def test_calico_with_vxlan_in_a_switch(variable):
    with scene("ipvs", f"calico-vxlan-{variable}", size=2, guests=2) as it:
        with Felix(it.cluster, variable).running():
            it.await_policy()
            assert "vxlan.calico" in it.other_guests[0].sh("ip route get 10.244.1.3")
            with it.watched("Calico on two nodes, to nftables, rolled back on one", may_wait=True):
                fail_on_node1(it, "nftables")
                assert backends(it) == {"iptables", "nftables"}
            with it.watched("Calico on two nodes, to nftables", may_wait=True):
                it.play("switch_mode", unproxy_mode="nftables")
                assert backends(it) == {"nftables"}
        assert not it.harm()


def test_calico_with_vxlan_in_two_parts(monkeypatch):
    monkeypatch.setenv("UNPROXY_KUBE_PROXY", "1.32")
    with scene("ipvs", "calico-two-parts", size=2, guests=2) as it:
        measure_switches.retag(it.cluster, "v1.32.3", "ipvs")
        with Felix(it.cluster, nftablesMode="Disabled").running():
            it.await_policy()
            with it.watched("1.32, the first part rolled back on one node", may_wait=True):
                fail_on_node1(it, "iptables")
            with it.watched("1.32, the second part rolled back on one node", may_wait=True):
                fail_on_node1(it, "nftables")
            with it.watched("1.32, the rest of the second part", may_wait=True):
                it.play("switch_mode", unproxy_mode="nftables")
            it.cluster.await_kube_proxy("nftables")
            assert backends(it) == {"nftables"}
        assert not it.harm()


def test_calico_and_what_stays_for_carried_connections():
    """No playbook follows the switch, and the way back to IPVS is a plain restart."""
    with scene("ipvs", "calico-remains") as it:
        felix = Felix(it.cluster, nftablesMode="Disabled")
        with felix.running():
            it.await_policy()
            hold = 'setsid --fork sleep 1800 3<>"/dev/tcp/$1/$2" &>/dev/null'
            it.node.sh(hold, *map(str, GUARDED_SERVICE))
            it.play("switch_mode", unproxy_mode="iptables")
            assert GUARDED_SERVICE[0] in it.node.sh("ip route show table local proto 117")
            syncs = felix.syncs(it.node)
            measure_switches.by_restart(it.cluster, "ipvs")
            eventually("Felix has restarted", lambda: felix.syncs(it.node) > syncs, 600)
            assert GUARDED_SERVICE[0] in it.node.sh("ip route show table local proto 117")
            assert it.reaches("pod", GUARDED_SERVICE)
            assert PODS["pod"] in it.node.sh("ipvsadm --list --connection --numeric")
            assert not it.reaches("intruder", GUARDED_SERVICE)


def test_calico_ebpf():
    with scene("ipvs", "calico-ebpf") as it:
        felix = Felix(it.cluster, nftablesMode="Disabled")
        with felix.running():
            it.await_policy()
            assert "Felix restarts endlessly" in it.check("remove", fails=True)
            with it.watched("Calico, from IPVS to iptables mode"):
                it.play("switch_mode", unproxy_mode="iptables")
            it.add_health_check()
            # What this step costs is the plugin's doing, so it is only printed.
            with it.watched("Calico, turning eBPF on", is_judged=False):
                felix.turn_ebpf_on(**{CLEANUP: False})
                it.await_policy()
            assert it.play("rehearse")[1]["rehearsal"] == {"result": "passed"}
            roll_back(it, "Calico eBPF")
            remove(it, "Calico eBPF")
            assert it.is_open(10256)
            restore(it, "Calico eBPF")
        assert not it.harm()


def test_calico_ebpf_and_a_socket_that_ipvs_opened():
    with scene("ipvs", "calico-old-socket") as it:
        felix, dns = Felix(it.cluster, nftablesMode="Disabled"), dataplane.DNS_SERVICE[0]
        with felix.running():
            it.node.sh('setsid --fork sleep 1800 3<>"/dev/udp/$1/53" &>/dev/null', dns)
            it.play("switch_mode", unproxy_mode="iptables")
            felix.turn_ebpf_on(**{CLEANUP: False})
            it.await_policy()
            assert "whose Services go through bpfin.cali now" in it.check("remove", fails=True)
            _, node = it.play("remove", unproxy_skip_checks=["connections"])
            verified = {(each["from"], each["address"]) for each in node["verified"]}
            assert ("host", f"{dns}:53") in verified
            assert not it.node.sh("ip route show table all proto 117")


def test_calico_ebpf_and_a_service_that_it_leaves_to_kube_proxy():
    """Neither the check of Calico's settings nor a probe looks at it, so only its client tells."""
    with scene("iptables", "calico-excluded") as it:
        felix = Felix(it.cluster, nftablesMode="Disabled")
        blind = {
            "unproxy_skip_checks": ["replacement"],
            "unproxy_probe_skip_services": ["default/on-the-host"],
            "unproxy_listen": 5,
        }
        # With an endpoint on another host, a pod gets no answer even from kube-proxy.
        it.add_service_on_the_host({EXCLUDED: "true"})
        with felix.running():
            felix.turn_ebpf_on(**{CLEANUP: False})
            it.await_policy()
            client = traffic.Client(it.cluster.pod(it.node), HOSTS_SERVICE)
            with it.watched("Calico eBPF, a removal that is refused"):
                said, node = it.play("remove", fails=True, **blind)
            assert not any(client.stop().failures)
            for words in ("[clients]", PODS["pod"], "default/on-the-host", EXCLUDED):
                assert words in said
            assert node["state"] == "refused"
            assert it.has_kube_proxys_rules()
        assert not it.harm()


def test_calico_ebpf_and_the_node_ports_of_two_nodes():
    """The second node has the stand-in for a data plane."""
    with scene("nftables", "calico-two-nodes", size=2) as it:
        dataplane.start(it.cluster.nodes[1])
        felix = Felix(it.cluster, nftablesMode="Enabled")
        with felix.running():
            felix.turn_ebpf_on(**{CLEANUP: False})
            it.await_policy()
            skip = ["default/guarded"]
            _, other = it.play(
                "remove", on="node2", unproxy_probe_from="node1", unproxy_probe_skip_services=skip
            )
            assert "translates it before it leaves" in str(other["not_verified"])
            assert {each["from"] for each in other["verified"]} == {"host", "pod"}
            with it.watched("Calico eBPF and nftables mode, removal"):
                _, node = it.play("remove", unproxy_probe_from="node2")
            from_afar = [each for each in node["verified"] if each["from"] not in ("host", "pod")]
            assert f"{it.cluster.address(it.node)}:{NODE_PORT}" in str(from_afar)
            assert not it.has_kube_proxys_rules()
        assert not it.harm()


def test_calico_with_vxlan_in_a_removal():
    with scene("iptables", "calico-vxlan-ebpf", size=2, guests=2) as it:
        felix = Felix(it.cluster, nftablesMode="Disabled")
        with felix.running():
            felix.turn_ebpf_on(**{CLEANUP: False})
            it.await_policy()
            with it.watched("Calico eBPF on two nodes, removal"):
                it.play("remove")
            assert not it.has_kube_proxys_rules()
            restore(it, "Calico eBPF on two nodes")
        assert not it.harm()


@pytest.mark.parametrize("mode", ["iptables", "nftables", "ipvs"])
def test_kube_router(mode):
    with scene(mode, f"kube-router-{mode}") as it:
        it.add_health_check()
        plugin = f"kube-router and {mode} mode"
        with KubeRouter(it.cluster).running():
            it.await_policy()
            # Without a restart, it does not take that port over.
            assert "[health_checks]" in it.check("remove", fails=True)
            roll_back(it, plugin)
            remove(it, plugin)
            restore(it, plugin)
        assert not it.harm()
