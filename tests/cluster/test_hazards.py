"""What else in the cluster a change would break, each beside its harmless twin."""

import pytest

from lab.baseline import CONFIG_MAP, unchanged
from lab.neighbours import (
    DNS_ADDRESS,
    installed,
    kube_vip,
    local_redirect,
    metallb,
    node_local_dns,
    pod_monitor,
    reader,
    scraper,
    service,
)
from lab.replacements import antrea, cilium, workload

# The check, words of its message, what it refuses, and what it lets pass.
FOR_IPVS = {
    "metallb": (
        "strict_arp",
        "MetalLB (DaemonSet default/speaker)",
        metallb("L2Advertisement", "BGPAdvertisement"),
        metallb("BGPAdvertisement"),
    ),
    "metallb without its definitions": (
        "strict_arp",
        "strictARP",
        metallb(),
        [workload("bgp", {"name": "ovn-speaker"})],
    ),
    "kube-vip": (
        "strict_arp",
        "kube-vip (Pod kube-system/kube-vip-node1)",
        [kube_vip(vip_arp="True", svc_enable="true")],
        [kube_vip(vip_arp="False", svc_enable="true")],
    ),
    "node-local-dns": (
        "node_local_dns",
        f"node-local-dns) listens on {DNS_ADDRESS}",
        [node_local_dns()],
        [node_local_dns(addresses="169.254.25.10")],
    ),
    "a node's address": (
        "service_addresses",
        "default/special (192.168.77.12 of node2)",
        [service(externalIPs=["192.168.77.12"])],
        [service(externalIPs=["192.168.77.200"])],
    ),
}

# Words of the warning, what brings it, and what does not.
FOR_REMOVAL = {
    "a scraping Service": ("kube-system/scrape", [scraper("kube-proxy")], [scraper("kube-dns")]),
    "a PodMonitor": ("PodMonitor default/", [pod_monitor("kube-system")], [pod_monitor("default")]),
    "a cache beside Cilium": (
        "send queries past it",
        [*cilium(), node_local_dns(), local_redirect("web")],
        [*cilium(), node_local_dns(), local_redirect("dns")],
    ),
    "a cache beside Antrea": (
        "send queries past it",
        [*antrea(), node_local_dns()],
        [*antrea(more="  skipServices: [default/dns]"), node_local_dns()],
    ),
}


@pytest.mark.parametrize(("check", "words", "harmful", "harmless"), FOR_IPVS.values(), ids=FOR_IPVS)
def test_what_ipvs_would_break_is_refused(cluster, switch, check, words, harmful, harmless):
    with installed(cluster, harmful), unchanged(cluster):
        result = switch(mode="ipvs")
        assert [it["check"] for it in result["refusals"]] == [check]
        assert words in result["msg"]
        for other in ({"mode": "nftables"}, {"mode": "ipvs", "skip_checks": [check]}):
            assert switch(**other, _ansible_check_mode=True)["refusals"] == []
    with installed(cluster, harmless):
        assert switch(mode="ipvs", _ansible_check_mode=True)["refusals"] == []


def test_strict_arp_lets_a_layer_2_balancer_pass(cluster, switch):
    text = cluster.api.get(CONFIG_MAP)["data"]["config.conf"]
    strict = text.replace("strictARP: false", "strictARP: true")
    cluster.api.patch(CONFIG_MAP, {"data": {"config.conf": strict}})
    with installed(cluster, metallb("L2Advertisement")):
        assert switch(mode="ipvs", _ansible_check_mode=True)["refusals"] == []


@pytest.mark.parametrize(("words", "harmful", "harmless"), FOR_REMOVAL.values(), ids=FOR_REMOVAL)
def test_what_a_removal_would_disturb_is_warned_of(cluster, remove, words, harmful, harmless):
    has_plugin = any(it["kind"] == "ConfigMap" for it in harmful)
    for manifests, count in ((harmful, 1), (harmless, 0)):
        with installed(cluster, manifests):
            skipped = [] if has_plugin else ["replacement"]
            result = remove(skip_checks=skipped, _ansible_check_mode=True)
        assert result["refusals"] == []
        assert sum(words in it for it in result["warnings"]) == count


def test_a_user_confined_to_kube_system_is_told_what_was_not_checked(cluster, switch):
    with installed(cluster, metallb()), reader(cluster) as kubeconfig:
        result = switch(mode="ipvs", kubeconfig=kubeconfig, _ansible_check_mode=True)
    assert result["refusals"] == []
    assert any("not checked whether MetalLB" in it for it in result["warnings"])
