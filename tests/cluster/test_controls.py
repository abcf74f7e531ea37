"""The operator's controls of a rollout. The replacement and kubelet are stand-ins."""

import json
import os
import pty
import re
import select
import subprocess
import time
from pathlib import Path

import pytest

from lab import runs, tools
from lab.api import eventually, path
from lab.baseline import marks, objects, pod_uids, unchanged
from lab.replacements import manifest, workload
from lab.runs import REMOVE, RESTORE, SWITCH, killed_after_a_batch, yaml_file

FIXTURE = Path(__file__).parents[1] / "fixtures/report-1.json"
UNHEALTHY = {"fail": {"msg": "unhealthy"}}


@pytest.fixture
def report(cluster):
    return cluster.lab.folder / "report.json"


def cordoned(cluster):
    nodes = cluster.api.items(path("Node"))
    return [it["metadata"]["name"] for it in nodes if it["spec"].get("unschedulable")]


def assert_has_shape(found, fixture):
    """A later release adds keys, and keeps those that a reader of the fixture may rely on."""
    assert type(found) is type(fixture)
    if isinstance(fixture, dict):
        for key in fixture.keys() - {"removed"}:
            assert_has_shape(found[key], fixture[key])
    elif isinstance(fixture, list) and fixture:
        assert_has_shape(found[0], fixture[0])


@pytest.mark.smoke
def test_group_vars_set_the_batches_and_the_report_tells_all(cluster, play, report):
    cluster.install_replacement()
    note = {"raw": "echo {{ inventory_hostname }} %s >>/run/order", "delegate_to": "control"}
    before, after = (yaml_file(cluster, note | {"raw": note["raw"] % it}) for it in "+-")
    settings = {"unproxy_serial": "100%", "unproxy_before_batch": before, "unproxy_pause": 1}
    file = cluster.lab.folder / "group_vars/kube_node.json"
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(settings))
    variables = {"unproxy_after_batch": after, "unproxy_report": str(report)}
    try:
        with unchanged(cluster):
            said = play(REMOVE, "--check", **variables)
        assert "Batch 1 of 2: node2, node3\nBatch 2 of 2: node1\n" in said
        assert json.loads(report.read_text())["nodes"]["node2"]["state"] == "pending"
        said = play(REMOVE, **variables)
    finally:
        file.unlink()
    order = cluster.control.host.sh("cat /run/order; rm /run/order").splitlines()
    assert [sorted(order[:2]), sorted(order[2:4]), order[4:]] == [
        ["node2 +", "node3 +"],
        ["node2 -", "node3 -"],
        ["node1 -"],
    ]
    assert said.count("Pausing for 1 seconds") == 1
    found = json.loads(report.read_text())
    no_findings = {"refusals": [], "warnings": []}
    assert_has_shape(found, json.loads(FIXTURE.read_text()) | {"checks": no_findings})
    assert (found["format"], found["failed"], found["checks"]) == (1, False, no_findings)
    for node in found["nodes"].values():
        assert (node["state"], node["rehearsal"]["result"]) == ("done", "passed")
        assert {it["from"] for it in node["verified"]} == {"host", "pod", "peer"}
        assert node["removed"]["chains"] > 10


@pytest.mark.parametrize("core", ["2.18", tools.ANSIBLE_CORES[-1]])
def test_a_failure_before_a_batch_touches_nothing_and_tells_no_secret(cluster, play, report, core):
    cluster.install_replacement()
    secret = {"fail": {"msg": "{{ 'hunter' ~ 2 }}"}}
    secret = yaml_file(cluster, {"block": [secret], "no_log": True})
    variables = {"unproxy_before_batch": secret, "unproxy_report": str(report)}
    with unchanged(cluster):
        said = play(REMOVE, "--limit=node2", fails=True, core=core, **variables)
    assert "node2: unproxy_before_batch failed: see above" in said
    assert "hunter2" not in report.read_text()


def test_a_failure_after_a_batch_rolls_it_back(start, cluster, play, report):
    cluster.install_replacement()
    variables = {"unproxy_after_batch": yaml_file(cluster, UNHEALTHY), "unproxy_mode": "nftables"}
    variables["unproxy_pause"] = 5
    said = play(SWITCH, fails=True, unproxy_report=str(report), core="2.16", **variables)
    assert "Pausing for" not in said
    assert "node2: unproxy_after_batch failed: unhealthy" in said
    assert (objects(cluster), marks(cluster)) == (start.objects, {})
    found = json.loads(report.read_text())
    states = [it["state"] for it in found["nodes"].values()]
    assert (found["failed"], states) == (True, ["pending", "rolled_back", "pending"])


def test_a_host_that_is_lost_before_its_batch_stops_the_run(cluster, play):
    cluster.install_replacement()
    lost = [{"set_fact": {"lab_host": "gone"}}, {"raw": "true"}]
    hook = yaml_file(cluster, {"block": lost, "when": "inventory_hostname == 'node3'"})
    with unchanged(cluster):
        said = cluster.playbook(REMOVE, unproxy_before_batch=hook, unproxy_serial=2).stdout
    assert "node3: unproxy_before_batch did not finish" in said


def test_the_audit_says_why_it_did_not_see_the_cluster(play):
    said = play("unproxy.kube.audit", unproxy_context="misspelt")
    assert re.search(r"\[api\] node1: .*misspelt", said)


def test_the_audit_knows_a_nodes_primary_address(cluster, play):
    """The API host is reached by its name alone, as one outside the inventory is."""
    inventory = cluster.lab.inventory({"kube_node": ["node2"]}, unproxy_api_host="node1")
    cluster.nodes[1].sh("ip address add 192.168.78.12/32 dev eth0")
    try:
        said = play("unproxy.kube.audit", f"-elab_name={cluster.lab.name}", inventory=inventory)
    finally:
        cluster.nodes[1].sh("ip address delete 192.168.78.12/32 dev eth0")
    assert "primary addresses, so no longer on 192.168.78.12" in said


def test_the_audit_writes_a_report_too(cluster, play, report):
    play("unproxy.kube.audit", unproxy_report=str(report))
    found = json.loads(report.read_text())
    assert (found["format"], found["nodes"]["node3"]["modes"]) == (1, ["iptables"])
    assert set(found["hazards"]) == {"remove", "ipvs", "nftables"}


def test_confirm_asks_after_each_batch(cluster):
    cluster.install_replacement()
    ours, theirs = pty.openpty()
    words = [
        "setsid",
        "--ctty",
        "--wait",
        *runs.command(cluster, REMOVE, unproxy_pause="confirm"),
    ]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(words, env=tools.ansible_environment(), **ends) as run:
        said, deadline = b"", time.monotonic() + 600
        while run.poll() is None and time.monotonic() < deadline:
            if select.select([ours], [], [], 0.5)[0]:
                said += os.read(ours, 65536)
            # Ansible drops what is typed before it listens, so this types until it is heard.
            elif said.rpartition(b"TASK [")[2].count(b"Press Enter"):
                os.write(ours, b"no\r" if said.count(b"Press Enter") > 1 else b"\r")
        run.kill()
    os.close(ours)
    os.close(theirs)
    assert (run.returncode, marks(cluster)) == (2, {"node2": "finished"}), said.decode()
    assert re.search(rb"node3: kube-proxy is off, purged, and Services answer.\s+Press Enter", said)
    assert b"Rolled back: node3." in said


@pytest.fixture
def guarded_pod(cluster):
    """On node2, with a disruption budget that forbids its eviction."""
    where = {"nodeSelector": {"kubernetes.io/hostname": "node2"}, "tolerations": []}
    app = workload("app", {"name": "app"}, "ReplicaSet", "default", **where)
    spec = {"minAvailable": 1, "selector": app["spec"]["selector"]}
    budget = manifest("policy/v1", "PodDisruptionBudget", "app", "default", spec=spec)
    url = path(budget["kind"], "app", "default", "policy/v1")
    cluster.install([app, budget])
    eventually("it is counted", lambda: cluster.api.get(url)["status"]["currentHealthy"])
    yield url
    cluster.uninstall([app, budget])


def apps_on_nodes(cluster):
    pods = cluster.api.items(path("Pod", namespace="default"))
    return [it["spec"]["nodeName"] for it in pods if "nodeName" in it["spec"]]


def test_a_drain_respects_a_budget_and_uncordons_only_its_own(cluster, play, guarded_pod):
    cluster.install_replacement()
    cluster.api.patch(path("Node", "node3"), {"spec": {"unschedulable": True}})
    with unchanged(cluster):
        said = play(REMOVE, fails=True, unproxy_drain=True, unproxy_drain_timeout=1)
    assert re.search("the drain is held up by Pod default/app-.*disruption budget", said)
    assert (cordoned(cluster), apps_on_nodes(cluster)) == (["node3"], ["node2"])

    cluster.api.delete(guarded_pod)
    with killed_after_a_batch(cluster, REMOVE, unproxy_drain=True):
        assert (cordoned(cluster), apps_on_nodes(cluster)) == (["node2", "node3"], [])
    play(REMOVE, "--limit=kube_node", unproxy_drain=True)
    assert (cordoned(cluster), set(marks(cluster).values())) == (["node3"], {"finished"})
    play(RESTORE, unproxy_drain=True)
    assert (cordoned(cluster), marks(cluster)) == (["node3"], {})


def test_stale_agents_restart_with_their_batch(cluster, play):
    cluster.install_replacement()
    time.sleep(1)  # The API server's clock counts whole seconds.
    settings = path("ConfigMap", "cilium-config")
    for value in ("false", "true"):
        cluster.api.patch(settings, {"data": {"kube-proxy-replacement": value}})
    before = pod_uids(cluster, "cilium")
    with unchanged(cluster):
        assert "unproxy_restart_agents" in play(REMOVE, fails=True)
        # Stands for an agent that breaks DNS once it has restarted.
        silence = {"raw": "nft insert rule ip stand-in services udp dport 53 drop"}
        variables = {"unproxy_before_batch": yaml_file(cluster, silence)}
        said = play(REMOVE, "--limit=node3", fails=True, unproxy_restart_agents=True, **variables)
    assert "agent restarted, 10.96.0.10:53/UDP (default/dns) does not answer" in said
    play(REMOVE, "--limit=node2", unproxy_restart_agents=True)
    after = pod_uids(cluster, "cilium")
    assert [name for name in before if before[name] == after[name]] == ["node1"]
