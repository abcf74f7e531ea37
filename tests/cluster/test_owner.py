"""The checks `owner` and `dependents`."""

from lab.api import eventually, path
from lab.baseline import (
    ACCOUNT,
    BINDING,
    CONFIG_MAP,
    DAEMON_SET,
    KUBEADM_CONFIG,
    objects,
    pod_uids,
    unchanged,
)
from lab.replacements import kube_router, manifest, mounts, workload

OWNERS = [
    ("labels", {"eks.amazonaws.com/component": "kube-proxy"}, "add-on in EKS"),
    ("labels", {"k0s.k0sproject.io/stack": "kubeproxy"}, "spec.network.kubeProxy.disabled"),
    ("annotations", {"meta.helm.sh/release-name": "proxy"}, "Helm release"),
    ("labels", {"app.kubernetes.io/managed-by": "pulumi"}, "managed by pulumi"),
    ("labels", {"addonmanager.kubernetes.io/mode": "Reconcile"}, "addon-manager"),
    ("annotations", {"argocd.argoproj.io/tracking-id": "x"}, "Argo CD application"),
]
PROXY = {"name": "proxy", "image": "example/kube-proxy:v1.34.3"}


def test_another_owners_daemon_set_is_refused(cluster, remove_unchecked, switch):
    for field, mark, phrase in OWNERS:
        cluster.api.patch(DAEMON_SET, {"metadata": {field: mark}})
        with unchanged(cluster):
            assert phrase in remove_unchecked()["msg"]
            assert phrase in switch(mode="nftables")["msg"]
        cluster.api.patch(DAEMON_SET, {"metadata": {field: dict.fromkeys(mark)}})


def test_labels_that_anyone_might_set_name_no_owner(cluster, remove_unchecked):
    labels = {"tier": "node", "origin": "gardener", "app.kubernetes.io/instance": "system"}
    labels["app.kubernetes.io/managed-by"] = "kubeadm"
    cluster.api.patch(DAEMON_SET, {"metadata": {"labels": labels}})
    result = remove_unchecked(_ansible_check_mode=True)
    assert result["refusals"] == []
    assert any("Argo CD 2" in warning for warning in result["warnings"])


def test_talos_is_known_by_its_nodes(cluster, remove_unchecked):
    cluster.api.delete(KUBEADM_CONFIG)
    cluster.register("talos1", "192.168.77.99", {"kubernetes.io/os": "none"})
    assert "Talos" not in remove_unchecked()["msg"]
    status = {"nodeInfo": {"osImage": "Talos (v1.11.2)"}}
    cluster.api.patch(f"{path('Node', 'talos1')}/status", {"status": status})
    assert "cluster.proxy.disabled" in remove_unchecked()["msg"]


def test_gardeners_daemon_sets_are_found_under_their_own_names(cluster, remove_unchecked):
    daemon_set = workload("kube-proxy-pool-v1.34.3", PROXY)
    daemon_set["metadata"]["annotations"] = {"resources.gardener.cloud/origin": "shoot/proxy"}
    cluster.api.delete(DAEMON_SET)
    cluster.install([daemon_set])
    result = remove_unchecked()
    assert (result["changed"], "in the Shoot" in result["msg"]) == (False, True)
    assert CONFIG_MAP in objects(cluster)


def test_a_cluster_without_kubeadm_is_refused_unless_the_check_is_skipped(cluster, remove):
    cluster.api.delete(KUBEADM_CONFIG)
    with unchanged(cluster):
        assert "no ConfigMap kube-system/kubeadm-config" in remove()["msg"]
    assert remove(skip_checks="owner,replacement")["changed"]
    assert objects(cluster) == {}


def test_a_static_pod_is_refused(cluster, remove_unchecked):
    spec = {"nodeName": "node2", "containers": [PROXY]}
    mirror = manifest("v1", "Pod", "kube-proxy-node2", "kube-system", spec=spec)
    mirror["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "0123"}
    cluster.api.create(mirror)
    with unchanged(cluster):
        assert "as a static pod: kube-proxy-node2" in remove_unchecked()["msg"]


def test_pods_without_their_daemon_set_are_not_gone(cluster, remove_unchecked):
    cluster.api.delete(DAEMON_SET, propagationPolicy="Orphan")
    eventually("the DaemonSet is gone", lambda: not cluster.api.find(DAEMON_SET))
    with unchanged(cluster):
        assert "pods that no DaemonSet owns" in remove_unchecked()["msg"]


def test_all_that_fails_is_reported_at_once(cluster, remove):
    cluster.api.patch(DAEMON_SET, {"metadata": {"labels": OWNERS[0][1]}})
    with unchanged(cluster):
        result = remove(nodes=["node1", "worker-7"])
    assert {it["check"] for it in result["refusals"]} == {"nodes", "owner", "replacement"}
    assert "no Node named worker-7" in result["msg"]
    assert all(it["remedy"] in result["msg"] for it in result["refusals"])


def test_the_config_map_that_kube_router_mounts_stays(cluster, remove):
    cluster.install(kube_router("--kubeconfig=/var/lib/kube-router/kubeconfig"))
    kept = {"object": "ConfigMap kube-system/kube-proxy", "reason": "used by DaemonSet kube-router"}
    assert remove()["kept"] == [kept]
    assert objects(cluster).keys() == {CONFIG_MAP, KUBEADM_CONFIG}
    again = remove()
    assert (again["changed"], again["kept"]) == (False, [kept])
    assert remove(skip_checks=["dependents"])["removed"] == {"configmaps": 1}


def test_kube_proxy_for_windows_keeps_its_pods_and_what_it_uses(cluster, remove_unchecked):
    windows = {"kubernetes.io/os": "windows"}
    cluster.register("windows1", "192.168.77.99", windows)
    pod = {"serviceAccountName": "kube-proxy", "nodeSelector": windows}
    daemon_set = workload("kube-proxy-windows", PROXY, volumes=mounts("kube-proxy"), **pod)
    daemon_set["spec"]["selector"]["matchLabels"]["k8s-app"] = "kube-proxy"
    cluster.install([daemon_set])
    before = pod_uids(cluster, "kube-proxy-windows")
    assert cluster.api.items(f"{path('Pod')}?labelSelector=k8s-app=kube-proxy")[3:]

    result = remove_unchecked(nodes=["node1", "node2", "node3"], finished=True)

    assert objects(cluster).keys() == {ACCOUNT, BINDING, CONFIG_MAP, KUBEADM_CONFIG}
    assert [it["reason"] for it in result["kept"]] == ["used by DaemonSet kube-proxy-windows"] * 3
    assert pod_uids(cluster, "kube-proxy-windows") == before
