"""What an operator sees before, during and after a change. The replacement is a stand-in."""

import json
import re
import subprocess

from lab import dataplane, tools
from lab.api import path
from lab.baseline import marks, unchanged
from lab.runs import REMOVE, RESTORE, with_host_vars, yaml_file
from plugins.plugin_utils.variables import defaults_of

VERIFY = "unproxy.kube.verify"

# A stand-in for ansible.posix.json, which also prints one document at the end.
JSON_CALLBACK = """
import json
from ansible.plugins.callback import CallbackBase

class CallbackModule(CallbackBase):
    CALLBACK_VERSION, CALLBACK_TYPE, CALLBACK_NAME = 2.0, "stdout", "json"

    def v2_playbook_on_stats(self, stats):
        self._display.display(json.dumps(stats.custom["_run"]))
"""


def run(cluster, *words, env, **variables):
    command = [tools.ansible(), "-i", cluster.inventory(**variables), *words]
    env = tools.ansible_environment() | env
    return subprocess.run(command, env=env, input="", capture_output=True, text=True, check=True)


def test_verify_compares_the_nodes_with_kube_proxy_or_without(cluster, play):
    with unchanged(cluster):
        said = play(VERIFY)
    assert len(re.findall(r"^node\d +ok +\d+ host, 1 peer, \d+ pod$", said, re.M)) == 3

    cluster.install_replacement()
    cluster.module("kube_proxy_remove")
    for host in cluster.nodes:
        cluster.module("netfilter_purge", host)
    dataplane.damage(cluster.nodes[1], "UDP")
    said = play(VERIFY, fails=True, unproxy_probe_attempts=1)
    assert "node2: 10.96.0.10:53/UDP (default/dns) does not answer from the host" in said
    assert re.findall(r"^node\d +(\w+) ", said, re.M) == ["ok", "failed", "ok"]
    said = play(VERIFY, "--limit=node2", fails=True, unproxy_probe_attempts=1)
    assert "DNS answers on no node." in said


def test_rehearse_does_not_recommend_going_on_where_no_probe_answers(cluster, play):
    cluster.install_replacement()
    variables = {"unproxy_probe": [], "unproxy_probe_services": 0}
    said = play("unproxy.kube.rehearse", "--limit=node2", fails=True, **variables)
    assert "No probe answers on node2, so do not go on" in said
    assert "remove --check" not in said


def test_the_plan_says_what_is_in_force(cluster, play):
    cluster.install_replacement()
    before = yaml_file(cluster, {"debug": {}})
    inventory = cluster.inventory(unproxy_skip_checks="host_ports", unproxy_before_batch=before)
    with_host_vars(inventory, node3={"unproxy_drain": True, "unproxy_pause": 5})
    said = play(REMOVE, "--check", "--diff", inventory=inventory)
    for line in [
        f"Cluster: 192.168.77.1:6443, Kubernetes v{tools.KUBERNETES}",
        ", 3 Nodes\nReplacement: Cilium\nChange: remove kube-proxy\n",
        f"unproxy_before_batch: {before}\nPause: 5 s on node3\n",
        "Drain: for up to 360 s on node3\nSkipped checks: host_ports\n",
        "probe 10.96.0.10:53/UDP (default/dns)",
    ]:
        assert line in said
    assert re.search("^-.*KUBE-SERVICES", said, re.M)


def test_a_misspelt_variable_is_refused_and_a_blank_one_has_its_default(cluster, play, tmp_path):
    report = tmp_path / "report.json"
    defaults = defaults_of("remove")
    blank = dict.fromkeys(defaults, " ") | {"unproxy_backup": None, "unproxy_report": str(report)}
    typo = {"unproxy_after_bach": "healthy.yml", "kube_vip_address": "192.0.2.1"}
    with unchanged(cluster):
        said = play(REMOVE, "--limit=node2", fails=True, **blank, **typo)
    problem = "unproxy.kube has no variable unproxy_after_bach (the nearest is unproxy_after_batch)"
    assert set(re.findall(r"\[settings\] node2: (.*)\. Correct", said)) == {problem}
    assert json.loads(report.read_text())["settings"] == defaults | {
        "unproxy_kubeconfig": "",
        "unproxy_node_name": "node2",
        "unproxy_report": str(report),
        "unproxy_service_cidrs": [],
        "unproxy_shared_cidrs": ["192.0.2.1"],
    }


def test_the_outcome_reaches_the_report_and_every_kind_of_output(cluster, play, tmp_path):
    cluster.install_replacement()
    (tmp_path / "json.py").write_text(JSON_CALLBACK)
    report = tmp_path / "report"
    env = {"ANSIBLE_STDOUT_CALLBACK": "json", "ANSIBLE_CALLBACK_PLUGINS": str(tmp_path)}
    variables = {"unproxy_skip_checks": ["host_ports"], "unproxy_report": str(report)}
    done = run(cluster, REMOVE, "--limit=node2", env=env, awx_user_name="someone", **variables)
    stats = json.loads(done.stdout)["unproxy"]
    assert (stats["failed"], stats["nodes"]) == (False, {"node2": "done"})

    found = json.loads(report.read_text())
    uid = cluster.api.get(path("Namespace", "kube-system"))["metadata"]["uid"]
    assert (found["cluster"]["uid"], found["cluster"]["server"]) == (uid, "192.168.77.1:6443")
    assert (found["user"], found["replacement"]) == ("someone", ["Cilium"])
    assert found["settings"]["unproxy_skip_checks"] == ["host_ports"]
    assert f"version: {found['version']}\n" in (tools.ROOT / "galaxy.yml").read_text()
    assert "+ Node node2: label v1.unproxy.kube/removal=finished" in found["changes"]

    done = run(cluster, RESTORE, "--limit=node2", env={"ANSIBLE_DISPLAY_OK_HOSTS": "false"})
    assert re.search("^node2 +done .*\n(.*\n)*kube-proxy is .*restored on all", done.stdout, re.M)


def test_a_failure_in_always_after_batch_stops_the_run_and_undoes_nothing(cluster, play):
    cluster.install_replacement()
    hook = yaml_file(cluster, {"fail": {"msg": "the balancer is away"}})
    said = play(REMOVE, fails=True, unproxy_always_after_batch=hook, core="2.22")
    assert "node2: unproxy_always_after_batch failed: the balancer is away" in said
    assert marks(cluster) == {"node2": "finished"}


def test_verify_inside_a_batch_does_not_cost_the_batch_its_rollback(cluster, play):
    cluster.install_replacement()
    hook = yaml_file(cluster, {"include_role": {"name": VERIFY}})
    said = play(REMOVE, "--limit=node2", fails=True, unproxy_after_batch=hook)
    assert "verify cannot run inside a rollout" in said
    assert ("Rolled back: node2." in said, marks(cluster)) == (True, {})


def test_a_restore_tries_a_host_that_refuses_ssh_only_once(cluster, play, tmp_path):
    """The stand-in for ssh connects nowhere, and notes what the real one makes of its options."""
    cluster.install_replacement()
    cluster.module("kube_proxy_remove")
    ssh = tmp_path / "ssh"
    ssh.write_text(f'#!/bin/sh\nssh -G "$@" | grep ^connectionattempts >>{ssh}.log\nexit 255\n')
    ssh.chmod(0o755)
    down = {"ansible_connection": "ssh", "ansible_ssh_executable": str(ssh)}
    down |= {"ansible_ssh_args": "-o ConnectionAttempts=100", "ansible_ssh_retries": 5}
    said = play(RESTORE, fails=True, inventory=with_host_vars(cluster.inventory(), node3=down))
    assert "Not reached, so not verified: node3." in said
    assert (tmp_path / "ssh.log").read_text() == "connectionattempts 1\n"
