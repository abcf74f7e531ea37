//! What else in the cluster would break, or behave differently, after the change.

use super::Findings;
use crate::cluster::objects::{KUBE_PROXY, NAMESPACE, Object, SERVICE};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;

/// `to` is the new mode, or `None` for a removal.
pub fn check(cluster: &Snapshot, to: Option<Mode>, findings: &mut Findings) {
    for service in cluster.all_in(SERVICE, NAMESPACE) {
        if to.is_none() && service.text("/spec/selector/k8s-app") == KUBE_PROXY {
            let service = SERVICE.in_system(service.name());
            findings.warn(format!("{service} selects kube-proxy's pods"));
        }
    }
}
