"""Tags, groups and the bastion, with no API server. Kubespray is a stand-in."""

import json
import re

import pytest

from lab import hosts, kubespray, nodes, ssh, tools

PLAYBOOKS = ("audit", "rehearse", "remove", "reset", "restore", "switch_mode")
NETWORK = {"network", "calico", "cilium", "custom_cni", "kube-router"}
RESET = ("ansible-playbook", "unproxy.kube.reset")


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_tags_choose_all_of_a_playbook_or_nothing(lab, node, ansible, core):
    """Since every task has the same tags, no choice can part a change from its checks."""
    expected = {f"unproxy.kube.{it}": {"unproxy", f"unproxy_{it}"} for it in PLAYBOOKS}
    for name in ("cluster", "upgrade-cluster"):
        expected[kubespray.wrapper(lab.folder, name)] = NETWORK | {"unproxy", "unproxy_remove"}
    said = ansible("ansible-playbook", "--list-tasks", *expected, core=core)
    for listing, tags in zip(said.split("\nplaybook: ")[1:], expected.values(), strict=True):
        ours = listing[listing.index("Find the cluster's nodes") :]
        tasks = re.findall(r"^ {6}(.*)\tTAGS: \[(.*)\]", ours, re.M)
        # Ansible adds this one, with the tag always. The modules check their options themselves.
        found = [set(it.split(", ")) for name, it in tasks if "Validating arguments" not in name]
        assert len(found) > 3
        assert found == [tags] * len(found)


def test_no_task_that_is_included_at_run_time_has_tags_either():
    files = list(tools.ROOT.glob("roles/*/*/*.yml"))
    assert files
    assert [it for it in files if re.search(r"^\s*tags:", it.read_text(), re.M)] == []


@pytest.mark.parametrize(
    ("playbook", "flags", "core", "purged"),
    [
        ("reset", [], "2.19", ["node", "other"]),
        ("reset", ["--tags=reset"], "2.18", ["node", "other"]),
        ("reset", ["--tags=iptables", "--limit=other"], "2.16", ["other"]),
        ("reset", ["--tags=files"], "2.18", []),
        ("remove-node", [], "2.19", ["node"]),
        ("remove-node", ["--tags=reset"], "2.16", ["node"]),
        ("remove-node", ["--tags=files"], "2.18", []),
        ("remove-node", ["-ereset_nodes=false"], "2.18", []),
    ],
)
def test_a_wrapper_purges_in_place_of_the_flush(lab, node, ansible, playbook, flags, core, purged):
    other = nodes.add_node(lab, "other", "1.34-iptables-nft")
    groups = {"kube_control_plane": ["other"], "kube_node": ["node"]}
    lab.inventory(groups, kube_proxy_mode="ipvs", flush_iptables=True)
    wrapper = kubespray.wrapper(lab.folder, playbook)
    said = ansible("ansible-playbook", wrapper, "-enode=node", *flags, core=core)
    assert (kubespray.RESET in said) == ("--tags=iptables" not in flags)
    assert [host.name for host in (node, other) if not nodes.kube_proxy_state(host)] == purged


def test_the_groups_are_made_although_always_is_skipped(node, ansible):
    ansible(*RESET, "--skip-tags=always")
    assert nodes.kube_proxy_state(node) == []


@pytest.mark.parametrize("groups", [{}, {"etcd": ["node"]}])
def test_an_inventory_without_nodes_fails(lab, node, ansible, groups):
    lab.inventory(groups)
    assert "has no host in the groups" in ansible(*RESET, status=2)


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_hosts_outside_the_limit_get_their_groups_and_keep_their_ssh_arguments(lab, play, core):
    lab.folder.mkdir(exist_ok=True)
    groups = {"kube-master": ["z", "a"], "kube_node": ["worker"], "bastion": ["bastion"]}
    lab.inventory(groups)
    (lab.folder / "group_vars").mkdir()
    (lab.folder / "group_vars/kube_control_plane.yml").write_text("ansible_ssh_common_args: -q")
    that = [
        "groups.kube_control_plane == ['z', 'a']",
        "groups.k8s_cluster | sort == ['a', 'worker', 'z']",
        "hostvars.a.ansible_ssh_common_args == '-q'",
        "ansible_ssh_common_args.startswith('-C -o ')",
        "'ansible_ssh_common_args' not in hostvars.bastion",
    ]
    check = {"hosts": "all", "gather_facts": False, "tasks": [{"assert": {"that": that}}]}
    plays = [{"import_playbook": "unproxy.kube.groups"}, check | {"tags": ["own"]}]
    flags = ["--limit=worker", "--tags=own", "--ssh-common-args=-C"]
    assert "All assertions passed" in play(json.dumps(plays), *flags, core=core)


@pytest.fixture
def behind_a_bastion(lab, node):
    """The controller, which has no route to the node. Each server lets in a key of its own."""
    controller, bastion = lab.add("controller"), lab.add("bastion")
    hosts.connect(controller, "eth0", bastion, "eth0")
    hosts.connect(bastion, "eth1", node, "eth0")
    controller.sh("ip address add 198.51.100.1/24 dev eth0")
    bastion.sh("ip address add 198.51.100.2/24 dev eth0; ip address add 192.0.2.2/24 dev eth1")
    node.sh("ip address add 192.0.2.11/24 dev eth0")
    with (
        ssh.server(bastion, "198.51.100.2", lab.folder / "the bastion's key", 2222),
        ssh.server(node, "192.0.2.11", lab.folder / "key"),
    ):
        yield controller


def write_inventory(lab, **of_the_node):
    bastion = {
        "ansible_host": "198.51.100.2",
        "ansible_port": 2222,
        "ansible_ssh_private_key_file": str(lab.folder / "the bastion's key"),
    }
    groups = {
        "bastion": {"hosts": {"bastion": bastion}},
        "kube_control_plane": {},
        "kube_node": {"hosts": {"node": {"ansible_host": "192.0.2.11", **of_the_node}}},
    }
    inventory = {"all": {"children": groups, "vars": ssh.settings(lab.folder)}}
    (lab.folder / "inventory.json").write_text(json.dumps(inventory))


@pytest.mark.parametrize(
    ("core", "playbook"), [("2.16", "reset"), ("2.18", "remove-node"), ("2.19", "reset")]
)
def test_a_node_is_reached_through_the_bastion(
    lab, node, behind_a_bastion, ansible, core, playbook
):
    write_inventory(lab)
    wrapper = kubespray.wrapper(lab.folder, playbook)
    flags = ["--private-key=key", "--limit=node", "-enode=node"]
    ansible("ansible-playbook", wrapper, *flags, core=core, on=behind_a_bastion)
    assert nodes.kube_proxy_state(node) == []


def test_the_inventorys_own_ssh_arguments_win(lab, node, behind_a_bastion, ansible):
    write_inventory(lab, ansible_ssh_common_args="")
    said = ansible(*RESET, "--private-key=key", on=behind_a_bastion, status=4)
    assert "connect to host 192.0.2.11 port 22: Network is unreachable" in said
    assert nodes.kube_proxy_state(node)
