"""One lab cluster for all tests here, put back to how it started before each."""

from functools import partial

import pytest

from lab.baseline import Baseline
from lab.cluster import Cluster
from lab.hosts import Lab


@pytest.fixture(scope="session")
def start():
    with Lab() as lab:
        yield Baseline(Cluster.create(lab))


@pytest.fixture
def cluster(start):
    start.restore()
    return start.cluster


@pytest.fixture
def remove(cluster):
    return partial(cluster.module, "kube_proxy_remove")


@pytest.fixture
def remove_unchecked(remove):
    return partial(remove, skip_checks=["replacement"])


@pytest.fixture
def restore(remove):
    return partial(remove, state="present")


@pytest.fixture
def switch(cluster):
    return partial(cluster.module, "kube_proxy_switch", skip_checks=["gap"])


@pytest.fixture
def play(cluster):
    """Runs a playbook, and returns all that it printed."""
    cluster.await_kube_proxy("iptables")
    cluster.await_deleted_services()

    def run(*words, fails=False, **variables):
        done = cluster.playbook(*words, **variables)
        assert done.returncode == (2 if fails else 0), done.stdout
        return done.stdout

    return run
