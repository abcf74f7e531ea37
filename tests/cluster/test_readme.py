"""The README's uses of the three modules, as written there. The replacement is a stand-in."""

import re
import shlex
import subprocess

import yaml

from lab import tools
from lab.baseline import DAEMON_SET
from lab.runs import yaml_file


def example(language):
    section = (tools.ROOT / "README.md").read_text().partition("## The three modules")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.S)[1]


def assert_kube_proxy_is_gone(cluster):
    assert cluster.api.find(DAEMON_SET) is None
    for host in cluster.nodes:
        assert cluster.state(host) == cluster.own_state(host)


def test_the_ad_hoc_commands_remove_kube_proxy(cluster):
    cluster.await_kube_proxy("iptables")
    cluster.install_replacement()
    for line in example("sh").splitlines():
        program, *words = shlex.split(line.replace("inventory.ini", str(cluster.inventory())))
        env = tools.ansible_environment()
        subprocess.run([tools.ansible(program), *words], env=env, input="", check=True)
    assert_kube_proxy_is_gone(cluster)


def test_the_kubespray_tasks_remove_kube_proxy(cluster, play):
    cluster.install_replacement()
    header = {"hosts": "kube_control_plane:kube_node", "gather_facts": False, "become": True}
    play(yaml_file(cluster, header | {"tasks": yaml.safe_load(example("yaml"))}))
    assert_kube_proxy_is_gone(cluster)
