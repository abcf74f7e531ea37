//! What else in the cluster would break, or behave differently, after the change.

mod addresses;
pub mod balancers;
pub mod dns;
mod flannel;
pub mod monitoring;
pub mod nftables;

use super::{Findings, replacement, warn_if_forbidden};
use crate::cluster::objects::{DAEMON_SET, SERVICE};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use crate::proxy_config::ProxyConfig;

/// `wanted` is kube-proxy's config as a switch leaves it, or `None` for a removal. A change that is
/// already made has no hazards.
pub fn check(cluster: &Snapshot, wanted: Option<&ProxyConfig>, findings: &mut Findings) {
    // Another check reports a configuration that cannot be read.
    let config = cluster.proxy_config().ok().flatten();
    let now = config.as_ref().map(|it| cluster.mode_of(it));
    let to = wanted.map(|it| cluster.mode_of(it));
    let answers_all_arp = |config: &ProxyConfig| {
        cluster.mode_of(config) == Mode::Ipvs && config.setting("/ipvs/strictARP") != true
    };
    replacement::hazards(cluster, now, to, findings);
    if let Some(mode) = to.filter(|_| now != to && [now, to].contains(&Some(Mode::Nftables))) {
        flannel::advise(cluster, mode, findings);
    }
    if wanted.is_some_and(answers_all_arp) && !config.as_ref().is_some_and(answers_all_arp) {
        balancers::check(cluster, findings);
    }
    let (by_services, by_daemon_sets) = match to {
        None if cluster.has_kube_proxy() => {
            monitoring::check(cluster, findings);
            dns::check_removal(cluster, findings);
            (
                "whether monitoring or node-local-dns relies on kube-proxy",
                "whether node-local-dns runs outside kube-system",
            )
        }
        Some(Mode::Ipvs) if now != to => {
            dns::check_ipvs(cluster, findings);
            addresses::check(cluster, findings);
            (
                "whether a Service has the address of a Node, the API server or node-local-dns",
                "whether MetalLB, kube-vip or node-local-dns runs outside kube-system",
            )
        }
        Some(Mode::Nftables) if now != to => return nftables::check(cluster, findings),
        _ => return,
    };
    warn_if_forbidden(cluster, SERVICE, by_services, findings);
    warn_if_forbidden(cluster, DAEMON_SET, by_daemon_sets, findings);
}
