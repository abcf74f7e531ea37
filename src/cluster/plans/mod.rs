//! From a snapshot and a request to a list of steps. Check mode, `--diff`, the permission check
//! and the real run all read that list. Its order makes every point a safe one to be killed at.

pub mod felix;
pub mod ipvs_guard;
pub mod remove;
pub mod restore;
mod step;
pub mod switch;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde_json::Value;

use super::checks::{Check, Findings, some_of};
use super::objects::rollout::{self, Rollout, SWITCH, UNVERIFIED};
use super::objects::{KUBE_PROXY, Node, ObjectRef, Pod, kubeadm};
use super::snapshot::Snapshot;
use crate::ansible::Kept;
use crate::rollout::progress::{Event, Progress};
pub use step::{Names, Pods, Step};

/// What the operator asked for.
pub struct Request<'a> {
    /// `None` for the whole cluster.
    pub nodes: Option<Vec<&'a str>>,
    pub finished: bool,
    pub skip_checks: Vec<&'a str>,
    pub wait: bool,
    /// The only nodes that the end of a switch may restart. `None` for all.
    pub within: Option<Names>,
    /// A removal saves kube-proxy's objects first.
    pub backup: bool,
}

impl Request<'_> {
    pub fn names(&self, node: &str) -> bool {
        self.nodes.as_ref().is_none_or(|it| it.contains(&node))
    }

    pub fn checks(&self, check: Check) -> bool {
        !check.is_among(&self.skip_checks)
    }
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Each step brings kube-proxy back, so one node's failure stops none of them.
    pub ends_an_outage: bool,
    /// What later calls of the same rollout will need, so that it does not stop half-way.
    pub later_permissions: Vec<(&'static str, ObjectRef)>,
    pub findings: Findings,
    /// What was asked for and will not be done, although that must not hold up the rest.
    pub unmet: Vec<String>,
    pub kept: Vec<Kept>,
    /// The nodes that still have work to do once the steps are done.
    pub pending: Names,
    /// The nodes that a removal is about to leave to the replacement.
    pub dependants: Names,
    /// The nodes that were asked for and are not Ready.
    pub down: Names,
    /// How things stand afterwards, to follow "kube-proxy is".
    pub outcome: String,
    /// The nodes that the caller will verify once they have kube-proxy back. They are marked until then.
    pub to_verify: Names,
    /// Where the steps so far leave the nodes that they move.
    moved: BTreeMap<String, Progress>,
}

impl From<Vec<Step>> for Plan {
    fn from(steps: Vec<Step>) -> Self {
        Self {
            steps,
            ..Self::default()
        }
    }
}

impl Plan {
    pub fn verifying(nodes: Names) -> Self {
        Self {
            to_verify: nodes,
            ..Self::default()
        }
    }

    pub fn changes_anything(&self) -> bool {
        self.steps.iter().any(|step| step.permission().is_some())
    }

    fn leave_unmet(&mut self, line: String) {
        self.findings.warn(&line);
        self.unmet.push(line);
    }

    /// An empty plan that starts where this one ends.
    fn sequel(&self) -> Self {
        Self {
            moved: self.moved.clone(),
            ..Self::default()
        }
    }

    /// The nodes on which the steps wait for a Ready kube-proxy.
    pub fn awaited(&self) -> BTreeSet<&String> {
        let awaited = self.steps.iter().filter_map(|step| match step {
            Step::Await { nodes, until, .. } if *until == Pods::Ready => Some(nodes),
            _ => None,
        });
        awaited.flatten().collect()
    }

    /// The nodes on which the steps end that DaemonSet's pod, for the other's.
    pub fn swapped(&self, ending: &str) -> Names {
        let swapped = self.steps.iter().filter_map(|step| match step {
            Step::Swap {
                daemon_set, nodes, ..
            } if *daemon_set == ending => Some(nodes),
            _ => None,
        });
        swapped.flatten().cloned().collect()
    }

    /// The nodes that the request names. An unknown name is refused.
    fn chosen<'a>(&mut self, cluster: &'a Snapshot, request: &Request) -> Vec<&'a Node> {
        let Some(names) = &request.nodes else {
            return cluster.nodes().collect();
        };
        let names: BTreeSet<_> = names.iter().collect();
        let unknown: Vec<_> = names
            .iter()
            .filter(|it| cluster.node(it).is_none())
            .collect();
        if !unknown.is_empty() {
            let known = some_of(cluster.nodes().map(Node::name));
            self.findings.refuse(
                Check::Nodes,
                format!("the cluster has no Node named {}", some_of(unknown)),
                format!("Use the Node's name (unproxy_node_name in the roles); there are {known}"),
            );
        }
        names.iter().filter_map(|name| cluster.node(name)).collect()
    }

    fn refuse_during_a_switch(&mut self, cluster: &Snapshot) {
        if cluster.get(&rollout::interim_config_map()).is_some() {
            self.findings.refuse(
                Check::Rollout,
                "a switch of mode is under way",
                "Run switch_mode to its end first, with the new mode or the old one",
            );
        }
    }

    /// Those that are Ready. On the others no pod starts or ends, so waiting would be in vain.
    fn only_up<'a>(&mut self, nodes: &[&'a Node], consequence: &str) -> Vec<&'a Node> {
        let (up, down): (Vec<&Node>, Vec<_>) = nodes.iter().partition(|node| node.is_ready());
        self.down = names(&down);
        if !down.is_empty() {
            let warning = format!("not Ready: {}; {consequence}", some_of(&self.down));
            self.findings.warn(warning);
        }
        up
    }

    fn create(&mut self, cluster: &Snapshot, target: ObjectRef, object: Value) {
        self.create_as(cluster, target, object, None);
    }

    fn create_as(
        &mut self,
        cluster: &Snapshot,
        target: ObjectRef,
        object: Value,
        what: Option<String>,
    ) {
        if cluster.get(&target).is_none() {
            self.steps.push(Step::Write {
                target,
                verb: "create",
                what,
                change: Box::new(move |found| Ok(found.unwrap_or_else(|| object.clone()))),
            });
        }
    }

    fn edit(
        &mut self,
        target: ObjectRef,
        what: impl Into<String>,
        edit: impl Fn(&mut Value) -> Result<()> + 'static,
    ) {
        let vanished = format!("{target} was deleted meanwhile");
        self.steps.push(Step::Write {
            target,
            verb: "update",
            what: Some(what.into()),
            change: Box::new(move |found| {
                let mut object = found.context(vanished.clone())?;
                edit(&mut object).map(|()| object)
            }),
        });
    }

    fn delete(&mut self, cluster: &Snapshot, target: ObjectRef) {
        if cluster.get(&target).is_some() {
            self.steps.push(Step::Delete(target));
        }
    }

    fn progress(&self, cluster: &Snapshot, rollout: Rollout, node: &Node) -> Progress {
        let moved = self.moved.get(node.name()).copied();
        moved.unwrap_or_else(|| cluster.progress(rollout, node))
    }

    fn after(&self, cluster: &Snapshot, rollout: Rollout, node: &Node, event: Event) -> Progress {
        match self.progress(cluster, rollout, node).after(event) {
            Progress::Unverified if !self.to_verify.contains(node.name()) => Progress::Untouched,
            next => next,
        }
    }

    pub fn advance(&mut self, cluster: &Snapshot, rollout: Rollout, nodes: &[&Node], event: Event) {
        for node in nodes {
            let next = self.after(cluster, rollout, node, event);
            if next != self.progress(cluster, rollout, node) {
                self.mark(rollout, node, next);
            }
        }
    }

    fn mark(&mut self, rollout: Rollout, node: &Node, progress: Progress) {
        let node = node.name().to_owned();
        self.moved.insert(node.clone(), progress);
        self.steps.push(Step::Mark {
            node,
            rollout,
            progress,
        });
    }

    /// For the nodes that are Ready and `Stopping`.
    fn swap(
        &mut self,
        cluster: &Snapshot,
        daemon_set: &'static str,
        nodes: &[&Node],
        event: Event,
    ) {
        let is_due = |node: &Node| {
            node.is_ready() && self.progress(cluster, SWITCH, node) == Progress::Stopping
        };
        let due = those(nodes, is_due);
        if let Some(first) = due.first() {
            let (nodes, then) = (names(&due), self.after(cluster, SWITCH, first, event));
            self.moved.extend(nodes.iter().map(|it| (it.clone(), then)));
            self.steps.push(Step::Swap {
                daemon_set,
                nodes,
                then,
            });
        }
    }

    /// Those that no node affinity goes by, as after an upgrade has replaced the DaemonSet.
    fn clear_void_labels(&mut self, cluster: &Snapshot, rollout: Rollout) {
        for node in cluster.nodes().filter(|it| it.label(rollout.key).is_some()) {
            let progress = cluster.progress(rollout, node);
            if !progress.is_away() && !self.moved.contains_key(node.name()) {
                self.mark(rollout, node, progress);
            }
        }
    }

    pub fn wait(&mut self, daemon_set: &'static str, nodes: &[&Node], until: Pods) {
        let nodes = names(&those(nodes, Node::is_ready));
        if !nodes.is_empty() {
            self.steps.push(Step::Await {
                daemon_set,
                nodes,
                until,
            });
        }
    }

    /// Labels from an earlier rollout go first: our node affinity would take kube-proxy off their nodes.
    fn add_affinity(&mut self, cluster: &Snapshot, rollout: Rollout) {
        if cluster
            .daemon_set()
            .is_some_and(|it| !rollout.has_affinity(it))
        {
            self.clear_void_labels(cluster, rollout);
            let what = format!("keep off nodes labelled {}; update OnDelete", rollout.key);
            self.edit(kubeadm::daemon_set(), what, move |daemon_set| {
                rollout.add_affinity(daemon_set);
                Ok(())
            });
        }
    }

    pub fn remove_affinity(&mut self, rollout: Rollout) {
        self.steps.push(Step::KeepPods);
        let what = "the original node affinity and update strategy";
        self.edit(kubeadm::daemon_set(), what, move |daemon_set| {
            rollout.remove_affinity(daemon_set);
            Ok(())
        });
    }
}

pub fn names(nodes: &[&Node]) -> Names {
    nodes.iter().map(|node| node.name().to_owned()).collect()
}

pub fn those<'a>(nodes: &[&'a Node], wanted: impl Fn(&Node) -> bool) -> Vec<&'a Node> {
    nodes.iter().copied().filter(|node| wanted(node)).collect()
}

pub fn labelled(cluster: &Snapshot, rollout: Rollout) -> Vec<&Node> {
    let nodes = cluster.nodes();
    nodes
        .filter(|node| node.label(rollout.key).or(node.label(UNVERIFIED)).is_some())
        .collect()
}

/// The nodes that run kube-proxy or are due to, and those that the rollout left half done.
pub fn unfinished(cluster: &Snapshot, rollout: Rollout) -> Names {
    let mut running = BTreeSet::new();
    if let Some(daemon_set) = cluster.daemon_set() {
        running.extend(cluster.nodes_of(daemon_set).map(Node::name));
        running.extend(cluster.pods_of(KUBE_PROXY).filter_map(Pod::node));
    }
    let is_unfinished = |node: &&Node| match cluster.progress(rollout, node) {
        Progress::Finished => false,
        Progress::Untouched => running.contains(node.name()),
        _ => true,
    };
    let nodes = cluster.nodes().filter(is_unfinished);
    nodes.map(|node| node.name().to_owned()).collect()
}
