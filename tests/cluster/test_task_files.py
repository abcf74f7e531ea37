"""The real kube-proxy as a plain process, which the operator's task files stop and start."""

import pytest

from lab import node_state, own_proxy, tools, traffic
from lab.baseline import DAEMON_SET, marks
from lab.cluster import Cluster
from lab.hosts import Lab
from lab.replacements import WEB_SERVICE
from lab.runs import REMOVE, RESTORE, SWITCH, killed_after_a_batch, yaml_file


@pytest.fixture
def cluster():
    with Lab() as lab:
        cluster = Cluster.create(lab, size=2)
        cluster.daemon_set = cluster.api.get(DAEMON_SET)
        own_proxy.leave_kubeadm(cluster)
        for node in cluster.nodes:
            node.run(own_proxy.install_script(node), "iptables")
            own_proxy.await_mode(cluster, node, "iptables")
        yield cluster


def task_files(cluster):
    run = yaml_file(cluster, {"raw": f"{own_proxy.FOLDER}/run {{{{ unproxy_target_mode }}}}"})
    return {"unproxy_apply_tasks": run, "unproxy_revert_tasks": run}


def play(cluster, name, *flags, fails=False, **variables):
    done = cluster.playbook(name, *flags, **task_files(cluster) | variables)
    assert done.returncode == (2 if fails else 0), done.stdout
    return done.stdout


def modes(cluster):
    return [node_state.synced_mode(node) for node in cluster.nodes]


def restore_with_a_kubeconfig_on_the_controller(cluster):
    """Ansible runs on the lab's host `control`, since only a lab host reaches the API server."""
    cluster.nodes[0].run("rm", "/etc/kubernetes/admin.conf")
    given = {"unproxy_api_host": "localhost", "unproxy_kubeconfig": "/etc/kubernetes/admin.conf"}
    inventory = cluster.inventory(**task_files(cluster), **given)
    words = [tools.ansible(), f"--inventory={inventory}", RESTORE]
    cluster.control.host.run(*words, env=tools.ansible_environment())


def test_a_switch(cluster):
    first, _ = cluster.nodes
    to = {"unproxy_mode": "nftables"}
    without = {"unproxy_apply_tasks": "", "unproxy_revert_tasks": ""}
    assert "unproxy_apply_tasks" in play(cluster, SWITCH, fails=True, **to, **without)
    said = play(cluster, SWITCH, fails=True, unproxy_revert_tasks="", **to)
    assert "a rollback needs unproxy_revert_tasks" in said
    assert "[gap]" in play(cluster, SWITCH, fails=True, **to)
    to["unproxy_skip_checks"] = ["gap"]
    assert "WITH A GAP" in play(cluster, SWITCH, "--check", **to)

    broken = yaml_file(cluster, {"raw": f"{own_proxy.FOLDER}/run; false"})
    said = play(cluster, SWITCH, fails=True, unproxy_apply_tasks=broken, **to)
    assert "unproxy_apply_tasks failed" in said
    assert "Rolled back: node2" in said
    assert (modes(cluster), marks(cluster)) == (["iptables"] * 2, {})

    with killed_after_a_batch(cluster, SWITCH, **task_files(cluster), **to):
        assert modes(cluster) == ["iptables", "nftables"]
    # The node has recorded its old mode.
    play(cluster, SWITCH, fails=True, unproxy_after_batch=yaml_file(cluster, {"fail": {}}), **to)
    assert modes(cluster) == ["iptables"] * 2

    # k3s keeps its kubeconfig there, and there is no admin.conf.
    first.sh("mkdir -p /etc/rancher/k3s; mv /etc/kubernetes/admin.conf /etc/rancher/k3s/k3s.yaml")
    play(cluster, SWITCH, **to)
    assert (modes(cluster), marks(cluster)) == (["nftables"] * 2, {})
    assert all("-A KUBE-SERVICES" not in "\n".join(cluster.state(it)) for it in cluster.nodes)
    assert "changed=1" not in play(cluster, SWITCH, **to)


def test_a_removal_and_a_restore(cluster):
    cluster.install_replacement()
    client = traffic.Client(cluster.pod(cluster.nodes[1]), WEB_SERVICE)
    said = play(cluster, REMOVE, fails=True, unproxy_after_batch=yaml_file(cluster, {"fail": {}}))
    assert ("Rolled back: node2" in said, modes(cluster)) == (True, ["iptables"] * 2)
    play(cluster, REMOVE)
    assert not any(map(node_state.kube_proxy_pids, cluster.nodes))
    assert all(cluster.state(it) == cluster.own_state(it) for it in cluster.nodes)
    restore_with_a_kubeconfig_on_the_controller(cluster)
    assert (modes(cluster), marks(cluster)) == (["iptables"] * 2, {})
    outcome = client.stop()
    assert (outcome.failures, outcome.open_connection_survived) == ([0], True)

    # Both kinds: a DaemonSet that has no node yet.
    spec = cluster.daemon_set["spec"]
    spec["template"]["spec"]["nodeSelector"] = {"kind": "new"}
    cluster.api.create(
        cluster.daemon_set | {"metadata": {"name": "kube-proxy", "namespace": "kube-system"}}
    )
    said = play(cluster, REMOVE, fails=True, unproxy_api_host="control")
    assert "is not the DaemonSet's" in said
    assert modes(cluster) == ["iptables"] * 2
