"""`unproxy_proxy_config` and a restore's mode, in the playbooks. kubelet is a stand-in."""

import json

import yaml

from lab import tools
from lab.baseline import CONFIG_MAP, DAEMON_SET, marks, objects, unchanged
from lab.node_state import synced_mode
from lab.replacements import kube_router
from lab.runs import RESTORE, SWITCH, yaml_file

HAS_THE_MARK = "(iptables-nft-save; iptables-legacy-save; nft list ruleset) | grep -E '0x0*2000'"
UDP_TIMEOUT = "cat /proc/sys/net/netfilter/nf_conntrack_udp_timeout"
OTHER_BIT = {"unproxy_proxy_config": {"iptables": {"masqueradeBit": 13}}}


def test_kube_proxy_itself_agrees_on_which_values_are_bad(cluster):
    """With --write-config-to it ends after its validation."""
    cases = yaml.safe_load((tools.ROOT / "tests/fixtures/proxy-config-values.yml").read_text())
    kind = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"}
    host, flags = cluster.nodes[0], ["--config=/run/tried.json", "--write-config-to=/run/tried.out"]
    found = {verdict: [] for verdict in cases}
    for settings in cases["accepted"] + cases["rejected"]:
        host.write("/run/tried.json", json.dumps(kind | settings))
        done = host.run(tools.kubernetes("kube-proxy"), *flags, check=False, timeout=60)
        found["rejected" if done.returncode else "accepted"].append(settings)
    assert found == cases


def test_settings_are_rolled_back_with_the_mode(start, cluster, play):
    shows_it = {"raw": f"{HAS_THE_MARK} && {UDP_TIMEOUT} | grep -x 17"}
    unhealthy = yaml_file(cluster, shows_it, {"fail": {"msg": "unhealthy"}})
    settings = OTHER_BIT["unproxy_proxy_config"] | {"conntrack": {"udpTimeout": "17s"}}
    variables = {"unproxy_mode": "nftables", "unproxy_after_batch": unhealthy}
    variables["unproxy_proxy_config"], before = settings, cluster.nodes[1].sh(UDP_TIMEOUT)
    said = play(SWITCH, "--limit=node2", fails=True, **variables)
    assert "unproxy_after_batch failed: unhealthy" in said
    assert "Rolled back: node2." in said
    assert (objects(cluster), marks(cluster)) == (start.objects, {})
    assert not cluster.nodes[1].sh(f"{HAS_THE_MARK} || true")
    assert cluster.nodes[1].sh(f"{UDP_TIMEOUT}; find /run/unproxy -name 'sysctls-*'") == before


def test_settings_alone_are_shown_and_rolled_out(cluster, play):
    variables = {"unproxy_mode": "iptables", "unproxy_serial": ["100%"], **OTHER_BIT}
    with unchanged(cluster):
        said = play(SWITCH, "--check", "--diff", **variables)
    assert "ConfigMap kube-system/kube-proxy: mode: iptables; iptables.masqueradeBit: 13" in said
    next_command = "switch_mode -e unproxy_mode=iptables with the same unproxy_proxy_config"
    assert next_command in play(SWITCH, "--limit=node2", **variables)
    assert next_command in play("unproxy.kube.audit", "--limit=node2")
    play(SWITCH, **variables)
    config = yaml.safe_load(cluster.api.get(CONFIG_MAP)["data"]["config.conf"])
    assert (config["iptables"]["masqueradeBit"], marks(cluster)) == (13, {})
    assert all(host.sh(HAS_THE_MARK) for host in cluster.nodes)


def test_a_restore_takes_another_mode_and_other_settings(cluster, play, remove_unchecked):
    remove_unchecked()
    play(RESTORE, unproxy_mode="nftables", **OTHER_BIT)
    assert all(host.sh(HAS_THE_MARK) for host in cluster.nodes)
    assert [synced_mode(host) for host in cluster.nodes] == ["nftables"] * 3


def test_a_restore_beside_kube_router_keeps_the_pods_that_lack_modprobe(
    start, cluster, play, remove_unchecked
):
    """A pod that replaced them would flush IPVS. kube-router is a stand-in."""
    cluster.install(kube_router("--kubeconfig=/kubeconfig"))
    remove_unchecked()
    play(RESTORE, unproxy_mode="nftables")
    cluster.await_rollout("kube-proxy")
    assert (objects(cluster)[DAEMON_SET], marks(cluster)) == (start.objects[DAEMON_SET], {})
    assert ["modprobe" in json.dumps(it["spec"]) for it in cluster.pods().values()] == [True] * 3
    assert [synced_mode(host) for host in cluster.nodes] == ["nftables"] * 3
