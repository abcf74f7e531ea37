"""What a node would lose, or get back, at its first boot without kube-proxy."""

import yaml

from lab.baseline import CONFIG_MAP, unchanged
from lab.runs import REMOVE

SAVED = "/etc/iptables/rules.v4"


def test_saved_rules_stop_a_removal_until_a_variable_says_what_to_do(cluster, play):
    cluster.install_replacement()
    node = cluster.nodes[0]
    node.sh(f"mkdir -p /etc/iptables; iptables-nft-save >{SAVED}")
    try:
        with unchanged(cluster):
            said = play(REMOVE, "--limit=node1", fails=True)
        assert f"[saved_rules] node1: {SAVED}" in said
        play(REMOVE, "--limit=node1", unproxy_saved_rules="warn")
        assert ":KUBE-SERVICES" in node.sh(f"cat {SAVED}")
        # By now only the file is left to purge.
        play(REMOVE, "--limit=node1", unproxy_saved_rules="purge")
        assert ":KUBE-SERVICES" not in node.sh(f"cat {SAVED}")
    finally:
        node.sh("rm -r /etc/iptables")


def test_the_module_refuses_where_the_config_raises_the_conntrack_limit(cluster, remove):
    config = yaml.safe_load(cluster.api.find(CONFIG_MAP)["data"]["config.conf"])
    config["conntrack"] |= {"maxPerCore": None, "min": 2_097_152}
    original = cluster.api.find(CONFIG_MAP)["data"]
    cluster.api.patch(CONFIG_MAP, {"data": {"config.conf": yaml.safe_dump(config)}})
    try:
        [refusal] = remove(skip_checks=["replacement"], _ansible_check_mode=True)["refusals"]
        assert refusal["check"] == "conntrack_limit"
        assert "/etc/sysctl.d" in refusal["remedy"]
        skipped = ["replacement", "conntrack_limit"]
        assert remove(skip_checks=skipped, _ansible_check_mode=True)["refusals"] == []
    finally:
        cluster.api.patch(CONFIG_MAP, {"data": original})
