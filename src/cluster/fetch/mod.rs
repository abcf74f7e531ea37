//! Filling a snapshot from the API server.

mod neighbours;

use anyhow::Result;
use serde_json::Value;

use super::api::{Api, Query};
use super::objects::{
    ApiKind, DAEMON_SET, DEPLOYMENT, NAMESPACE, NODE, ObjectRef, POD, Pod, SERVICE, STATEFUL_SET,
    Service, backup, kubeadm, rollout, scheduling,
};
use super::plans::Names;
use super::snapshot::{self, Snapshot};
pub use neighbours::{hazards, replacements};

/// Up to this many nodes are asked about one by one. An API server without a cache goes through all
/// pods for each such request, so for more, one list is the lesser load.
const SMALL_BATCH: usize = 32;

/// The least that the caller needs. It may get more: `Snapshot::batch` tells.
pub enum Scope {
    Cluster,
    /// These Nodes, and their pods.
    Batch(Names),
    /// Also the names and labels of the other Nodes, and the pods that no DaemonSet made.
    BatchAndLabels(Names),
}

/// kube-proxy's objects, the Nodes, and the workloads of kube-system.
pub fn snapshot(api: &Api, scope: &Scope) -> Result<Snapshot> {
    let mut cluster = Snapshot::new(api.version()?);
    let others = [
        kubeadm::settings(),
        backup::target(),
        rollout::interim_config_map(),
        rollout::interim_daemon_set(),
    ];
    for target in kubeadm::addon().chain(others) {
        one(api, &mut cluster, target)?;
    }
    cluster.add_services(api.get::<Service>(&snapshot::api_service())?);
    cluster.batch = scope.narrowed(cluster.daemon_set()).cloned();
    let nodes = |query: &Query| api.list(&NODE.collection(None), query);
    if let Some(batch) = cluster.batch.clone() {
        if matches!(scope, Scope::BatchAndLabels(_)) {
            cluster.add_nodes(nodes(&Query {
                only_metadata: true,
                ..Query::default()
            })?);
            // The DaemonSet controller gives that label to every pod that it makes.
            let loose = Some("!pod-template-generation");
            cluster.add_pods(pods(api, Some(NAMESPACE), loose, None)?);
        }
        // As lists of one, so that they need the same permission as all.
        for name in &batch {
            cluster.add_nodes(nodes(&Query {
                field: Some(("metadata.name", name)),
                ..Query::default()
            })?);
        }
    } else {
        cluster.add_nodes(nodes(&Query::default())?);
    }
    for kind in [POD, DAEMON_SET, DEPLOYMENT, STATEFUL_SET] {
        all(api, &mut cluster, kind, Some(NAMESPACE))?;
    }
    Ok(cluster)
}

/// What is `None` leaves out no pod.
pub fn pods(
    api: &Api,
    namespace: Option<&str>,
    labels: Option<&str>,
    nodes: Option<&Names>,
) -> Result<Vec<Pod>> {
    let path = POD.collection(namespace);
    let is_there =
        |pod: &Pod| nodes.is_none_or(|all| pod.node().is_some_and(|own| all.contains(own)));
    let list = |node: Option<&String>| {
        let query = Query {
            labels,
            field: node.map(|name| ("spec.nodeName", &**name)),
            ..Query::default()
        };
        api.select(&path, &query, |pod| is_there(&pod).then(|| pod.slimmed()))
    };
    let Some(batch) = nodes.filter(|it| it.len() <= SMALL_BATCH) else {
        return list(None);
    };
    let mut found = Vec::new();
    for node in batch {
        found.extend(list(Some(node))?);
    }
    Ok(found)
}

impl Scope {
    /// The batch, if that is enough to go by.
    pub fn narrowed(&self, daemon_set: Option<&Value>) -> Option<&Names> {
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

fn one(api: &Api, cluster: &mut Snapshot, target: ObjectRef) -> Result<()> {
    if cluster.get(&target).is_none()
        && let Some(object) = api.get(&target)?
    {
        cluster.insert(target, object);
    }
    Ok(())
}

/// In a namespace, or in the cluster. Several checks may ask for the same.
fn all(api: &Api, cluster: &mut Snapshot, kind: ApiKind, namespace: Option<&str>) -> Result<()> {
    let path = kind.collection(namespace);
    if cluster.listed.contains(&path) {
        return Ok(());
    }
    match kind {
        POD => cluster.add_pods(pods(api, namespace, None, cluster.batch.as_ref())?),
        SERVICE => cluster.add_services(api.list(&path, &Query::default())?),
        _ => {
            for object in api.list(&path, &Query::default())? {
                // An item of a list lacks its kind, which a backup needs.
                if cluster.get(&kind.of(&object)).is_none() {
                    cluster.insert(kind.of(&object), object);
                }
            }
        }
    }
    cluster.listed.insert(path);
    Ok(())
}
