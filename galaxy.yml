---
namespace: unproxy
name: kube
version: 0.4.0
readme: README.md
description: Remove all that is kube-proxy's, and nothing else, from clusters and nodes
authors:
  - The unproxy.kube contributors
license:
  - Apache-2.0
tags: [kubernetes, kube_proxy, kubespray, networking, linux, infrastructure]
# The Rust sources ship too: an install without libexec/ compiles them on first use.
build_ignore:
  - .*
  - ansible_collections
  - bench
  - dist
  - fuzz
  - molecule
  - scripts
  - target
  - tests
  - Makefile
  - pyproject.toml
