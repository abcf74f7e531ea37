//! The common shape of a test: kube-proxy's state, other owners' state, and what must be left.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::snapshot::{Snapshot, assert_same, belongs_to, is_frame};
use super::{IPVS, NETFILTER, Node, assert_says, in_check_mode, on_new_node, with};

pub struct Scenario<'a> {
    pub backend: &'static str,
    /// A script. All that it makes must go, but for `chains_stay` and `stays`.
    pub ours: &'a str,
    /// Scripts. All that they make must stay, untouched and in order, but for `goes`.
    pub others: &'a [&'a str],
    /// Each as `[FAMILY] TABLE NAME`. It stays with its rules and its hooks.
    pub chains_stay: &'a [&'a str],
    pub stays: fn(&str) -> bool,
    pub goes: fn(&str) -> bool,
    pub args: Value,
    pub netfilter_args: Value,
    pub order: [&'static str; 2],
    /// What `kept` and `warnings` must say. Without any, nothing may be kept.
    pub mentions: &'a [&'a str],
}

impl Default for Scenario<'_> {
    fn default() -> Self {
        Self {
            backend: "nft",
            ours: "",
            others: &[],
            chains_stay: &[],
            stays: |_| false,
            goes: |_| false,
            args: json!({}),
            netfilter_args: json!({}),
            order: [IPVS, NETFILTER],
            mentions: &[],
        }
    }
}

impl Scenario<'_> {
    /// Runs both purges in check mode, for real, and again. Returns the real run's results.
    pub fn check(&self) -> [Value; 2] {
        on_new_node(self.backend, |node| {
            let (before, expected) = self.set_up(node);
            let preview = self.preview(node);
            assert_same(&node.snapshot(), &before);
            let results = self.purge(node);
            assert_eq!(self.purge(node).map(|it| it["changed"] == true), [false; 2]);
            assert_same(&node.snapshot(), &expected);

            for run in [&preview, &results] {
                assert_eq!(
                    run.iter().any(|it| it["changed"] == true),
                    before != expected,
                    "{run:?}"
                );
            }
            for key in ["removed", "kept", "warnings"] {
                // The second module's preview sees a node that the first has not changed.
                let alone = if results[0]["changed"] == true { 0 } else { 1 };
                assert_eq!(
                    preview[alone][key], results[alone][key],
                    "check mode got {key} wrong"
                );
            }
            let told = json!(results.each_ref().map(|it| [&it["kept"], &it["warnings"]]));
            assert_says(&told, self.mentions);
            assert!(
                !self.mentions.is_empty() || results.iter().all(|it| it["kept"] == json!([])),
                "{told}"
            );
            results
        })
    }

    pub fn check_on_both_backends(self) {
        Self {
            backend: "nft",
            args: self.args.clone(),
            netfilter_args: self.netfilter_args.clone(),
            ..self
        }
        .check();
        Self {
            backend: "legacy",
            ..self
        }
        .check();
    }

    /// Returns the node as it is, and as a purge must leave it.
    pub fn set_up(&self, node: &Node) -> (Snapshot, Snapshot) {
        node.sh(self.ours);
        let is_ours = |line: &String| {
            !is_frame(line)
                && ![
                    "link lo",
                    "link eth0",
                    "address lo",
                    "address eth0",
                    "route_localnet",
                ]
                .iter()
                .any(|it| line.starts_with(it))
        };
        let ours: BTreeSet<_> = node.snapshot().into_iter().filter(is_ours).collect();
        node.sh(&self.others.join("\n"));
        let before = node.snapshot();
        let stays = |line: &String| {
            !ours.contains(line)
                || (self.stays)(line)
                || self
                    .chains_stay
                    .iter()
                    .chain(&["filter KUBE-FIREWALL"])
                    .any(|chain| belongs_to(line, chain))
        };
        let expected = before
            .iter()
            .filter(|line| stays(line) && !(self.goes)(line));
        let localnet = |line: &String| match self.netfilter_args["kubelet"] == true {
            true => line.replace("route_localnet 1", "route_localnet 0"),
            false => line.clone(),
        };
        let expected = expected.map(localnet).collect();
        (before, expected)
    }

    pub fn args_of(&self, module: &str) -> Value {
        if module == NETFILTER {
            with(&self.args, self.netfilter_args.clone())
        } else {
            self.args.clone()
        }
    }

    pub fn purge(&self, node: &Node) -> [Value; 2] {
        self.order
            .map(|module| node.run(module, self.args_of(module)))
    }

    fn preview(&self, node: &Node) -> [Value; 2] {
        self.order
            .map(|module| node.run(module, in_check_mode(&self.args_of(module))))
    }
}
