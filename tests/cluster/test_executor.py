"""What the API server's faults and its clock must not do to a run."""

import re
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler

import pytest
import yaml

from lab.baseline import LEASE
from lab.faults import Relay, error, write_kubeconfig
from lab.runs import REMOVE, SWITCH


def test_a_busy_api_server_is_no_objection_to_a_pod(cluster, play):
    faults = [error(429), error(503)]

    def rule(request):
        is_due = "dryRun" in request.url and faults
        return faults.pop() if is_due else request.forward(request.url)

    with Relay(cluster, rule) as relay:
        words = (SWITCH, "--check", "--limit=node2")
        play(*words, unproxy_mode="nftables", unproxy_kubeconfig=relay.kubeconfig)
    assert not faults


@pytest.mark.parametrize("offset", [-3600, 3600])
def test_a_module_judges_the_lease_by_the_api_servers_clock(
    cluster, remove_unchecked, monkeypatch, offset
):
    """The relay's Date header stands in for a server whose clock differs from the host's."""
    now = time.time() + offset
    date = formatdate(now, usegmt=True)
    monkeypatch.setattr(BaseHTTPRequestHandler, "date_time_string", lambda _: date)
    renewed = time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime(now))
    spec = {"holderIdentity": "another run", "leaseDurationSeconds": 60, "renewTime": renewed}
    metadata = {"name": LEASE.rsplit("/", 1)[1], "namespace": "kube-system"}
    cluster.api.create(
        {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": metadata,
            "spec": spec,
        }
    )
    with Relay(cluster, lambda request: request.forward(request.url)) as relay:
        result = remove_unchecked(kubeconfig=relay.kubeconfig)
    assert [it["check"] for it in result["refusals"]] == ["lock"]


def test_vvv_shows_each_step_and_state_and_no_credential(cluster, play):
    cluster.install_replacement()
    config = yaml.safe_load((cluster.control.files / "admin.conf").read_text())
    server, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    kubeconfig = write_kubeconfig(cluster.lab.folder / "traced.conf", server, user)
    said = play(REMOVE, "--limit=node2", "-vvv", unproxy_kubeconfig=kubeconfig)
    trace = "\n".join(re.findall(r"^<(?:node\d)> unproxy +[\d.]+ s (.*)", said, re.M))
    assert re.findall(r"node2: \w+ -> (\w+)", trace) == ["Pending", "Changing", "Done"]
    for step in ("stage Begin", "removal=started", "pods are Gone on node2", "rollout_node"):
        assert re.search(rf"{step}: took [\d.]+ s", trace), trace
    assert not [secret for secret in user.values() if secret[:40] in said]
