"""A rollout under Kubespray's tags, inventories and bastion. Kubespray is a stand-in."""

import contextlib
import json
import re
from collections import Counter

import pytest
import yaml

from lab import hosts, kubespray, ssh, tools
from lab.baseline import DAEMON_SET, KUBEADM_CONFIG, marks, objects, pod_uids, unchanged
from lab.runs import REMOVE, SWITCH

CILIUM = {"kube_network_plugin": "cilium", "cilium_kube_proxy_replacement": True}
UNHEALTHY = {"fail": {"msg": "unhealthy"}}


def write(file, content):
    file.write_text(json.dumps(content))
    return str(file)


def refusals(said):
    return set(re.findall(r"^\[(\w+)\] ", said, re.M))


def test_the_wrappers_remove_kube_proxy_under_the_network_tags_alone(cluster, play, tmp_path):
    cluster.install_replacement()
    install, upgrade = (kubespray.wrapper(tmp_path, it) for it in ("cluster", "upgrade-cluster"))
    hooks = {
        f"unproxy_{it}_batch": write(
            tmp_path / it, [{"debug": {"msg": f"{it} ran"}, "tags": "own"}]
        )
        for it in ("before", "after")
    }
    with unchanged(cluster):
        assert "unproxy.kube" not in play(install, "--tags=etcd,apps", **CILIUM)

    # Kubespray's own tag is a template, which sees -e but not the inventory.
    flags = ["--tags=cilium", "-ekube_network_plugin=cilium", "--limit=node2"]
    said = play(install, *flags, core="2.18", **CILIUM, **hooks)
    assert re.search(f"{kubespray.INSTALLED}.*before ran.*after ran", said, re.S)
    assert pod_uids(cluster).keys() == {"node1", "node3"}

    play(upgrade, "--tags=network", "--skip-tags=always", core="2.16", **CILIUM)
    assert (objects(cluster).keys(), marks(cluster)) == ({KUBEADM_CONFIG}, {})
    assert all(cluster.state(host) == cluster.own_state(host) for host in cluster.nodes)


def test_a_health_check_rolls_back_under_the_tags_of_a_role(start, cluster, play, tmp_path):
    cluster.install_replacement()
    plays = [{"hosts": "node2", "gather_facts": False, "roles": [{"role": REMOVE, "tags": "own"}]}]
    check = write(tmp_path / "check.yml", [UNHEALTHY])
    own = write(tmp_path / "own.yml", plays)
    said = play(own, "--tags=own", fails=True, unproxy_after_batch=check)
    assert "unproxy_after_batch failed: unhealthy" in said
    assert (objects(cluster), marks(cluster)) == (start.objects, {})
    assert "node2" in pod_uids(cluster)


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_tags_that_would_skip_a_health_check_are_refused(cluster, play, tmp_path, core):
    hooks = {
        "unproxy_before_batch": write(tmp_path / "a.yml", [UNHEALTHY | {"tags": "never,apps"}]),
        "unproxy_after_batch": write(
            tmp_path / "b.yml", [{"block": [UNHEALTHY | {"tags": "apps"}]}]
        ),
    }
    with unchanged(cluster):
        said = play(REMOVE, "--skip-tags=apps", "--limit=node2", fails=True, core=core, **hooks)
    assert set(re.findall(r"would skip a task of \S*/(\w\.yml)", said)) == {"b.yml"}


def test_a_batch_without_its_checks_changes_nothing(cluster, play, tmp_path):
    cluster.install_replacement()
    tasks = [
        {"import_role": {"name": REMOVE, "tasks_from": it}, "tags": it}
        for it in ("check", "batch", "finish")
    ]
    own = write(tmp_path / "own.yml", [{"hosts": "node2", "gather_facts": False, "tasks": tasks}])
    with unchanged(cluster):
        assert "the checks have not run" in play(own, "--skip-tags=check", fails=True)


def test_a_lean_inventory_is_known_by_a_nodes_files(cluster, play, tmp_path):
    cluster.install_replacement()
    files = ["/etc/kubernetes/kubelet.env", "/etc/kubernetes/kubelet-config.yaml"]
    wrapper, node = kubespray.wrapper(tmp_path, "cluster"), cluster.nodes[1]
    for file in files:
        node.write(file, "")
    try:
        with unchanged(cluster):
            said = play(wrapper, "--limit=node2", fails=True)
            assert (refusals(said), "kube_proxy_remove: true\n" in said) == ({"inventory"}, True)
            # Calico is the default plugin.
            play(wrapper, "--limit=node2", "--check", calico_bpf_enabled=True)
            phases = ["addon/coredns", "addon/kube-proxy"]
            play(wrapper, "--limit=node2", "--check", kubeadm_init_phases_skip=phases)
    finally:
        node.run("rm", *files)


def test_a_lean_inventory_is_known_by_kubeadms_settings(cluster, play):
    settings = yaml.safe_load(cluster.api.get(KUBEADM_CONFIG)["data"]["ClusterConfiguration"])
    text = yaml.safe_dump(settings | {"certificatesDir": "/etc/kubernetes/ssl"})
    cluster.api.patch(KUBEADM_CONFIG, {"data": {"ClusterConfiguration": text}})
    switch = (SWITCH, "--check", "--limit=node2", "-eunproxy_mode=nftables")
    said = play(*switch, fails=True)
    assert (refusals(said), "inventory says ipvs mode" in said) == ({"inventory"}, True)
    play(*switch, unproxy_kubespray=False)


def test_the_inventory_must_keep_the_replacement_on(cluster, play):
    cluster.install_replacement()
    removed = {"kube_network_plugin": "cilium", "kube_proxy_remove": True}
    said = play(REMOVE, "--check", "--limit=node2", fails=True, **removed)
    assert (refusals(said), "cilium_kube_proxy_replacement: true\n" in said) == (
        {"inventory"},
        True,
    )
    overridden = CILIUM | {"cilium_extra_values": {"kubeProxyReplacement": False, "key": "secret"}}
    for playbook in ("unproxy.kube.audit", "unproxy.kube.verify"):
        said = play(playbook, "--limit=node2", "-vvv", **overridden)
        assert "would turn that off. Set cilium_extra_values.kubeProxyReplacement: true" in said
        assert '"secret"' not in said


@pytest.fixture
def controller(cluster, tmp_path):
    """It reaches the nodes' sshd only through the one on `control`, which is the bastion."""
    controller, bastion, key = cluster.lab.add("controller"), cluster.control.host, tmp_path / "key"
    with contextlib.ExitStack() as stack:
        stack.callback(controller.stop)
        hosts.connect(controller, "eth0", bastion, "outside")
        controller.sh("ip address add 198.51.100.1/24 dev eth0")
        bastion.sh("ip address add 198.51.100.2/24 dev outside")
        stack.enter_context(ssh.server(bastion, "198.51.100.2", key))
        for node in cluster.nodes:
            stack.enter_context(ssh.server(node, cluster.address(node), key))
        yield controller


def test_a_rollout_through_a_bastion_sends_each_binary_once(cluster, play, controller, tmp_path):
    """The API host is outside --limit. One node's kept copy is replaced half-way."""
    cluster.install_replacement()
    first, *workers = ({it.name: {"ansible_host": cluster.address(it)}} for it in cluster.nodes)
    groups = {
        "bastion": {"hosts": {"bastion": {"ansible_host": "198.51.100.2"}}},
        "kube_control_plane": {"hosts": first},
        "kube_node": {"hosts": workers[0] | workers[1]},
    }
    replace = "for it in /run/unproxy-bin/*; do printf '#!/bin/sh\\n: >/run/ran' >$it; done"
    tasks = [
        {"raw": "stat -c %U:%a /run/unproxy-bin /run/unproxy-bin/*", "become": True},
        {"raw": replace, "become": True, "when": "inventory_hostname == 'node3'"},
    ]
    variables = ssh.settings(tmp_path) | {
        "ansible_ssh_private_key_file": str(tmp_path / "key"),
        "ansible_pipelining": True,
        "unproxy_before_batch": write(tmp_path / "before.yml", tasks),
    }
    inventory = write(tmp_path / "hosts.json", {"all": {"children": groups, "vars": variables}})
    command = [tools.ansible(core="2.18"), "-i", inventory, REMOVE, "--limit=kube_node", "-vvv"]
    said = controller.run(*command, env=tools.ansible_environment(core="2.18"), timeout=900).stdout

    assert (pod_uids(cluster).keys(), DAEMON_SET in objects(cluster)) == ({"node1"}, True)
    sent = Counter(re.findall(r"<192\.168\.77\.1(\d)> PUT \S+/rollout_(node|cluster)_\w+ TO", said))
    assert sent.pop(("1", "node"), 1) == 1  # If it probes the others' node ports.
    assert sent == {("1", "cluster"): 1, ("2", "node"): 1, ("3", "node"): 2}
    assert set(re.findall(r'^ +"(\w+:\d+)",?$', said, re.M)) == {"root:700", "root:600"}
    for node in cluster.nodes:
        left = "find /run/ran /run/unproxy-bin /run/deploy/.ansible/tmp/* 2>/dev/null || true"
        assert node.sh(left) == ""
