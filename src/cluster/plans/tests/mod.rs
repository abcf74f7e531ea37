//! The plans and their checks, on snapshots. kube-proxy's objects are kubeadm 1.34's own, from a
//! backup. All others are stand-ins with the fields that the checks read.

mod hazards;
mod ipvs_guard;
mod nftables;
mod owner;
mod remove;
mod restore;
mod switch;

use serde_json::{Value, json};

use super::restore::Choice;
use super::switch::{Goal, Switch};
use super::{Names, Plan, Request, Step};
use crate::cluster::checks::Findings;
use crate::cluster::checks::replacement::tests::objects::{config_map, merged, object};
use crate::cluster::checks::replacement::tests::{Said, found};
use crate::cluster::objects::backup::Backup;
use crate::cluster::objects::rollout::SWITCH;
use crate::cluster::objects::{ApiKind, NODE, Object, ObjectRef, kubeadm};
use crate::cluster::preflight::{self, Dependants};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::proxy_config::{Overrides, ProxyConfig};

const BACKUP: &str = include_str!("../../../../tests/fixtures/cluster/backup-1.yml");
const NODES: [&str; 3] = ["node1", "node2", "node3"];

/// Three Ready Nodes, with kube-proxy in iptables mode.
fn stock() -> Snapshot {
    let mut cluster = Snapshot::new("v1.34.3".into());
    let saved = Backup::read(Some(&crate::yaml::parse(BACKUP).unwrap())).unwrap();
    for target in kubeadm::addon() {
        cluster.insert(target.clone(), saved.get(&target).unwrap().clone());
    }
    let cluster = NODES
        .iter()
        .fold(cluster, |it, name| it.with(NODE, node(name, json!({}))));
    cluster.with_kubeadm("")
}

fn node(name: &str, more: Value) -> Value {
    let address = format!("192.168.77.1{}", &name[name.len() - 1..]);
    let usual = json!({
        "metadata": {"labels": {"kubernetes.io/os": "linux"}},
        "status": {
            "addresses": [{"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    });
    object(NODE, "", name, merged(usual, more))
}

impl Snapshot {
    fn with(mut self, kind: ApiKind, object: Value) -> Self {
        self.put(kind, &object);
        self
    }

    fn with_kubeadm(self, lines: &str) -> Self {
        let text = format!("apiVersion: kubeadm.k8s.io/v1beta4\nproxy: {{}}\n{lines}");
        let settings = config_map("kubeadm-config", json!({"ClusterConfiguration": text}));
        self.with(kubeadm::settings().kind, settings)
    }

    fn patched(mut self, target: ObjectRef, patch: Value) -> Self {
        let object = merged(self.get(&target).unwrap().clone(), patch);
        self.insert(target, object);
        self
    }

    fn with_pod_spec(self, patch: Value) -> Self {
        self.patched(
            kubeadm::daemon_set(),
            json!({"spec": {"template": {"spec": patch}}}),
        )
    }

    fn with_container(self, patch: Value) -> Self {
        let own = self
            .daemon_set()
            .unwrap()
            .at("/spec/template/spec/containers/0");
        let container = merged(own.clone(), patch);
        self.with_pod_spec(json!({"containers": [container]}))
    }

    fn without(mut self, target: ObjectRef) -> Self {
        self.remove(&target);
        self
    }

    /// As the API server would have it after the steps. No pod starts or ends.
    #[track_caller]
    fn after(mut self, plan: Plan) -> Self {
        said(&plan).passes();
        let mark = |mut cluster: Self, name: &str, patch: Value| {
            let mut node = cluster.node(name).unwrap().clone();
            for (key, value) in patch.entries("/metadata/labels") {
                node.metadata.labels.remove(key);
                node.metadata
                    .labels
                    .extend(value.as_str().map(|text| (key.clone(), text.into())));
            }
            cluster.add_nodes([node]);
            cluster
        };
        for step in plan.steps {
            match step {
                Step::Write { target, change, .. } => {
                    let object = change(self.get(&target).cloned()).unwrap();
                    self.insert(target, object);
                }
                Step::Delete(target) => self.remove(&target),
                Step::Mark {
                    node,
                    rollout,
                    progress,
                } => self = mark(self, &node, rollout.mark(progress)),
                Step::Swap { nodes, then, .. } => {
                    self = nodes
                        .iter()
                        .fold(self, |it, node| mark(it, node, SWITCH.mark(then)));
                }
                _ => {}
            }
        }
        self
    }

    fn config(&self, target: ObjectRef) -> ProxyConfig {
        ProxyConfig::in_config_map(self.get(&target).unwrap()).unwrap()
    }
}

/// No replacement runs in these clusters, and its check has tests of its own.
fn request<'a>(nodes: Option<&[&'a str]>, skipped: &[&'a str]) -> Request<'a> {
    Request {
        nodes: nodes.map(<[_]>::to_vec),
        finished: true,
        skip_checks: [&["replacement"], skipped].concat(),
        wait: true,
        within: None,
        backup: true,
    }
}

fn removal(cluster: &Snapshot) -> Plan {
    let mut plan = super::remove::plan(cluster, &request(None, &[])).unwrap();
    preflight::removal(cluster, &Dependants::default(), &["replacement"], &mut plan);
    plan
}

fn removed(cluster: Snapshot) -> Snapshot {
    let plan = removal(&cluster);
    cluster.after(plan)
}

fn restoral(cluster: &Snapshot, choice: Choice) -> Plan {
    super::restore::plan(cluster, &request(None, &[]), &choice, Names::new()).unwrap()
}

fn goal(mode: Mode, overrides: Value) -> Goal {
    let overrides = Overrides::new(overrides).unwrap();
    Goal { mode, overrides }
}

fn switch_of(cluster: &Snapshot, nodes: Option<&[&str]>, goal: impl Into<Goal>) -> Plan {
    let goal = goal.into();
    let mut plan = super::switch::plan(cluster, &request(nodes, &[]), goal.clone()).unwrap();
    if let Some(switch) = Switch::to(goal, cluster, &mut Findings::default()).unwrap() {
        preflight::switch(cluster, &switch, &mut plan);
    }
    plan
}

fn switch(cluster: &Snapshot, goal: impl Into<Goal>) -> Plan {
    switch_of(cluster, None, goal)
}

fn switched(cluster: Snapshot, nodes: Option<&[&str]>, goal: impl Into<Goal>) -> Snapshot {
    let plan = switch_of(&cluster, nodes, goal);
    cluster.after(plan)
}

fn said(plan: &Plan) -> Said {
    found(|it| it.extend(plan.findings.clone()))
}

fn diff(plan: &Plan) -> Vec<String> {
    plan.steps.iter().filter_map(Step::describe).collect()
}

#[test]
fn a_stock_cluster_gets_no_refusal_and_no_warning() {
    let cluster = stock();
    let plans = [
        removal(&cluster),
        switch(&cluster, Mode::Ipvs),
        switch(&cluster, Mode::Nftables),
        restoral(&removed(stock()), Choice::default()),
    ];
    for plan in plans {
        assert_eq!(plan.findings, Findings::default());
        assert!(!plan.steps.is_empty());
    }
}
