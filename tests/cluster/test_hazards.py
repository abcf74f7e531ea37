"""That the API server gives the checks all that they read. The cases and their harmless twins are
in src/cluster/plans/tests."""

from lab.api import path
from lab.baseline import unchanged
from lab.neighbours import (
    balanced,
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

PRIVATE = {"annotations": {"load-balancer.hetzner.cloud/use-private-ip": "true"}}


def test_what_ipvs_would_break_is_refused(cluster, switch):
    harmful = [
        *metallb("L2Advertisement", "BGPAdvertisement"),
        kube_vip(vip_arp="True", svc_enable="true"),
        node_local_dns(),
        service("on-a-node", externalIPs=["192.168.77.12"]),
        service("on-the-api", externalIPs=["192.168.77.1"]),
        service("before-the-api", {"port": 6443}, externalIPs=["192.168.77.1"]),
        balanced({"ip": "10.0.0.2"}, PRIVATE),
    ]
    with installed(cluster, harmful), unchanged(cluster):
        said = switch(mode="ipvs")["msg"]
        for words in (
            "MetalLB",
            "kube-vip",
            "node-local-dns",
            "on-a-node",
            "on-the-api",
            "special",
        ):
            assert words in said
        assert "before-the-api" not in said
        passing = switch(
            mode="ipvs",
            proxy_config={"ipvs": {"strictARP": True}},
            skip_checks=["node_local_dns", "service_addresses"],
            _ansible_check_mode=True,
        )
        assert passing["refusals"] == []


def test_a_clouds_balancer_is_refused(cluster, switch):
    cluster.register("cloud1", "192.168.77.99", {"kubernetes.io/os": "none"})
    cluster.api.patch(path("Node", "cloud1"), {"spec": {"providerID": "cloud://1"}})
    with installed(cluster, [balanced({"ip": "203.0.113.80"})]):
        result = switch(mode="ipvs", _ansible_check_mode=True)
    [refusal] = result["refusals"]
    assert refusal["check"] == "service_addresses"
    assert "default/special (203.0.113.80)" in refusal["problem"]


def test_what_a_removal_would_disturb_is_warned_of(cluster, remove_unchecked):
    harmful = [scraper("kube-proxy"), pod_monitor("kube-system"), node_local_dns()]
    with installed(cluster, harmful):
        said = str(remove_unchecked(_ansible_check_mode=True)["warnings"])
        for words in ("kube-system/scrape", "PodMonitor default/", "send queries past it"):
            assert words in said
        with installed(cluster, [local_redirect("dns")]):
            said = str(remove_unchecked(_ansible_check_mode=True)["warnings"])
        assert "send queries past it" not in said


def test_a_user_confined_to_kube_system_is_told_what_was_not_checked(cluster, switch):
    with installed(cluster, metallb()), reader(cluster) as kubeconfig:
        result = switch(mode="ipvs", kubeconfig=kubeconfig, _ansible_check_mode=True)
    assert result["refusals"] == []
    assert any("not checked whether MetalLB" in it for it in result["warnings"])
