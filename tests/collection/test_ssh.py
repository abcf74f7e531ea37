"""Over a real sshd, as a user with sudo."""

import contextlib

import pytest

from lab import hosts, nodes, ssh, tools

PURGE = ("ansible", "all", "-m", "unproxy.kube.netfilter_purge")
ADDRESS = "198.51.100.11"

PROGRAMS = r"""
find /usr/bin /usr/sbin /usr/local/bin /usr/libexec -maxdepth 1 -regextype egrep -xtype f \
    -regex '.*/((platform-)?python[0-9.]*|xtables-.*|nft|ipset|ipvsadm|conntrack|nfacct|ip)' \
    -exec realpath {} + | sort -u
"""


@pytest.fixture
def controller(lab, node):
    controller = lab.add("controller")
    hosts.connect(controller, "eth0", node, "eth0")
    controller.sh("ip address add 198.51.100.1/24 dev eth0")
    node.sh(f"ip address add {ADDRESS}/24 dev eth0")
    key = lab.folder / "key"
    settings = ssh.settings(lab.folder) | {"ansible_ssh_private_key_file": str(key)}
    lab.inventory({"kube_node": ["node"]}, ansible_host=ADDRESS, **settings)
    with ssh.server(node, ADDRESS, key):
        yield controller


@contextlib.contextmanager
def without_python_or_firewall_programs(host):
    programs = host.sh(PROGRAMS).split()
    host.sh('for program; do mount --bind /dev/null "$program"; done', *programs)
    yield
    host.run("umount", *programs)


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_a_purge_needs_no_program_on_the_node(node, controller, ansible, core):
    ours = nodes.kube_proxy_state(node)
    others = [line for line in nodes.firewall(node) if line not in ours]
    with without_python_or_firewall_programs(node):
        probe = "command -v sudo; for p in python3 iptables nft; do $p --version; done 2>&-; true"
        found = ansible("ansible", "all", "-m", "raw", "-a", probe, core=core, on=controller)
        assert "/usr/bin/sudo" in found
        assert not any(word in found for word in ("Python 3", "iptables v", "nftables v"))
        assert "node | CHANGED" in ansible(*PURGE, "-b", core=core, on=controller)
        assert "node | SUCCESS" in ansible(*PURGE, "-b", core=core, on=controller)
    assert nodes.firewall(node) == others


def test_without_become_the_failure_says_to_use_it(node, controller, ansible):
    before = nodes.firewall(node)
    assert "become" in ansible(*PURGE, on=controller, status=2)
    assert nodes.firewall(node) == before


def test_a_noexec_home_is_explained_and_the_remedy_works(node, controller, ansible):
    node.sh("mount -t tmpfs -o noexec,uid=61000 home /run/deploy")
    reset = ("ansible-playbook", "unproxy.kube.reset")
    said = ansible(*reset, on=controller, status=2)
    assert "refuses to run programs in /run/deploy/.ansible/tmp" in said
    node.sh("install -d -o deploy /run/ansible")
    ansible(*reset, "-e", "ansible_remote_tmp=/run/ansible", on=controller)
    assert nodes.kube_proxy_state(node) == []
