//! What the checks read of the programs that run beside kube-proxy.

use anyhow::Result;

use super::{all, one};
use crate::cluster::api::Api;
use crate::cluster::checks::replacement;
use crate::cluster::objects::{DAEMON_SET, DEPLOYMENT, NAMESPACE, Object, POD, SERVICE};
use crate::cluster::snapshot::Snapshot;

/// Adds the network plugins' agents, wherever they live, with their pods and settings.
pub fn replacements(api: &Api, cluster: &mut Snapshot) -> Result<()> {
    all(api, cluster, DAEMON_SET, "")?;
    let agents: Vec<_> = replacement::agents(cluster)
        .map(|agent| (agent.product, agent.daemon_set.namespace().to_owned()))
        .collect();
    for (product, namespace) in agents {
        if namespace != NAMESPACE {
            all(api, cluster, POD, &namespace)?;
            all(api, cluster, DEPLOYMENT, &namespace)?;
        }
        for kind in product.settings {
            all(api, cluster, *kind, "")?;
        }
    }
    let wanted: Vec<_> = replacement::agents(cluster)
        .flat_map(|agent| agent.config_maps())
        .collect();
    wanted
        .into_iter()
        .try_for_each(|target| one(api, cluster, target))
}

/// Adds what `checks::hazards` reads.
pub fn hazards(api: &Api, cluster: &mut Snapshot) -> Result<()> {
    all(api, cluster, SERVICE, NAMESPACE)
}
