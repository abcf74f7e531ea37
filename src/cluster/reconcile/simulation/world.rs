//! A stand-in for the DaemonSet controller, kubelet and the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::objects::rollout::{INTERIM, REMOVAL, Rollout, SWITCH};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{
    CONFIG_MAP, DAEMON_SET, KUBE_PROXY, NODE, Node, Object, ObjectRef, kubeadm,
};
use crate::cluster::snapshot;
use crate::ownership::Mode;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Progress;

/// The replacement's DaemonSet.
pub const AGENT: &str = "kube-router";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pod {
    pub daemon_set: &'static str,
    pub mode: Mode,
    /// It is Ready, and writes no rules.
    pub hangs: bool,
}

#[derive(Debug, Default)]
pub struct Machine {
    pub boot_id: String,
    pub address: Option<IpAddr>,
    pub unreachable: bool,
    pub replacement_works: bool,
    pub next_pod_hangs: bool,
    /// Its kubelet starts and ends no pod.
    pub is_stuck: bool,
    pub pod: Option<Pod>,
    pub rules: BTreeSet<Mode>,
    /// A task was killed while it had taken the old rules out of the packets' path.
    pub is_detached: bool,
    /// A disruption budget keeps its pods from being evicted.
    pub holds_up_a_drain: bool,
    pub is_drained: bool,
    pub has_stale_agent: bool,
}

impl Machine {
    pub fn has_services(&self) -> bool {
        self.replacement_works || self.pod.is_some_and(|it| !it.hangs)
    }

    /// Also through the rules of a kube-proxy that has ended.
    pub fn answers(&self) -> bool {
        self.has_services() || !self.rules.is_empty() && !self.is_detached
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kubelet {
    Ready,
    Down,
}

#[derive(PartialEq)]
pub enum Replacement {
    Works,
    Broken,
}

impl Replacement {
    /// A switch must do without one.
    pub fn beside(operation: Operation) -> Self {
        match operation {
            Operation::Switch => Self::Broken,
            _ => Self::Works,
        }
    }
}

/// How the API server fails the host that is calling.
#[derive(Default)]
pub struct ApiFaults {
    /// How many more requests it answers.
    pub requests_left: Option<u32>,
    /// It answers each change of a Node with 500.
    pub refuses_patches: bool,
}

#[derive(Default)]
pub struct World {
    pub objects: BTreeMap<ObjectRef, Value>,
    pub machines: BTreeMap<String, Machine>,
    pub lease: Option<Value>,
    pub now: i64,
    pub release: &'static str,
    pub api: ApiFaults,
    /// A webhook refuses every change of this Node.
    pub guarded: Option<String>,
    /// While a call runs: the only nodes whose pods it may end.
    pub batch: Option<Vec<String>>,
    /// The first guarantee that did not hold.
    pub violation: Option<String>,
    /// Stands for a bug in `Progress::after`.
    pub broken_transition: Option<(Progress, Progress)>,
}

pub fn daemon_set(release: &str) -> Value {
    let container = json!({"name": KUBE_PROXY, "image": format!("kube-proxy:{release}"), 
        "command": ["kube-proxy", "--config=/var/lib/kube-proxy/config.conf"],
        "volumeMounts": [{"name": KUBE_PROXY, "mountPath": "/var/lib/kube-proxy"}]});
    let volume = json!({"name": KUBE_PROXY, "configMap": {"name": KUBE_PROXY}});
    let template = json!({"spec": {"containers": [container], "volumes": [volume]}});
    object(
        &kubeadm::daemon_set(),
        json!({"spec": {"updateStrategy": {}, "template": template}}),
    )
}

pub fn object(target: &ObjectRef, mut fields: Value) -> Value {
    fields["apiVersion"] = target.kind.api_version.into();
    fields["kind"] = target.kind.name.into();
    fields["metadata"]["name"] = target.name.as_str().into();
    if let Some(namespace) = &target.namespace {
        fields["metadata"]["namespace"] = namespace.as_str().into();
    }
    fields
}

impl World {
    pub fn new() -> Self {
        Self::running("v1.34.3", Mode::Iptables)
    }

    pub fn running(release: &'static str, mode: Mode) -> Self {
        let config = json!({"data": {"config.conf": format!("kind: KubeProxyConfiguration\nmode: {mode}\n")}});
        let service = json!({"spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 443}]}});
        let template = json!({"spec": {"containers": [{"name": AGENT, "args": ["--master=https://192.0.2.1:6443"]}]}});
        let agent =
            json!({"spec": {"template": template}, "status": {"desiredNumberScheduled": 1}});
        let mut world = Self {
            now: 1,
            release,
            ..Self::default()
        };
        for (target, fields) in [
            (kubeadm::config_map(), config),
            (kubeadm::daemon_set(), daemon_set(release)),
            (snapshot::api_service(), service),
            (DAEMON_SET.in_system(AGENT), agent),
        ] {
            world
                .objects
                .insert(target.clone(), object(&target, fields));
        }
        world
    }

    pub fn join(&mut self, name: &str, replacement: Replacement) {
        let target = NODE.named(name);
        self.now += 1;
        let (boot_id, address) = (
            self.now.to_string(),
            IpAddr::from((self.now as u32).to_be_bytes()),
        );
        let addresses = json!([{"type": "InternalIP", "address": address}]);
        let status = json!({"status": {"addresses": addresses, "nodeInfo": {"bootID": boot_id}}});
        self.objects.insert(target.clone(), object(&target, status));
        self.machines.insert(
            name.into(),
            Machine {
                boot_id,
                address: Some(address),
                replacement_works: replacement == Replacement::Works,
                has_stale_agent: true,
                ..Machine::default()
            },
        );
        self.set_kubelet(name, Kubelet::Ready);
    }

    pub fn leave(&mut self, name: &str) {
        self.objects.remove(&NODE.named(name));
        self.machines.remove(name);
    }

    pub fn set_kubelet(&mut self, name: &str, kubelet: Kubelet) {
        let condition = json!({"type": "Ready", "status": if kubelet == Kubelet::Ready { "True" } else { "Unknown" }});
        self.patch(name, &json!({"status": {"conditions": [condition]}}));
        self.reconcile();
    }

    pub fn node(&self, name: &str) -> Node {
        let found = self.objects.get(&NODE.named(name));
        found.map_or_else(Node::default, |it| Node::deserialize(it).unwrap())
    }

    pub fn progress(&self, rollout: Rollout, name: &str) -> Progress {
        let daemon_set = self.objects.get(&kubeadm::daemon_set());
        rollout.progress(&self.node(name), daemon_set)
    }

    pub fn is_half_done(&self, name: &str) -> bool {
        let mut rollouts = [REMOVAL, SWITCH].into_iter();
        rollouts.any(|it| self.progress(it, name).is_half_done())
    }

    pub fn mode_in(&self, config_map: &str) -> Option<Mode> {
        let found = self.objects.get(&CONFIG_MAP.in_system(config_map))?;
        let mut lines = found["data"]["config.conf"].as_str()?.lines();
        Mode::named(lines.find_map(|it| it.strip_prefix("mode: "))?)
    }

    pub fn require(&mut self, holds: bool, guarantee: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(guarantee());
        }
    }

    /// Starts and ends pods. A kill can come at any such moment, so each must be safe.
    pub fn reconcile(&mut self) {
        for name in Vec::from_iter(self.machines.keys().cloned()) {
            let node = self.node(&name);
            if !node.is_ready() || self.machines[&name].is_stuck {
                continue;
            }
            let wants = |own: &&str| {
                self.objects
                    .get(&DAEMON_SET.in_system(own))
                    .is_some_and(|it| runs_on(it, &node))
            };
            let wanted = Vec::from_iter([KUBE_PROXY, INTERIM].into_iter().filter(wants));
            let start = wanted.first().and_then(|it| Some((*it, self.mode_in(it)?)));
            let machine = self.machines.get_mut(&name).expect("listed");
            let ended = machine.pod.take_if(|it| !wanted.contains(&it.daemon_set));
            if let (None, Some((daemon_set, mode))) = (machine.pod, start) {
                let hangs = std::mem::take(&mut machine.next_pod_hangs);
                machine.rules.extend((!hangs).then_some(mode));
                machine.pod = Some(Pod {
                    daemon_set,
                    mode,
                    hangs,
                });
            }
            let is_known = machine.has_services() || self.is_half_done(&name);
            self.require(is_known, || {
                format!("{name} has no Services, and no label says so")
            });
            let is_in_batch = self.batch.as_ref().is_none_or(|it| it.contains(&name));
            self.require(ended.is_none() || is_in_batch, || {
                format!("{name} is outside the batch, and has lost its pod")
            });
            self.require(wanted.len() < 2, || format!("{name} has two kube-proxies"));
        }
    }

    pub fn patch(&mut self, node: &str, patch: &Value) {
        fn merge(object: &mut Value, patch: &Value) {
            for (key, value) in patch.entries("") {
                match value {
                    Value::Object(_) => merge(&mut object[key], value),
                    Value::Null => drop(object.as_object_mut().map(|it| it.remove(key))),
                    _ => object[key] = value.clone(),
                }
            }
        }
        if let Some(node) = self.objects.get_mut(&NODE.named(node)) {
            merge(node, patch);
        }
    }
}
