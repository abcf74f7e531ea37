//! Filling a snapshot from the API server.

mod neighbours;
mod services;

use anyhow::Result;
use serde_json::{Value, json};

use super::api::Api;
use super::objects::{
    DAEMON_SET, DEPLOYMENT, Kind, NAMESPACE, NODE, Object, POD, STATEFUL_SET, Target, backup,
    kubeadm, rollout, take,
};
use super::snapshot::{self, Snapshot};
pub use neighbours::{hazards, replacements};

/// kube-proxy's objects, the Nodes, and the workloads of kube-system.
pub fn snapshot(api: &Api) -> Result<Snapshot> {
    let mut cluster = Snapshot::new(api.version()?);
    let others = [
        kubeadm::settings(),
        backup::target(),
        rollout::interim_config_map(),
        rollout::interim_daemon_set(),
        snapshot::api_service(),
    ];
    for target in kubeadm::addon().chain(others) {
        one(api, &mut cluster, target)?;
    }
    all(api, &mut cluster, NODE, "")?;
    for kind in [POD, DAEMON_SET, DEPLOYMENT, STATEFUL_SET] {
        all(api, &mut cluster, kind, NAMESPACE)?;
    }
    Ok(cluster)
}

fn one(api: &Api, cluster: &mut Snapshot, target: Target) -> Result<()> {
    if cluster.get(&target).is_none()
        && let Some(object) = api.get(&target)?
    {
        cluster.insert(target, object);
    }
    Ok(())
}

/// In a namespace, or with an empty one, in the cluster.
fn all(api: &Api, cluster: &mut Snapshot, kind: Kind, namespace: &str) -> Result<()> {
    let slim = if [POD, NODE].contains(&kind) {
        slim
    } else {
        |_: &mut Value| {}
    };
    insert_all(api, cluster, kind, namespace, slim)
}

fn insert_all(
    api: &Api,
    cluster: &mut Snapshot,
    kind: Kind,
    namespace: &str,
    slim: fn(&mut Value),
) -> Result<()> {
    for object in api.list(&kind.collection(namespace), &[], slim)? {
        let target = kind.at(object.namespace(), object.name());
        if cluster.get(&target).is_none() {
            cluster.insert(target, object);
        }
    }
    Ok(())
}

/// Most of the bytes of a large cluster's pods and nodes are in fields that nothing here reads.
/// Of the managed fields, only when the metadata was written matters.
pub fn slim(object: &mut Value) {
    let writers = object.pointer_mut("/metadata/managedFields");
    for writer in writers.and_then(Value::as_array_mut).into_iter().flatten() {
        let metadata = take(writer, "/fieldsV1", "f:metadata");
        *writer = json!({"time": writer["time"], "fieldsV1": {"f:metadata": metadata}});
    }
    take(object, "/status", "images");
    for list in ["/spec/containers", "/spec/initContainers"] {
        let containers = object.pointer_mut(list).and_then(Value::as_array_mut);
        let read = ["name", "image", "command", "args", "env", "envFrom"];
        for fields in containers
            .into_iter()
            .flatten()
            .filter_map(Value::as_object_mut)
        {
            fields.retain(|key, _| read.contains(&key.as_str()));
        }
    }
}
