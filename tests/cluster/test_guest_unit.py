"""kube-proxy as a unit of the real systemd, on a guest. The replacement is a stand-in."""

import re
import subprocess

import pytest

from lab import measure_switches as switches
from lab import own_proxy, tools
from lab.baseline import marks
from lab.hosts import Lab
from lab.runs import REMOVE, RESTORE, SWITCH, killed_after_a_batch, killed_when, yaml_file

PATIENT = {"unproxy_wait_timeout": 600}
CONNECT = "timeout 60 bash -c '</dev/tcp/10.96.0.80/80'"


@pytest.fixture
def cluster():
    with Lab() as lab:
        cluster = own_proxy.create(lab, "ipvs")
        cluster.add_host(switches.OUTSIDE, "nft")
        yield cluster


def play(cluster, name, *flags, fails=False, **variables):
    done = cluster.playbook(name, *flags, **PATIENT, **variables)
    assert done.returncode == (2 if fails else 0), done.stdout
    return done.stdout


def roll_back(cluster, name, **variables):
    failing = yaml_file(cluster, {"fail": {}})
    said = play(cluster, name, fails=True, unproxy_after_batch=failing, **variables)
    assert "Rolled back: node1" in said, said


def files(node):
    """With their owners, modes and bytes."""
    folders = "/etc/kube-proxy /etc/systemd/system /run/systemd/system"
    find = f"find {folders} ! -type d -printf '%p %m %u ' -exec md5sum {{}} ';' 2>/dev/null"
    return sorted(node.sh(f"{find} || true").splitlines())


def is_active(node):
    return not node.run("systemctl", "is-active", "kube-proxy", check=False).returncode


def without_carried(state):
    """Less the table and the route that the clients' open connections need."""
    own = r"^table ip unproxy-connections .*?^}\n|^local 10.96.0.80 .*?\n"
    return re.sub(own, "", "\n".join([*state, ""]), flags=re.M | re.S).splitlines()


def lose_nothing(cluster, work):
    for outcome in switches.under_traffic(cluster, work):
        print(outcome)
        assert outcome.attempts > 10
        assert (outcome.failures, outcome.open_connection_survived) == ([0], True)


def test_molecule(installed, tmp_path):
    with Lab() as lab:
        env = tools.ansible_environment(installed)
        env |= {"UNPROXY_LAB": lab.name, "MOLECULE_EPHEMERAL_DIRECTORY": str(tmp_path)}
        command = [tools.ansible("molecule"), "test", "--scenario-name", "unit"]
        subprocess.run(command, cwd=tools.ROOT, env=env, stdin=subprocess.DEVNULL, check=True)


def test_a_switch_is_rolled_back_killed_and_finished_and_outlasts_a_reboot(cluster):
    (node,) = cluster.nodes
    config = f"{own_proxy.FOLDER}/config.yaml"
    before, text = files(node), node.sh(f"cat {config}")
    wanted = {"unproxy_mode": "nftables", "unproxy_proxy_config": {"conntrack": {"min": 5}}}

    def work():
        roll_back(cluster, SWITCH, **wanted)
        assert files(node) == before
        assert "table ip kube-proxy" not in node.sh("nft list tables")
        with killed_after_a_batch(cluster, SWITCH, **wanted, **PATIENT):
            assert marks(cluster) == {"node1": "started"}
        assert "the systemd unit kube-proxy.service" in play(cluster, SWITCH, **wanted)

    lose_nothing(cluster, work)
    assert marks(cluster) == {}
    assert node.sh("ipvsadm --save --numeric") == ""
    text = text.replace('mode: "ipvs"', "mode: nftables").replace(
        "Core: 0\n", "Core: 0\n  min: 5\n"
    )
    assert node.sh(f"cat {config}") == text
    own_proxy.reboot(cluster)
    own_proxy.await_mode(cluster, node, "nftables")
    node.sh(CONNECT)


def test_a_removal_is_rolled_back_killed_and_restored_and_outlasts_an_installer(cluster):
    (node,) = cluster.nodes
    before = files(node)
    cluster.install_replacement()

    def work():
        roll_back(cluster, REMOVE)
        assert (files(node), is_active(node)) == (before, True)
        with killed_after_a_batch(cluster, REMOVE, **PATIENT):
            assert not is_active(node)
        play(cluster, REMOVE)
        assert without_carried(cluster.state(node)) == cluster.own_state(node)
        play(cluster, RESTORE)
        assert (files(node), is_active(node)) == (before, True)
        play(cluster, REMOVE)

    lose_nothing(cluster, work)
    own_proxy.install_unit(node, "ipvs")
    assert not is_active(node)
    own_proxy.reboot(cluster)
    assert not is_active(node)
    play(cluster, RESTORE)
    assert (files(node), marks(cluster)) == (before, {})
    node.sh(CONNECT)


def cut_the_power(cluster, playbook, is_half_way, **variables):
    with killed_when(cluster, playbook, is_half_way, **PATIENT, **variables):
        pass
    own_proxy.reboot(cluster)
    assert marks(cluster) == {"node1": "started"}
    own_proxy.await_mode(cluster, cluster.nodes[0], "ipvs")
    cluster.nodes[0].sh(CONNECT)


def test_a_unit_on_flags_has_services_after_a_reboot_half_way(cluster):
    (node,) = cluster.nodes
    own_proxy.install_unit(node, "ipvs", on_flags=True)
    unit = node.sh(f"cat {own_proxy.UNIT_FILE}")
    node.write(own_proxy.UNIT_FILE, unit + "# edited\n")
    assert "since the last `systemctl daemon-reload`" in play(cluster, REMOVE, fails=True)
    own_proxy.install_unit(node, "ipvs", on_flags=True)
    own_proxy.await_mode(cluster, node, "ipvs")

    cluster.install_replacement()
    cut_the_power(cluster, REMOVE, lambda: not is_active(node))
    play(cluster, RESTORE)

    wanted = {
        "unproxy_mode": "nftables",
        "unproxy_proxy_config": {"nodePortAddresses": ["0.0.0.0/0"]},
    }
    trial = "ls /run/systemd/system/kube-proxy.service.d 2>/dev/null || true"
    cut_the_power(cluster, SWITCH, lambda: node.sh(trial), **wanted)
    play(cluster, SWITCH, **wanted)
    unit = unit.replace("mode=ipvs", "mode=nftables")
    unit = unit.replace("bin/kube-proxy", "bin/kube-proxy --nodeport-addresses=0.0.0.0/0")
    assert (node.sh(f"cat {own_proxy.UNIT_FILE}"), marks(cluster)) == (unit, {})
