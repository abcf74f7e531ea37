//! What the checks read of the programs that run beside kube-proxy.

use anyhow::Result;

use super::{all, one};
use crate::cluster::api::{Api, Forbidden};
use crate::cluster::checks::hazards::{balancers, dns, monitoring, nftables};
use crate::cluster::checks::replacement;
use crate::cluster::objects::{ApiKind, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, Object, POD, SERVICE};
use crate::cluster::snapshot::Snapshot;

/// Adds the network plugins' agents, wherever they live, with their pods and settings, and the
/// Services that they must serve.
pub fn replacements(api: &Api, cluster: &mut Snapshot) -> Result<()> {
    all(api, cluster, DAEMON_SET, None)?;
    let agents: Vec<_> = replacement::agents(cluster)
        .map(|agent| (agent.product, agent.daemon_set.namespace().to_owned()))
        .collect();
    for (product, namespace) in &agents {
        all(api, cluster, POD, Some(namespace))?;
        all(api, cluster, DEPLOYMENT, Some(namespace))?;
        for kind in product.settings {
            all(api, cluster, *kind, None)?;
        }
    }
    let wanted: Vec<_> = replacement::agents(cluster)
        .flat_map(|agent| agent.config_maps())
        .collect();
    for target in wanted {
        let outcome = one(api, cluster, target);
        unless_forbidden(cluster, CONFIG_MAP, outcome)?;
    }
    let wanted: Vec<_> = replacement::agents(cluster)
        .flat_map(|agent| (agent.product.optional_kinds)(&agent))
        .collect();
    for kind in wanted.into_iter().chain(agents.first().map(|_| SERVICE)) {
        all_if_allowed(api, cluster, kind)?;
    }
    Ok(())
}

/// Adds what `checks::hazards` reads.
pub fn hazards(api: &Api, cluster: &mut Snapshot) -> Result<()> {
    for kind in [
        DAEMON_SET,
        SERVICE,
        monitoring::POD_MONITOR,
        nftables::SERVICE_CIDR,
    ] {
        all_if_allowed(api, cluster, kind)?;
    }
    // Only those with settings of their own kinds judge a change by more than their DaemonSet.
    let kind = replacement::agents(cluster).find_map(|it| it.product.settings.first());
    if let Some(kind) = kind {
        let outcome = replacements(api, cluster);
        unless_forbidden(cluster, *kind, outcome)?;
    }
    if balancers::has_metallb(cluster) {
        all_if_allowed(api, cluster, balancers::LAYER_2)?;
        all_if_allowed(api, cluster, balancers::BGP)?;
    }
    if dns::has_cache(cluster) {
        all_if_allowed(api, cluster, dns::REDIRECT)?;
    }
    Ok(())
}

fn all_if_allowed(api: &Api, cluster: &mut Snapshot, kind: ApiKind) -> Result<()> {
    let outcome = all(api, cluster, kind, None);
    unless_forbidden(cluster, kind, outcome)
}

/// A user who may not read something is told what was not checked. Any other failure is one.
fn unless_forbidden(cluster: &mut Snapshot, kind: ApiKind, outcome: Result<()>) -> Result<()> {
    if outcome.as_ref().is_err_and(|it| it.is::<Forbidden>()) {
        cluster.forbidden.insert(kind);
        return Ok(());
    }
    outcome
}
