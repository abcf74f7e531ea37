"""An API server that fails, a user who may not, and runs that are killed."""

import base64
import itertools
import json
import os
import queue
import re
import signal

import pytest
import yaml

from lab import tools
from lab.baseline import ADDON, BACKUP, CONFIG_MAP, KUBEADM_CONFIG, marks, objects, unchanged
from lab.faults import Relay, error, write_kubeconfig
from lab.replacements import manifest

SECRET = "s3cr3t-Zq8vT0kEn"
RBAC = "rbac.authorization.k8s.io/v1"
UNCHECKED = {"skip_checks": ["replacement"]}


@pytest.fixture
def admin(cluster):
    config = yaml.safe_load((cluster.control.files / "admin.conf").read_text())
    return config["clusters"][0]["cluster"], config["users"][0]["user"]


@pytest.fixture
def kubeconfig(cluster, admin):
    def write(server=None, user=None):
        file = cluster.lab.folder / "test.conf"
        return write_kubeconfig(file, {**admin[0], **(server or {})}, user or admin[1])

    return write


def pki(cluster, name):
    return base64.b64encode((cluster.control.files / "pki" / name).read_bytes()).decode()


def plugin(script):
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": "/bin/sh", "args": ["-c", script]}}


def test_a_bad_connection_names_its_cause_and_no_secret(cluster, remove, admin, kubeconfig):
    other_authority = {"certificate-authority-data": pki(cluster, "etcd/ca.crt")}
    stranger = {
        "client-certificate-data": pki(cluster, "front-proxy-client.crt"),
        "client-key-data": pki(cluster, "front-proxy-client.key"),
    }
    wrong_key = {**admin[1], "client-key-data": stranger["client-key-data"]}
    cases = [
        ({"server": "https://127.0.0.1:1"}, None, "cannot reach the API server at 127.0.0.1:1"),
        ({"server": f"https://me:{SECRET}@localhost:1"}, None, "at localhost:1"),
        ({"proxy-url": f"ftp://me:{SECRET}@127.0.0.1:1"}, None, "proxy's URL"),
        ({"proxy-url": f"http://me:{SECRET}@127.0.0.1:1"}, None, "cannot reach"),
        (other_authority, None, "invalid peer certificate"),
        ({"tls-server-name": "elsewhere"}, None, "not valid for name"),
        (None, stranger, "(401)"),
        (None, wrong_key, "cannot use the kubeconfig"),
        (None, {"token": SECRET}, "(401)"),
        (None, {"token": [SECRET]}, "not a valid kubeconfig"),
        (None, plugin(f"echo {SECRET}; exit 3"), "plugin failed (exit status: 3)"),
        (None, plugin(f"echo {SECRET}"), "gave no valid credential"),
    ]
    with unchanged(cluster):
        for server, user, phrase in cases:
            result = remove(kubeconfig=kubeconfig(server, user), wait_timeout=0)
            assert (result["failed"], result["changed"]) == (True, False)
            assert phrase in result["msg"]
            for secret in (SECRET, admin[1]["client-key-data"][:60], "PRIVATE KEY"):
                assert secret not in json.dumps(result)
        assert "No such file" in remove(kubeconfig="/etc/none.conf")["msg"]
        assert "not a regular file" in remove(kubeconfig="/etc")["msg"]
        assert 'no context named "prod"' in remove(context="prod")["msg"]
        elsewhere = cluster.module("kube_proxy_remove", cluster.nodes[1], state="absent")
        assert "found no kubeconfig" in elsewhere["msg"]


def test_what_kubectl_accepts_works_and_no_token_is_returned(cluster, admin, kubeconfig):
    token = cluster.api.token
    credential = {"kind": "ExecCredential", "status": {"token": token}}
    (token_file := cluster.lab.folder / "token").write_text(token)
    cluster.nodes[0].sh("echo 192.168.77.1 kubernetes >>/etc/hosts")
    for server, user in [
        (None, {"token": token}),
        (None, {"tokenFile": str(token_file)}),
        (None, plugin(f"echo '{json.dumps(credential)}'")),
        ({"server": "https://kubernetes:6443"}, None),
    ]:
        listed = f"KUBECONFIG=/etc/none.conf:{kubeconfig(server, user)}"
        binary = tools.binary("kube_proxy_remove")
        words = ["env", "-i", listed, binary, "--check", "--diff", "skip_checks=replacement"]
        said = cluster.nodes[0].run(*words).stdout
        assert json.loads(said)["changed"]
        assert token not in said


def test_a_missing_verb_is_found_before_the_first_change(cluster, remove, admin, kubeconfig):
    rules = [
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "create", "update"]},
        {"apiGroups": ["", "apps"], "resources": ["*"], "verbs": ["patch", "delete"]},
    ]
    role = {"kind": "ClusterRole", "name": "almost"}
    subjects = [{"kind": "User", "name": "almost"}]
    grant = manifest(RBAC, "ClusterRoleBinding", "almost", roleRef=role, subjects=subjects)
    cluster.install([manifest(RBAC, "ClusterRole", "almost", rules=rules), grant])
    almost = kubeconfig(user={**admin[1], "as": "almost"})
    with unchanged(cluster):
        for more in ({}, {"nodes": ["node1"]}, {"_ansible_check_mode": True}):
            result = remove(kubeconfig=almost, **UNCHECKED, **more)
            assert [it["check"] for it in result["refusals"]] == ["permissions"]
            assert "may not delete ClusterRoleBinding kubeadm:node-proxier, " in result["msg"]
        nobody = kubeconfig(user={**admin[1], "as": "nobody"})
        assert 'User "nobody" cannot get' in remove(kubeconfig=nobody)["msg"]


@pytest.mark.parametrize("fault", [409, 429, 500, "no reply", "503 after the write"])
def test_every_write_survives_a_fault(start, cluster, remove_unchecked, restore, fault):
    failing = itertools.cycle([True, False])

    def rule(request):
        hit = request.writes or ("/nodes?" in request.url and fault != 409)
        if not hit or not next(failing):
            return request.forward(request.url)
        if isinstance(fault, int):
            return error(fault)
        request.forward(request.url)
        return None if fault == "no reply" else error(503)

    with Relay(cluster, rule) as relay:
        result = remove_unchecked(kubeconfig=relay.kubeconfig, nodes=["node1"])
        assert "failed" not in result
        assert "failed" not in remove_unchecked(kubeconfig=relay.kubeconfig)
        assert objects(cluster).keys() == {KUBEADM_CONFIG}
        assert "failed" not in restore(kubeconfig=relay.kubeconfig)
    assert (objects(cluster), marks(cluster)) == (start.objects, {})


def test_a_lasting_fault_says_what_was_done(start, cluster, remove_unchecked, restore):
    def rule(request):
        broken = request.method == "DELETE" and request.url == CONFIG_MAP
        return error(503) if broken else request.forward(request.url)

    with Relay(cluster, rule) as relay:
        result = remove_unchecked(kubeconfig=relay.kubeconfig, wait=False, wait_timeout=1)
    assert "ConfigMap kube-system/kube-proxy: the API server answered 503" in result["msg"]
    assert (result["changed"], result["removed"]["daemonsets"]) == (True, 1)
    restore()
    assert objects(cluster) == start.objects


def test_another_writers_edit_of_kubeadm_config_is_kept(cluster, remove_unchecked):
    edits = ["imageRepository: elsewhere"]

    def rule(request):
        if request.method == "PUT" and request.url == KUBEADM_CONFIG and edits:
            text = cluster.api.get(KUBEADM_CONFIG)["data"]["ClusterConfiguration"]
            text = re.sub("imageRepository: .*", edits.pop(), text)
            cluster.api.patch(KUBEADM_CONFIG, {"data": {"ClusterConfiguration": text}})
        return request.forward(request.url)

    with Relay(cluster, rule) as relay:
        remove_unchecked(kubeconfig=relay.kubeconfig)
    found = yaml.safe_load(cluster.api.get(KUBEADM_CONFIG)["data"]["ClusterConfiguration"])
    assert (found["imageRepository"], found["proxy"]) == ("elsewhere", {"disabled": True})


def test_lists_are_read_to_their_last_page_even_if_one_expires(cluster, remove):
    cluster.install_replacement()
    expiries = [error(410)]

    def rule(request):
        if "/nodes?" in request.url and "continue=" in request.url and expiries:
            return expiries.pop()
        return request.forward(request.url.replace("limit=500", "limit=1"))

    with Relay(cluster, rule) as relay:
        result = remove(kubeconfig=relay.kubeconfig, nodes=["node3"], finished=True)
    assert (result["refusals"], result["pending_nodes"], expiries) == ([], ["node1", "node2"], [])


@pytest.mark.parametrize(("version", "warned"), [("v1.31.4", 1), ("v1.32.0", 1), ("v1.32.1", 0)])
def test_a_cluster_that_may_meet_kubeadm_1_32_0_is_warned(
    cluster, remove_unchecked, version, warned
):
    def rule(request):
        told = 200, json.dumps({"gitVersion": version}).encode()
        return told if request.url == "/version" else request.forward(request.url)

    with Relay(cluster, rule) as relay:
        result = remove_unchecked(kubeconfig=relay.kubeconfig, _ansible_check_mode=True)
    assert sum("kubeadm 1.32.0" in warning for warning in result["warnings"]) == warned


def run_killed(cluster, writes, module, **arguments):
    """Kills the module as its Nth write is done, before it hears so. False if it ended sooner.

    Reads change nothing, so this covers a kill between any two requests.
    """
    counter, started = itertools.count(1), queue.Queue()

    def rule(request):
        reply = request.forward(request.url)
        if request.writes and reply[0] < 300 and next(counter) == writes:
            os.kill(started.get(), signal.SIGKILL)
        return reply

    with Relay(cluster, rule) as relay:
        process = cluster.start_module(module, kubeconfig=relay.kubeconfig, **arguments)
        started.put(process.pid)
        said = process.communicate()[0]
    assert process.returncode in (0, -signal.SIGKILL), said
    return process.returncode != 0


def run_one_write_at_a_time(cluster, module, **arguments):
    for _ in range(40):
        if not run_killed(cluster, 1, module, **arguments):
            return
        yield
    raise AssertionError("it makes no progress")


def test_a_restore_follows_a_kill_at_any_point(start, cluster, restore):
    arguments = {"nodes": ["node1", "node2", "node3"], "finished": True, **UNCHECKED}
    for writes in itertools.count(1):
        cluster.api.delete(BACKUP)
        killed = run_killed(cluster, writes, "kube_proxy_remove", **arguments)
        assert "failed" not in restore(wait=False)
        assert (objects(cluster), marks(cluster)) == (start.objects, {}), writes
        if not killed:
            break
    assert writes > 15


def test_the_next_run_goes_on_after_a_kill_at_any_point(start, cluster):
    arguments = {"nodes": ["node1", "node2", "node3"], "finished": True, **UNCHECKED}
    for _ in run_one_write_at_a_time(cluster, "kube_proxy_remove", **arguments):
        assert len(json.loads(cluster.api.get(BACKUP)["data"]["objects.json"])["items"]) == 6
    assert (objects(cluster).keys(), marks(cluster)) == ({KUBEADM_CONFIG}, {})
    assert len(list(run_one_write_at_a_time(cluster, "kube_proxy_remove", state="present"))) == 7
    assert objects(cluster) == start.objects


def test_a_switch_goes_on_after_a_kill_at_any_point(start, cluster):
    for arguments in (
        {"mode": "nftables", "finished": False},
        {"mode": "iptables"},
        {"mode": "nftables"},
    ):
        module = "kube_proxy_switch"
        assert len([*run_one_write_at_a_time(cluster, module, skip_checks="gap", **arguments)]) > 5
        if arguments == {"mode": "iptables"}:
            assert (objects(cluster), marks(cluster)) == (start.objects, {})
    assert (objects(cluster).keys(), marks(cluster)) == ({*ADDON, KUBEADM_CONFIG}, {})
    cluster.await_kube_proxy("nftables")
