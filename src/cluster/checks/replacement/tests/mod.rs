//! The checks on snapshots. The objects are stand-ins with the names and fields of the products'
//! published charts and manifests.

mod changes;
mod cilium_clients;
pub mod objects;
mod routes;
mod services;
mod settings;

use serde_json::{Value, json};

use super::{calico, cilium, workloads};
use crate::cluster::checks::Findings;
use crate::cluster::objects::{
    ApiKind, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, NODE, Node, Object, POD, SERVICE,
};
use crate::cluster::snapshot::Snapshot;
use objects::{config_map, object, service, workload};

const KINDS: [ApiKind; 11] = [
    CONFIG_MAP,
    DAEMON_SET,
    DEPLOYMENT,
    NODE,
    SERVICE,
    calico::FELIX,
    calico::FELIX_V3,
    calico::INSTALLATION,
    cilium::NODE_CONFIGS[0],
    workloads::RUNTIME_CLASS,
    workloads::WEBHOOKS,
];
const NODES: [&str; 3] = ["node1", "node2", "node3"];
const STARTED: &str = "2026-01-01T12:00:00Z";

/// Three nodes with kube-proxy in iptables mode, and Ready pods for each DaemonSet. A given object
/// replaces an earlier one of its name.
fn cluster(objects: impl IntoIterator<Item = Value>) -> Snapshot {
    let usual = [
        proxy_config("iptables"),
        workload(
            DAEMON_SET,
            "kube-proxy",
            json!({"name": "kube-proxy"}),
            json!({}),
        ),
        service("kubernetes", json!({"clusterIP": "10.96.0.1"})),
        service("dns", json!({"clusterIP": "10.96.0.10"})),
    ];
    let nodes = NODES.map(|name| node(name, json!({})));
    let mut cluster = Snapshot::new("v1.34.3".into());
    for given in usual.into_iter().chain(nodes).chain(objects) {
        let is_its =
            |kind: &&ApiKind| given["kind"] == kind.name && given["apiVersion"] == kind.api_version;
        let kind = *KINDS.iter().find(is_its).unwrap();
        for node in NODES.iter().filter(|_| kind == DAEMON_SET) {
            let name = format!("{}-{node}", given.name());
            let owner = json!({"kind": "DaemonSet", "name": given.name(), "controller": true});
            let pod = json!({
                "metadata": {"name": name, "namespace": given.namespace(), "ownerReferences": [owner]},
                "spec": {"nodeName": node},
                "status": {"startTime": STARTED, "conditions": [{"type": "Ready", "status": "True"}]},
            });
            cluster.put(POD, &pod);
        }
        cluster.put(kind, &given);
    }
    cluster
}

fn proxy_config(mode: &str) -> Value {
    let text = format!("kind: KubeProxyConfiguration\nmode: {mode}\n");
    config_map("kube-proxy", json!({"config.conf": text}))
}

fn node(name: &str, mut labels: Value) -> Value {
    labels["kubernetes.io/os"] = "linux".into();
    labels["kubernetes.io/hostname"] = name.into();
    let address = format!("192.168.77.1{}", &name[4..]);
    let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
    object(
        NODE,
        "",
        name,
        json!({"metadata": {"labels": labels}, "status": status}),
    )
}

fn nodes(cluster: &Snapshot) -> Vec<&Node> {
    cluster.nodes().collect()
}

pub fn found(check: impl FnOnce(&mut Findings)) -> Said {
    let mut findings = Findings::default();
    check(&mut findings);
    Said {
        refusals: findings.refusals.iter().map(ToString::to_string).collect(),
        warnings: findings.warnings,
    }
}

/// What the check `replacement` says of all nodes.
fn checked(objects: impl IntoIterator<Item = Value>) -> Said {
    let cluster = cluster(objects);
    found(|it| super::check(&cluster, &nodes(&cluster), it))
}

fn with(mut objects: Vec<Value>, more: impl IntoIterator<Item = Value>) -> Vec<Value> {
    objects.extend(more);
    objects
}

#[derive(Debug)]
pub struct Said {
    refusals: Vec<String>,
    warnings: Vec<String>,
}

impl Said {
    #[track_caller]
    pub fn passes(&self) -> &Self {
        assert!(self.refusals.is_empty(), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn refuses(&self, phrase: &str) -> &Self {
        let has_it = self.refusals.iter().any(|it| it.contains(phrase));
        assert!(has_it, "no refusal with {phrase:?}: {self:#?}");
        self
    }

    #[track_caller]
    pub fn warns(&self, phrase: &str) -> &Self {
        let has_it = self.warnings.iter().any(|it| it.contains(phrase));
        assert!(has_it, "no warning with {phrase:?}: {self:#?}");
        self
    }

    #[track_caller]
    pub fn omits(&self, phrase: &str) -> &Self {
        let mut all = self.refusals.iter().chain(&self.warnings);
        assert!(
            all.all(|it| !it.contains(phrase)),
            "{phrase:?} is in {self:#?}"
        );
        self
    }
}
