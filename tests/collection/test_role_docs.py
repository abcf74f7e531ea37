"""The roles' manuals, as ansible-doc shows them."""

import re

import pytest

from lab import tools


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_a_role_shows_the_variables_that_it_takes_and_no_others(ansible, core):
    for role, own, foreign in [
        ("remove", ["backup", "serial", "restart_agents", "exclude_cidrs"], "mode"),
        ("verify", ["probe_services", "kubeconfig"], "serial"),
    ]:
        said = ansible("ansible-doc", "--type=role", f"unproxy.kube.{role}", core=core)
        shown = re.findall(r"^ *[-=] unproxy_(\w+)", said, re.M)
        assert [it for it in own if shown.count(it) != 1] == []
        assert foreign not in shown
