//! Filling a snapshot from the API server. Of Nodes, pods and Services it holds only the fields
//! that `nodes`, `pods` and `services` name.

mod neighbours;
mod nodes;
pub mod pods;
mod services;

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;

use super::api::Api;
use super::objects::{
    DAEMON_SET, DEPLOYMENT, Kind, NAMESPACE, NODE, Object, POD, SERVICE, STATEFUL_SET, Target,
    backup, kubeadm, rollout, scheduling,
};
use super::snapshot::{self, Snapshot};
pub use neighbours::{hazards, replacements};

/// Up to this many nodes are asked about one by one. An API server without a cache goes through all
/// pods for each such request, so for more, one list is the lesser load.
const SMALL_BATCH: usize = 32;

/// The least that the caller needs. It may get more: `Snapshot::batch` tells.
pub enum Scope {
    Cluster,
    /// These Nodes, and their pods.
    Batch(BTreeSet<String>),
    /// Also the names and labels of the other Nodes, and the pods that no DaemonSet made.
    BatchAndLabels(BTreeSet<String>),
}

/// kube-proxy's objects, the Nodes, and the workloads of kube-system.
pub fn snapshot(api: &Api, scope: &Scope) -> Result<Snapshot> {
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
    cluster.batch = scope.narrowed(cluster.daemon_set()).cloned();
    if let Some(batch) = &cluster.batch {
        let named = nodes::named(api, batch)?;
        insert(&mut cluster, NODE, named);
        if matches!(scope, Scope::BatchAndLabels(_)) {
            insert(&mut cluster, NODE, nodes::labels(api)?);
            insert(&mut cluster, POD, pods::loose(api)?);
        }
    } else {
        insert(&mut cluster, NODE, nodes::all(api)?);
    }
    for kind in [POD, DAEMON_SET, DEPLOYMENT, STATEFUL_SET] {
        all(api, &mut cluster, kind, NAMESPACE)?;
    }
    Ok(cluster)
}

impl Scope {
    /// The batch, if that is enough to go by.
    pub fn narrowed(&self, daemon_set: Option<&Value>) -> Option<&BTreeSet<String>> {
        let is_rolling = |it| rollout::REMOVAL.has_affinity(it) || rollout::SWITCH.has_affinity(it);
        let batch = match self {
            // A rollout's first batch takes an earlier one's labels off all Nodes.
            Self::Batch(batch) if daemon_set.is_none_or(is_rolling) => batch,
            // Otherwise labels do not tell where kube-proxy runs.
            Self::BatchAndLabels(batch) if daemon_set.is_some_and(scheduling::tolerates_all) => {
                batch
            }
            _ => return None,
        };
        (1..=SMALL_BATCH).contains(&batch.len()).then_some(batch)
    }
}

fn one(api: &Api, cluster: &mut Snapshot, target: Target) -> Result<()> {
    if cluster.get(&target).is_none()
        && let Some(object) = api.get(&target)?
    {
        cluster.insert(target, object);
    }
    Ok(())
}

/// In a namespace, or with an empty one, in the cluster. Several checks may ask for the same.
fn all(api: &Api, cluster: &mut Snapshot, kind: Kind, namespace: &str) -> Result<()> {
    let path = kind.collection(namespace);
    if !cluster.listed.contains(&path) {
        let found = match kind {
            POD => pods::for_snapshot(api, namespace, cluster.batch.as_ref())?,
            SERVICE => services::all(api)?,
            _ => api.list(&path, &[], |_| {})?,
        };
        insert(cluster, kind, found);
        cluster.listed.insert(path);
    }
    Ok(())
}

/// What the snapshot has already is whole, and stays.
fn insert(cluster: &mut Snapshot, kind: Kind, objects: Vec<Value>) {
    for object in objects {
        let target = kind.at(object.namespace(), object.name());
        if cluster.get(&target).is_none() {
            cluster.insert(target, object);
        }
    }
}

/// Of the list at `pointer`, if there is one.
fn retain(object: &mut Value, pointer: &str, wanted: impl Fn(&Value) -> bool) {
    if let Some(Value::Array(items)) = object.pointer_mut(pointer) {
        items.retain(wanted);
        items.shrink_to_fit();
    }
}

/// A field selector. A Node's name may come from an inventory, and hold any character.
fn equals(field: &str, value: &str) -> String {
    let escaped = value
        .replace('\\', r"\\")
        .replace(',', r"\,")
        .replace('=', r"\=");
    format!("{field}={escaped}")
}
