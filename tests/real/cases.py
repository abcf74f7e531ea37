"""What only a real kubelet and container runtime can show. The replacement is still a stand-in.

pytest collects this file only when it is named. `-k isolated` starts no containerd and no kubelet.
With `--pdb` a failure leaves the cluster up: `tests/lab/hosts.py run real-cluster node1 bash`.
"""

import json
import shutil

import pytest

from lab import dataplane, tools, traffic
from lab.api import eventually
from lab.replacements import WEB_SERVICE
from real import configs, isolation, sealed
from real.cluster import ADDRESSES, LOGS, RealCluster


@pytest.fixture(scope="module")
def hosts():
    before = isolation.machine_state()
    try:
        with sealed.sealed_lab() as lab:
            yield RealCluster(lab)
    finally:
        assert isolation.changes_since(before) == []


@pytest.fixture(scope="module")
def started(hosts, request):
    shutil.rmtree(LOGS, ignore_errors=True)
    request.addfinalizer(hosts.save_logs)  # noqa: PT021 (also after a failed start)
    before = isolation.machine_state()
    hosts.start()
    assert isolation.changes_since(before) == []
    hosts.install(configs.replacement())
    return hosts


@pytest.fixture
def cluster(started):
    """With kube-proxy alone serving."""
    if not all(map(runs_kube_proxy, started.nodes)):
        assert not started.playbook("unproxy.kube.restore").returncode
    for node in started.nodes:
        dataplane.stop(node)
    await_services(started)
    return started


def runs_kube_proxy(node):
    return not node.run("pgrep", "--exact", "kube-proxy", check=False).returncode


def await_services(cluster):
    for node in cluster.nodes:
        eventually("the Service answers", lambda node=node: traffic.answers(node, WEB_SERVICE), 90)


def host_ports_answer(cluster):
    outside = [(cluster.lan, (address, configs.HOST_PORT)) for address in ADDRESSES.values()]
    local = [(node, ("127.0.0.1", configs.HOST_PORT)) for node in cluster.nodes]
    return all(traffic.answers(*way) for way in outside + local)


def test_the_nodes_are_isolated_as_no_lab_host_is(hosts):
    assert [isolation.leaks(node) for node in hosts.nodes] == [[], []]
    assert not hosts.lan.sh("ip route show default")
    assert {
        "it shares the pid namespace",
        "it can write to /proc/sys",
        "its root is not in memory",
        "kernel/panic is the machine's",
    } <= set(isolation.leaks(hosts.lan))


def test_a_real_pod_is_found_and_rehearsed_from(cluster):
    for node in cluster.nodes:
        dataplane.start(node)
        dataplane.damage(node, "pods")
    done = cluster.playbook("unproxy.kube.remove", unproxy_probe_attempts=1)
    assert done.returncode
    assert "without kube-proxy, " in done.stdout
    assert "not answer from a pod" in done.stdout
    assert "not answer from the host" not in done.stdout
    assert all(map(runs_kube_proxy, cluster.nodes))


def test_kube_proxy_ends_and_starts_and_host_ports_stay(cluster):
    assert host_ports_answer(cluster)
    for node in cluster.nodes:
        dataplane.start(node)
    clients = [
        traffic.Client(sealed.network_of(it.name, it.pid), WEB_SERVICE) for it in cluster.nodes
    ]
    done = cluster.playbook("unproxy.kube.remove")
    outcomes = [client.stop() for client in clients]
    assert not done.returncode
    assert not any(map(runs_kube_proxy, cluster.nodes))
    assert [(it.failures, it.open_connection_survived) for it in outcomes] == [([0], True)] * 2
    assert "KUBE-SERVICES" not in "".join(node.sh("iptables-nft-save") for node in cluster.nodes)

    assert host_ports_answer(cluster)
    cluster.kubectl("rollout", "restart", "daemonset/host-port")
    cluster.await_rollout("host-port", "default")
    assert host_ports_answer(cluster)

    assert not cluster.playbook("unproxy.kube.restore").returncode
    for node in cluster.nodes:
        dataplane.stop(node)
    assert all(traffic.answers(node, WEB_SERVICE) for node in cluster.nodes)


def test_the_init_containers_purge_the_old_mode(cluster):
    system = "--namespace=kube-system"
    config = json.loads(cluster.kubectl("get", system, "configmap/kube-proxy", "-ojson"))["data"]
    config["config.conf"] = config["config.conf"].replace("mode: iptables", "mode: nftables")
    cluster.kubectl("patch", system, "configmap/kube-proxy", "-p", json.dumps({"data": config}))
    example = (tools.ROOT / "docs/examples/init-container.yml").read_text()
    cluster.kubectl("patch", system, "daemonset/kube-proxy", "--patch", example)
    cluster.await_rollout("kube-proxy")

    result = cluster.kubectl("logs", system, "daemonset/kube-proxy", "--container=netfilter-purge")
    assert json.loads(result)["changed"]
    await_services(cluster)
    for node in cluster.nodes:
        assert "KUBE-SERVICES" not in node.sh("iptables-nft-save")
        assert "table ip kube-proxy" in node.sh("nft list tables")
    assert host_ports_answer(cluster)
