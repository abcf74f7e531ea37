"""Which hosts are the cluster's, and which batch of a play is its last."""

import pytest

from plugins.plugin_utils import inventory

GROUPS = {
    "kube-master": ["z", "a"],
    "kube_control_plane": ["a"],
    "kube_node": ["worker", "z"],
    "calico-rr": ["reflector"],
    "etcd": ["store"],
}


def test_old_and_new_group_names_count_and_each_host_once():
    assert inventory.control_plane({"groups": GROUPS}) == ["a", "z"]
    assert inventory.fleet({"groups": GROUPS}) == ["a", "z", "worker", "reflector"]


def test_a_host_joins_only_the_groups_that_it_lacks():
    assert inventory.missing_groups({"groups": GROUPS | {"k8s_cluster": ["a", "z"]}}) == {
        "z": ["kube_control_plane"],
        "worker": ["k8s_cluster"],
        "reflector": ["calico_rr", "k8s_cluster"],
    }


@pytest.mark.parametrize(
    ("order", "last"),
    [
        (None, "n"),
        ("inventory", "n"),
        ("reverse_inventory", "m"),
        ("sorted", "z"),
        ("reverse_sorted", "a"),
    ],
)
def test_the_last_batch_follows_the_plays_order(order, last):
    def is_last(host):
        variables = {"ansible_play_hosts": hosts, "ansible_play_batch": [host]}
        return inventory.is_last_batch(variables, order, passed=[])

    hosts = ["m", "z", "a", "n"]
    assert list(filter(is_last, hosts)) == [last]


def test_a_shuffled_play_ends_once_every_host_has_passed():
    variables = {"ansible_play_hosts": ["a", "b"], "ansible_play_batch": ["b"]}
    assert not inventory.is_last_batch(variables, "shuffle", passed=["b"])
    assert inventory.is_last_batch(variables, "shuffle", passed=["b", "a"])
