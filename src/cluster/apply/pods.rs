//! The steps that end pods, or wait for them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Executor, Failure, Failures};
use crate::cluster::checks::replacement::StalePod;
use crate::cluster::objects::rollout::{REVISION, Rollout};
use crate::cluster::objects::{NAMESPACE, Node, Object, POD, Pod, kubeadm};
use crate::cluster::plans::{Names, Pods};

/// What each node is still waiting for.
type Obstacles = BTreeMap<String, String>;

impl Executor<'_> {
    /// Until `obstacles` finds none on the nodes that it is given. Each node that is through gets the
    /// patch `then`. A Node that is deleted meanwhile no longer counts, and one that goes down fails at once.
    fn await_nodes(
        &self,
        mut nodes: Names,
        timeout: Duration,
        then: Option<&Value>,
        obstacles: impl Fn(&Names) -> Result<Obstacles>,
    ) -> Result<Failures> {
        const BEFORE_ASKING_THE_NODES: Duration = Duration::from_secs(5);
        let (start, mut failed) = (self.server.instant(), Failures::new());
        while !nodes.is_empty() {
            let mut late = obstacles(&nodes)?;
            for node in nodes {
                self.heartbeat()?;
                if !late.contains_key(&node) {
                    if let Some(patch) = then {
                        failed.extend(self.patch_node(&node, patch)?);
                    }
                } else if self.server.instant() - start > BEFORE_ASKING_THE_NODES {
                    let found = self.server.node(&node)?;
                    if !found.as_ref().is_some_and(Node::is_ready) {
                        late.remove(&node);
                        let down = Failure::Pods(format!("Node {node} is not Ready"));
                        failed.extend(found.map(|_| (node, down)));
                    }
                }
            }
            nodes = late.keys().cloned().collect();
            if !nodes.is_empty() && !self.pause(start, timeout)? {
                let timed_out =
                    |why| Failure::Pods(format!("after {} s, {why}", timeout.as_secs()));
                failed.extend(late.into_iter().map(|(node, why)| (node, timed_out(why))));
                break;
            }
        }
        Ok(failed)
    }

    pub(super) fn await_proxy(
        &self,
        daemon_set: &str,
        nodes: Names,
        until: Pods,
        then: Option<&Value>,
    ) -> Result<Failures> {
        let labels = selector(&self.server.get(&kubeadm::daemon_set())?.unwrap_or_default());
        self.await_nodes(nodes, self.wait_timeout, then, |nodes| {
            let pods = self
                .server
                .pods(Some(NAMESPACE), Some(&labels), Some(nodes))?;
            Ok(laggards(&pods, daemon_set, nodes, until))
        })
    }

    pub(super) fn keep_pods(&self) -> Result<()> {
        const FOR_THE_CONTROLLER: Duration = Duration::from_secs(30);
        let start = self.server.instant();
        // The revision of a template exists once the DaemonSet's controller has seen it.
        let own = loop {
            let own = self.server.get(&kubeadm::daemon_set())?.unwrap_or_default();
            let [seen, newest] = ["/status/observedGeneration", "/metadata/generation"]
                .map(|it| own.at(it).as_u64());
            let is_behind = seen.is_some() && seen < newest;
            if !is_behind || !self.pause(start, FOR_THE_CONTROLLER)? {
                break own;
            }
        };
        let labels = selector(&own);
        let revisions = self.server.revisions(&labels)?;
        let pods = self.server.pods(Some(NAMESPACE), Some(&labels), None)?;
        let (revision, pods) = Rollout::pods_to_keep(&own, &revisions, &pods).unwrap_or_default();
        let patch = json!({"metadata": {"labels": {REVISION: revision}}});
        pods.iter().try_for_each(|kept| {
            self.heartbeat()?;
            self.server.patch(&kept.target(), &patch)
        })
    }

    /// As `kubectl drain`, it waits only for the pods that it first listed. Some of their successors
    /// tolerate the cordon, and come back to the node.
    pub(super) fn evict(&self, nodes: &Names, timeout: Duration) -> Result<Failures> {
        let listed = self.to_evict(nodes)?;
        let uids: BTreeSet<_> = listed.iter().map(|it| &it.metadata.uid).collect();
        let lost = |bare: &Pod| {
            let why = format!(
                "the drain would lose {} for good, since no controller owns it; delete it first",
                bare.target()
            );
            Some((bare.spec.node.clone()?, Failure::Pods(why)))
        };
        let bare = listed
            .iter()
            .filter(|it| it.metadata.controller().is_none());
        let bare: Failures = bare.filter_map(lost).collect();
        if !bare.is_empty() {
            return Ok(bare);
        }
        self.await_nodes(nodes.clone(), timeout, None, |occupied| {
            let mut left = Obstacles::new();
            let still_there = self.to_evict(occupied)?.into_iter();
            for held in still_there.filter(|it| uids.contains(&it.metadata.uid)) {
                self.heartbeat()?;
                let reason = match held.is_ending() {
                    true => None,
                    false => self.server.evict(&held.target())?,
                };
                let reason = reason.unwrap_or("it has not ended".into());
                let why = format!("the drain is held up by {}: {reason}", held.target());
                left.extend(held.spec.node.map(|node| (node, why)));
            }
            Ok(left)
        })
    }

    /// Each node's by themselves: the cluster has far more pods than these.
    fn to_evict(&self, nodes: &Names) -> Result<Vec<Pod>> {
        let mut pods = Vec::new();
        for node in nodes {
            self.heartbeat()?;
            let (namespace, labels, only) = (None, None, [node.clone()].into());
            pods.extend(self.server.pods(namespace, labels, Some(&only))?);
        }
        pods.retain(Pod::is_to_evict);
        Ok(pods)
    }

    pub(super) fn restart(&self, stale: &[StalePod]) -> Result<Failures> {
        let mut nodes_of: BTreeMap<_, Names> = BTreeMap::new();
        for agent in stale {
            self.heartbeat()?;
            self.server.delete(&POD.at(&agent.namespace, &agent.pod))?;
            let nodes = nodes_of.entry((&agent.namespace, &agent.daemon_set));
            nodes.or_default().insert(agent.node.clone());
        }
        let all = stale.iter().map(|it| it.node.clone()).collect();
        self.await_nodes(all, self.wait_timeout, None, |waiting| {
            let mut late = Obstacles::new();
            for ((namespace, daemon_set), nodes) in &nodes_of {
                let pods = self.server.pods(Some(namespace), None, Some(nodes))?;
                late.extend(laggards(&pods, daemon_set, &(nodes & waiting), Pods::Ready));
            }
            Ok(late)
        })
    }
}

/// The label selector of a DaemonSet's pods, which spares the server listing all others.
fn selector(daemon_set: &Value) -> String {
    let labels = daemon_set.entries("/spec/selector/matchLabels");
    let labels: Vec<_> = labels
        .map(|(key, value)| format!("{key}={}", value.text("")))
        .collect();
    labels.join(",")
}

fn laggards(pods: &[Pod], daemon_set: &str, nodes: &Names, until: Pods) -> Obstacles {
    let mut by_node: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for own in pods.iter().filter(|it| it.belongs_to(daemon_set)) {
        by_node.entry(own.node()).or_default().push(own);
    }
    let obstacle = |node: &String| {
        let pods = by_node
            .get(&Some(node.as_str()))
            .map_or(&[][..], Vec::as_slice);
        let why = match until {
            Pods::Gone if pods.is_empty() => return None,
            Pods::Gone => format!("{daemon_set} still has a pod on {node}; see to kubelet there"),
            Pods::Ready if pods.iter().any(|pod| pod.is_serving()) => return None,
            Pods::Ready => {
                let trouble = pods.first().map_or("no pod", |pod| pod.trouble());
                format!("{daemon_set} is not Ready on {node} ({trouble}); see its log")
            }
        };
        Some((node.clone(), why))
    };
    nodes.iter().filter_map(obstacle).collect()
}
