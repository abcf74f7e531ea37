"""What a node says is shown as it was said, and never evaluated on the controller."""

import json
import re

import pytest

from lab import nodes, tools

TEMPLATE, EVALUATED = "{{6000+789}}", "6789"


def replace_program(host, name, script):
    host.write(f"/run/{name}", f"#!/bin/sh\n{script}\n")
    host.sh('chmod +x "/run/$1"; mount --bind "/run/$1" "$(command -v "$1")"', name)


@pytest.fixture
def talkers(lab):
    """Each host has the template in another kind of text."""
    replace_program(lab.add("platform"), "uname", f"echo 'Linux {TEMPLATE}'")
    replace_program(lab.add("error"), "uname", f"echo '{TEMPLATE}' >&2")
    replace_program(lab.add("folder"), "mkdir", f"echo '{TEMPLATE}'; exit 1")
    chain = nodes.add_node(lab, "chain", "1.34-iptables-nft")
    chain.sh('iptables-nft -t nat -N "$1"; iptables-nft -t nat -A "$1" -j KUBE-SERVICES', TEMPLATE)
    lab.inventory({"kube_node": ["platform", "error", "folder", "chain"]})


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
@pytest.mark.parametrize("playbook", ["audit", "reset"])
def test_in_the_tables(talkers, ansible, core, playbook):
    said = ansible("ansible-playbook", f"unproxy.kube.{playbook}", core=core, status=4)
    assert f"this host is Linux on {TEMPLATE}" in said
    assert f"gave no answer: {TEMPLATE}" in said
    assert any("kept" in line and TEMPLATE in line for line in said.splitlines())
    assert not re.search(rf"[ :]{EVALUATED}\b", said)


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_in_a_registered_result(talkers, play, core):
    look = {"unproxy.kube.kube_proxy_info": {}, "register": "seen"}
    tasks = [
        look | {"ignore_errors": True, "ignore_unreachable": True},
        {"set_fact": {"copy": "{{ [inventory_hostname] | map('extract', hostvars, 'seen') }}"}},
        {"assert": {"that": "'6000+789' in copy | to_json"}},
    ]
    said = play(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": tasks}]), core=core)
    assert said.count("All assertions passed") == 4
