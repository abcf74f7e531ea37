"""No false verdict, and no missed rollback. The replacement and kubelet are stand-ins."""

import json
import re
import subprocess

import pytest

from lab import replacements, tools, traffic
from lab.api import eventually, path
from lab.baseline import DAEMON_SET, LEASE, marks, objects, pod_uids, unchanged
from lab.faults import Relay, error
from lab.replacements import WEB_SERVICE
from lab.runs import (
    REMOVE,
    RESTORE,
    SWITCH,
    killed_after_a_batch,
    kubectl,
    with_host_vars,
    yaml_file,
)

UNREHEARSED = {"unproxy_rehearse": False}


def test_a_node_mends_itself_with_no_api_server(cluster, play):
    """The API server refuses all once kube-proxy's pod has gone, and the replacement is dead."""
    cluster.install(replacements.cilium())
    node, has_gone = cluster.nodes[1], []

    def rule(request):
        if has_gone:
            return error(401)
        reply = request.forward(request.url)
        is_wait = "labelSelector=k8s-app" in request.url and marks(cluster)
        has_gone.extend([True] if is_wait and not json.loads(reply[1])["items"] else [])
        return reply

    before, client = cluster.state(node), traffic.Client(node, WEB_SERVICE)
    with Relay(cluster, rule) as relay:
        said = play(REMOVE, fails=True, unproxy_kubeconfig=relay.kubeconfig, **UNREHEARSED)
    assert client.stop().open_connection_survived
    assert re.search("\nnode2 MAY HAVE NO SERVICES.*\n.*It runs on kube-proxy's last rules", said)
    assert "node2" not in pod_uids(cluster)
    assert (cluster.state(node), traffic.answers(node, WEB_SERVICE)) == (before, True)


def test_a_rollback_comes_first_and_goes_past_a_sick_api_host(start, cluster, play):
    cluster.install(replacements.cilium())
    seen = []

    def rule(request):
        seen.append(request)
        is_rollback = sum(it.method == "PATCH" for it in seen) > 1 and request.method == "PATCH"
        return error(500) if is_rollback else request.forward(request.url)

    groups = {"kube_control_plane": ["node1", "control"], "kube_node": ["node2", "node3"]}
    with Relay(cluster, rule) as relay:
        inventory = cluster.lab.inventory(groups, **UNREHEARSED)
        with_host_vars(inventory, node1={"unproxy_kubeconfig": relay.kubeconfig})
        said = play(REMOVE, "--limit=node2", fails=True, inventory=inventory)
    assert "Rolled back: node2." in said
    assert [it.url for it in seen if "/services/web" in it.url] == []
    assert (objects(cluster), marks(cluster)) == (start.objects, {})


def test_a_second_verdict_trusts_no_old_rule_and_needs_no_lease(cluster, play):
    cluster.install_replacement()
    save = yaml_file(cluster, {"raw": "iptables-legacy-save -t nat | grep -v nfacct >/run/saved"})
    undo = {"raw": "iptables-legacy-restore </run/saved && nft flush chain ip stand-in services"}
    hook = yaml_file(cluster, undo, kubectl("-n kube-system delete lease unproxy-rollout"))
    said = play(REMOVE, fails=True, unproxy_before_batch=save, unproxy_after_batch=hook)
    assert "remaining rules may be what serves it" in said
    assert "Rolled back: node2." in said
    assert (marks(cluster), cluster.api.find(LEASE)) == ({}, None)


def test_what_was_not_tried_is_said_with_each_verdict(cluster, play, tmp_path):
    cluster.install_replacement()
    pod, report = cluster.pod(cluster.nodes[1]), tmp_path / "report.json"
    pod.sh("iptables-nft -t nat -A OUTPUT -p tcp --dport 1 -j REDIRECT --to-ports 2")
    try:
        said = play("unproxy.kube.rehearse", "--limit=node2", unproxy_report=str(report))
        assert "Not rehearsed from a pod: node2." in said
        lines = json.loads(report.read_text())["nodes"]["node2"]["not_verified"]
        assert any(it.startswith("from a pod: ") for it in lines)
        said = play(REMOVE, "--limit=node2")
    finally:
        pod.sh("nft flush ruleset")
    assert "Services answer (no pod was probed on node2)." in said
    assert "from the host only, since no pod could be used for a probe: node2." in said


def test_ansibles_time_limit_and_a_full_disk_stop_no_rollback(cluster, tmp_path):
    cluster.install(replacements.cilium())
    variables = {"unproxy_probe_attempts": 15, "unproxy_report": str(tmp_path / "report.json")}
    full = 'mount -t tmpfs -o size=4k full "$0"; head -c 4096 /dev/zero >"$0/other"; exec "$@"'
    inventory = cluster.inventory(**UNREHEARSED, **variables)
    words = ["unshare", "--mount", "sh", "-ec", full, tmp_path, tools.ansible(), "-i", inventory]
    env = tools.ansible_environment() | {"ANSIBLE_TASK_TIMEOUT": "3"}
    done = subprocess.run(
        [*words, REMOVE, "--limit=node2"],
        env=env,
        input="",
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, marks(cluster)) == (2, {}), done.stdout
    assert "Rolled back: node2." in done.stdout
    assert "No space left on device" in done.stdout


@pytest.mark.parametrize(
    "task",
    [
        {"raw": "true", "changed_when": True, "notify": "missing"},
        {"raw": "true", "delegate_to": "gone"},
    ],
    ids=["a missing handler", "a dead delegate"],
)
def test_a_run_that_ansible_ends_names_its_node_and_leaves_a_report(cluster, tmp_path, task):
    cluster.install_replacement()
    report = tmp_path / "report.json"
    variables = {"unproxy_after_batch": yaml_file(cluster, task), "unproxy_report": str(report)}
    done = cluster.playbook(REMOVE, **variables)
    assert done.returncode
    assert "node2 MAY HAVE NO SERVICES" in done.stdout
    found = json.loads(report.read_text())
    states = [it["state"] for it in found["nodes"].values()]
    assert (found["failed"], states) == (True, ["pending", "changing", "pending"])


def test_a_pod_that_could_not_be_made_again_is_not_ended(cluster, play):
    few = [{"key": "other", "operator": "Exists"}]
    spec = {"template": {"spec": {"tolerations": few}}, "updateStrategy": {"type": "OnDelete"}}
    cluster.api.patch(DAEMON_SET, {"spec": spec})
    node, namespace = path("Node", "node2"), path("Namespace", "kube-system")
    level = "pod-security.kubernetes.io/enforce"
    cluster.api.patch(node, {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}})
    cluster.api.patch(namespace, {"metadata": {"labels": {level: "baseline"}}})
    try:
        with unchanged(cluster):
            said = play(SWITCH, fails=True, unproxy_mode="nftables")
    finally:
        cluster.api.patch(node, {"spec": {"taints": None}})
        cluster.api.patch(namespace, {"metadata": {"labels": {level: None}}})
    assert "[scheduling] kube-proxy runs on node2, but a taint" in said
    assert re.search(r"\[scheduling\] the API server would not admit .*PodSecurity", said)


def test_a_batch_that_kubectl_undoes_fails_its_run_and_no_later_one(start, cluster, play):
    cluster.install_replacement()
    undo = kubectl("-n kube-system rollout undo daemonset/kube-proxy")
    hook = yaml_file(cluster, undo | {"when": "inventory_hostname == 'node3'"})
    said = play(REMOVE, fails=True, unproxy_before_batch=hook)
    assert "No longer done: node2: kube-proxy's DaemonSet was replaced" in said
    assert objects(cluster)[DAEMON_SET] == start.objects[DAEMON_SET]
    eventually("its pod is back", lambda: "node2" in pod_uids(cluster))
    cluster.await_kube_proxy("iptables")
    play(REMOVE, "--limit=node3")
    assert marks(cluster) == {"node3": "finished"}


@pytest.mark.smoke
def test_restore_takes_over_from_a_job_elsewhere_which_audit_shows(start, cluster, play):
    cluster.install_replacement()
    with killed_after_a_batch(cluster, REMOVE):
        pass
    cluster.api.patch(LEASE, {"spec": {"holderIdentity": "a cancelled job"}})
    for said in (play("unproxy.kube.audit"), play("unproxy.kube.verify", fails=True)):
        assert "a cancelled job holds Lease" in said
        assert "Changed and not verified: node2." in said
        assert "Next: ansible-playbook unproxy.kube.remove to finish" in said
    said = play(RESTORE, fails=True)
    assert re.search(r"TASK \[.* Report\] \*+\n\[interrupted\] node2 MAY", said)
    assert "unproxy_take_over=true" in said
    play(RESTORE, unproxy_take_over=True)
    assert (objects(cluster), marks(cluster)) == (start.objects, {})
