"""The documentation against the binaries, and Ansible's own checks of a collection."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import ansible_test
import pytest
import yaml

from lab import nodes, tools
from plugins.plugin_utils import cargo
from scripts import version

ROLES = sorted(path.name for path in (tools.ROOT / "roles").iterdir())
ANSIBLES_OWN_RETURNS = {"changed", "failed", "msg", "warnings", "diff"}
SANITY = Path(ansible_test.__file__).parent / "_util/controller/sanity"

# The other sanity tests make themselves an environment from the internet.
OFFLINE_SANITY = """
    action-plugin-docs compile empty-init line-endings no-assert no-get-exception
    no-illegal-filenames no-smart-quotes replace-urlopen shebang symlinks use-argspec-type-path
    use-compat-six
"""


def ask(collection, module, flag):
    return subprocess.check_output([collection / "libexec/x86_64" / module, flag], text=True)


@pytest.fixture(scope="module")
def manuals(installed):
    names = [f"unproxy.kube.{module}" for module in cargo.MODULES]
    command = [tools.ansible("ansible-doc"), "--json", *names]
    env = tools.ansible_environment(installed)
    return json.loads(subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL))


@pytest.mark.parametrize("module", cargo.MODULES)
def test_a_manual_says_what_the_binary_takes_and_returns(collection, manuals, module):
    manual = manuals[f"unproxy.kube.{module}"]
    binary = json.loads(ask(collection, module, "--describe"))
    documented = {
        name: {key: option.get(key) for key in ("type", "default", "choices")}
        | {"required": option.get("required", False)}
        for name, option in manual["doc"]["options"].items()
    }
    assert documented == binary["options"]
    assert set(manual["return"]) - ANSIBLES_OWN_RETURNS == set(binary["returns"])
    assert set(manual["doc"]["attributes"]) >= {"check_mode", "diff_mode", "idempotent"}

    assert ask(collection, module, "--version") == f"{module} {version.current()}\n"
    help_text = ask(collection, module, "--help")
    assert [name for name in documented if f"{name}=" not in help_text] == []


@pytest.mark.parametrize("module", cargo.NODE_MODULES)
def test_the_examples_run(node, play, module):
    examples = runpy.run_path(tools.ROOT / f"plugins/modules/{module}.py")["EXAMPLES"]
    tasks = yaml.safe_load(examples)
    said = play(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": tasks}]))
    assert f"ok={len(tasks)} " in said
    assert (nodes.kube_proxy_state(node) == []) == (module == "netfilter_purge")


def test_molecule_accepts_a_copy_of_the_example_scenario(installed, collection, tmp_path):
    shutil.copytree(collection / "docs/examples/molecule", tmp_path / "molecule/default")
    inventory = tmp_path / "inventory.ini"
    inventory.write_text("[kube_control_plane]\ncp1\n[kube_node]\nworker1\n")
    env = tools.ansible_environment(installed)
    env |= {"TEST_INVENTORY": str(inventory), "MOLECULE_EPHEMERAL_DIRECTORY": str(tmp_path / "run")}
    command = [tools.ansible("molecule"), "syntax"]
    said = subprocess.check_output(
        command, cwd=tmp_path, env=env, input="", stderr=subprocess.STDOUT, text=True
    )
    assert "--syntax-check" in said
    assert "successful=1" in said


@pytest.mark.parametrize("core", tools.ANSIBLE_CORES)
def test_ansible_doc_lists_every_module(ansible, core):
    said = ansible("ansible-doc", "--list", "unproxy.kube", core=core)
    listed = [line.split()[0] for line in said.splitlines() if line.strip()]
    assert listed == sorted(f"unproxy.kube.{module}" for module in cargo.MODULES)


@pytest.mark.parametrize("role", ROLES)
def test_a_roles_argument_spec_matches_its_defaults(role):
    folder = tools.ROOT / "roles" / role
    specs = yaml.safe_load((folder / "meta/argument_specs.yml").read_text())["argument_specs"]
    options = {
        name: opt for spec in specs.values() for name, opt in spec.get("options", {}).items()
    }
    defaults = {}
    for file in folder.glob("defaults/*.yml"):
        defaults |= yaml.safe_load(file.read_text())
    for name, value in defaults.items():
        assert name.startswith("unproxy_"), "a default would override Kubespray's own"
        assert "{{" in str(value) or options[name].get("default") == value
        assert options[name]["description"]


def test_validate_modules(installed, collection):
    command = [sys.executable, SANITY / "validate-modules/validate.py", "--format=json"]
    command += ["--arg-spec", "--collection", "ansible_collections/unproxy/kube"]
    command += [f"--collection-version={version.current()}", "plugins/modules"]
    env = tools.ansible_environment(installed)
    done = subprocess.run(
        command, cwd=collection, env=env, input="", capture_output=True, text=True, check=False
    )
    reports = json.loads(done.stdout or pytest.fail(done.stderr))
    assert {Path(file).stem for file in reports} == set(cargo.MODULES)
    findings = [found for one in reports.values() for found in one["errors"] + one["warnings"]]
    # It asks every collection for Ansible's own licence. This one is under Apache-2.0.
    assert [found for found in findings if found["code"] != "missing-gplv3-license"] == []


def test_the_offline_sanity_tests(tarball, tmp_path):
    folder = tmp_path / "ansible_collections/unproxy/kube"
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-xf", tarball], cwd=folder, check=True)
    # The roles' private actions have no manual, so that ansible-doc does not offer them.
    private = [it for it in folder.glob("plugins/action/*.py") if it.stem not in cargo.MODULES]
    ignored = folder / f"tests/sanity/ignore-{tools.DEFAULT_CORE}.txt"
    ignored.parent.mkdir(parents=True)
    ignored.write_text("".join(f"{it.relative_to(folder)} action-plugin-docs\n" for it in private))
    command = [tools.ansible("ansible-test"), "sanity", "--local"]
    command += ["--python={}.{}".format(*sys.version_info)]
    command += [f"--test={name}" for name in OFFLINE_SANITY.split()]
    env = tools.ansible_environment(tmp_path) | {"HOME": str(tmp_path)}
    subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, check=True)


def test_the_runtime_metadata(collection):
    check = [sys.executable, SANITY / "code-smell/runtime-metadata.py", "meta/runtime.yml"]
    assert subprocess.check_output(check, cwd=collection, text=True) == ""
