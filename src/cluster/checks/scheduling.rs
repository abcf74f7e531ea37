//! Whether a kube-proxy pod that ends could be made again, for the new mode or for a rollback.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Check, Findings, some_of};
use crate::cluster::objects::rollout::{INTERIM, REMOVAL, SWITCH};
use crate::cluster::objects::scheduling::runs_on;
use crate::cluster::objects::{KUBE_PROXY, NAMESPACE, Node, Object, Pod};
use crate::cluster::snapshot::Snapshot;

pub fn without_our_edits(daemon_set: &Value) -> Value {
    let mut plain = daemon_set.clone();
    REMOVAL.remove_affinity(&mut plain);
    SWITCH.remove_affinity(&mut plain);
    plain
}

/// A NoSchedule taint spares the pod that runs, and keeps out its successor.
pub fn check(cluster: &Snapshot, nodes: &[&Node], findings: &mut Findings) {
    let Some(daemon_set) = cluster.daemon_set().map(without_our_edits) else {
        return;
    };
    let pods = cluster.pods_of(KUBE_PROXY).chain(cluster.pods_of(INTERIM));
    let staying = pods.filter(|it| !it.is_ending());
    let running: BTreeSet<_> = staying.filter_map(Pod::node).collect();
    let is_stranded = |node: &&&Node| running.contains(node.name()) && !runs_on(&daemon_set, node);
    let stranded = some_of(nodes.iter().filter(is_stranded).map(|it| it.name()));
    if !stranded.is_empty() {
        findings.refuse(
            Check::Scheduling,
            format!(
                "kube-proxy runs on {stranded}, but a taint there would keep out a new pod, even that of a rollback"
            ),
            "Give kube-proxy's DaemonSet a toleration for it",
        );
    }
}

/// As the DaemonSet controller would send it.
pub fn pod_of(daemon_set: &Value) -> Value {
    let template = daemon_set.at("/spec/template");
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]});
    pod["metadata"] = json!({
        "generateName": "kube-proxy-",
        "namespace": NAMESPACE,
        "labels": template.at("/metadata/labels"),
        "annotations": template.at("/metadata/annotations"),
        "ownerReferences": [{
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "name": KUBE_PROXY,
            "uid": daemon_set.at("/metadata/uid"),
            "controller": true,
        }],
    });
    pod
}

/// From the API server's answer to a dry run. A full quota has room once the old pod has ended.
pub fn check_admission(objection: Option<String>, findings: &mut Findings) {
    if let Some(objection) = objection.filter(|it| !it.contains("exceeded quota")) {
        findings.refuse(
            Check::Scheduling,
            format!("the API server would not admit a new pod of kube-proxy: {objection}"),
            "Fix that first",
        );
    }
}
