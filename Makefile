# build, dist, lint and test-unit run on any Linux, without root, and name the programs that they lack.
# The other tests, the demo and the benchmarks need root on Debian 12 for x86_64, and install what they
# lack. They work in namespaces and guests of their own, never in this machine's network.

TOOLS := $(or $(UNPROXY_TOOLS),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/unproxy-dev)
VENV := $(TOOLS)/ansible-2.19/bin
export PYTHONPATH := $(CURDIR)/tests:$(CURDIR)
export PATH := $(PATH):/usr/sbin:/sbin
# The tests judge what these targets build.
unexport UNPROXY_BIN

# Without make's job server, cargo keeps every core busy by itself.
CARGO := env -u MAKEFLAGS cargo
SCRIPT := env -u MAKEFLAGS python3 -m
CARGO_TEST := $(CARGO) test --locked --target-dir=target
IN_GUEST = UNPROXY_BIN=$(CURDIR)/target/release CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='tests/lab/guest $(1)' \
	$(CARGO_TEST) --test node -- --ignored
PYTEST := $(VENV)/pytest --verbose
# A playbook keeps about one core busy. Each worker has its own lab, and takes whole files in their order.
WORKERS ?= 2
SIDE_BY_SIDE := --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder -m 'not smoke and not alone'
NO_LAB_GUEST := --ignore-glob='*/cluster/test_guest*.py'
AT_ONCE := $(MAKE) --no-print-directory --jobs
IN_TURN := env -u MAKEFLAGS $(MAKE) --no-print-directory --keep-going

.PHONY: help build dist release role-docs demo test-unit test test-all test-cluster test-plugins lint bench bench-switch fuzz setup clean
help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

build: setup-static ## Compile the static binaries into target/release/
	$(SCRIPT) scripts.build

dist: setup-cross setup-python ## Write dist/unproxy-kube-VERSION.tar.gz and its checksum
	$(SCRIPT) scripts.dist
	$(SCRIPT) scripts.build

role-docs: ## Copy the shared variables into each role's argument spec
	$(SCRIPT) scripts.role_docs

release: setup-base ## Set VERSION=X.Y.Z in every file that states it, then make dist
	$(SCRIPT) scripts.version '$(VERSION)'
	$(MAKE) --no-print-directory dist

demo: setup-base ## Rehearse, and remove kube-proxy from a three-node lab cluster
	$(AT_ONCE) debug-build setup-lab setup-python setup-kubernetes
	UNPROXY_BIN=$(CURDIR)/target/debug $(VENV)/python -m lab.demo

test-unit: setup-base ## Run the tests that need neither root nor a kernel's firewall
	$(AT_ONCE) compile-tests setup-python
	$(IN_TURN) test-rust test-python

test: setup-base ## Run those, the node modules' tests, and each kind of rollout on the lab
	$(AT_ONCE) compile-tests setup-lab setup-python setup-kubernetes
	$(IN_TURN) test-rust test-python test-node test-smoke

test-all: ## Run all tests but test-cluster and test-plugins
	$(IN_TURN) test-beside-build test-rest

test-cluster: setup-base ## Test with real kubelet and pods: ONLY ON A THROW-AWAY MACHINE (docs/development/testing.md)
	$(AT_ONCE) build setup-packages setup-python setup-kubernetes
	$(PYTEST) --capture=no tests/real/cases.py

test-plugins: setup-base ## Test beside real Calico and kube-router, from the folder UNPROXY_PLUGINS (docs/development/trials.md)
	@test -d '$(UNPROXY_PLUGINS)' || { echo 'Set UNPROXY_PLUGINS to the folder of the plugins: see docs/development/trials.md' >&2; exit 1; }
	$(AT_ONCE) build setup-packages setup-python setup-kubernetes setup-guests setup-kube-proxy-1.32
	$(PYTEST) --capture=no tests/trials/cases.py

lint: setup-linters ## Run all linters
	$(AT_ONCE) --keep-going --output-sync lint-rust lint-scripts

bench: setup-base ## Measure the modules and the reset playbook beside their peers
	$(AT_ONCE) build setup
	$(VENV)/python bench/exactness.py
	$(VENV)/python bench/purges.py
	$(VENV)/python bench/outage.py --largest
	$(VENV)/python bench/fleet.py
	$(VENV)/python bench/rollout.py
	$(VENV)/python bench/rollout_ssh.py
	$(CARGO) test --locked --release --lib three_hundred_hosts -- --ignored --nocapture
	$(VENV)/python bench/api.py
	$(VENV)/python bench/carry.py
	$(VENV)/python bench/listening.py

bench-switch: setup-base ## Count the connections that each switch of mode and each removal fails
	$(AT_ONCE) build setup setup-kube-proxy-1.32
	$(VENV)/python -m lab.measure_switches
	$(VENV)/python -m lab.measure_switches --kube-proxy 1.32 --by playbook ipvs iptables nftables iptables

fuzz: setup-base ## Fuzz the parsers
	fuzz/run

setup: setup-packages setup-linters setup-cross setup-python setup-other-ansible setup-kubernetes setup-old-kube-proxy setup-guests ## Install all that the tests need

clean: ## Delete what was built, but not the tools
	rm -rf target dist

.PHONY: debug-build compile-tests lint-rust lint-scripts
debug-build:
	$(CARGO) build --locked --target-dir=target

# This also leaves the binaries in target/debug/.
compile-tests: setup-base
	$(CARGO_TEST) --no-run

lint-rust:
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) fmt --check --manifest-path fuzz/Cargo.toml
	$(CARGO) clippy --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings

lint-scripts: setup-python
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	env -u PYTHONPATH $(VENV)/mypy
	git grep -nIE '^#!.*sh$$' | sed -n 's/:1:.*//p' | xargs shellcheck
	PATH=$(VENV):$$PATH ANSIBLE_COLLECTIONS_PATH=$(CURDIR) ansible-lint </dev/null

# The suites of `make test`, on debug binaries.
.PHONY: test-rust test-python test-node test-smoke
RUST_SUITES := $(basename $(notdir $(wildcard tests/*.rs) $(patsubst %/main.rs,%,$(wildcard tests/*/main.rs))))
test-rust:
	$(CARGO_TEST) --no-fail-fast --lib $(addprefix --test=,$(filter-out node,$(RUST_SUITES)))

test-python:
	$(PYTEST) tests/unit

test-node:
	$(CARGO_TEST) --test=node

test-smoke:
	UNPROXY_BIN=$(CURDIR)/target/debug $(PYTEST) tests -m smoke

# All other suites, on the release's binaries. Each can be run by itself after `make setup dist`.
NODE_GUESTS := test-guest-5.10 test-guest-6.1 test-guest-6.12
ON_THE_TARBALL := test-collection test-lab test-alone test-guest-playbooks
.PHONY: test-rest test-beside-build guests-beside-dist node-guests idle-build idle-dist
.PHONY: $(NODE_GUESTS) $(ON_THE_TARBALL)
test-rest: setup-cross
	$(AT_ONCE) setup build
	$(IN_TURN) guests-beside-dist $(ON_THE_TARBALL)

node-guests:
	$(IN_TURN) $(NODE_GUESTS)

# A playbook or a guest leaves a core idle. The release is compiled there, and yields to the tests.
# MEANWHILE names more targets for that core.
WHEN_IDLE := chrt --idle 0 $(IN_TURN)
test-beside-build: setup-cross
	$(AT_ONCE) --keep-going test idle-build

guests-beside-dist:
	$(AT_ONCE) --keep-going node-guests idle-dist

idle-build:
	$(WHEN_IDLE) build

idle-dist:
	$(WHEN_IDLE) dist $(MEANWHILE)

test-guest-6.1 test-guest-6.12: test-guest-%:
	$(call IN_GUEST,--kernel $*) guest::
	$(call IN_GUEST,--kernel $* --bare) bare_kernel::

# What keeps connections has other ways on a kernel before 5.13.
test-guest-5.10:
	$(call IN_GUEST,--kernel 5.10) guest::carry guest::detach guest::limits

test-collection:
	$(PYTEST) $(SIDE_BY_SIDE) tests --ignore=tests/cluster --ignore=tests/unit

test-lab:
	$(PYTEST) $(SIDE_BY_SIDE) tests/cluster $(NO_LAB_GUEST)

test-alone:
	$(PYTEST) -m 'alone and not smoke' tests --ignore=tests/unit $(NO_LAB_GUEST)

test-guest-playbooks:
	$(PYTEST) --numprocesses=$(WORKERS) --maxschedchunk=1 -m 'not alone' tests/cluster/test_guest*.py
	$(PYTEST) -m alone tests/cluster/test_guest*.py

.PHONY: setup-base setup-static setup-linters setup-cross setup-lab setup-packages setup-python setup-other-ansible
.PHONY: setup-kubernetes setup-old-kube-proxy setup-kube-proxy-1.32 setup-guests
setup-base:
	@scripts/setup base

setup-static setup-linters setup-cross setup-lab setup-packages: setup-%: setup-base
	@scripts/setup $*

setup-python: setup-base
	@scripts/setup python 2.19

setup-other-ansible: setup-base
	@scripts/setup python 2.16 2.18 2.22

setup-kubernetes: setup-lab
	@scripts/setup-kubernetes $(TOOLS)/kubernetes-1.34.3 kubernetes 1.34.3 \
		kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubeadm kubectl kubelet

setup-old-kube-proxy: setup-lab
	@scripts/setup-kubernetes $(TOOLS)/kubernetes-node-1.23 kubernetes-node 1.23.6 kube-proxy
	@scripts/setup-kubernetes $(TOOLS)/kubernetes-node-1.18 kubernetes-node 1.18.8 kube-proxy

setup-kube-proxy-1.32: setup-lab
	@scripts/setup-kubernetes $(TOOLS)/kubernetes-node-1.32 kubernetes-node 1.32.3 kube-proxy

setup-guests: setup-packages
	@tests/lab/guest --prepare --kernel 5.10
	@tests/lab/guest --prepare --kernel 6.1
	@tests/lab/guest --prepare --kernel 6.12
	@tests/lab/guest --prepare --arch aarch64
