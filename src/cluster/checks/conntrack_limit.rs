//! For `kube_proxy_remove` alone. A rollout asks each node, which also knows its files for the boot.

use super::{Check, Findings};
use crate::proxy_config::ProxyConfig;
use crate::proxy_config::conntrack_limit::{ConntrackLimit, REMEDY, SYSCTL};

pub fn check(config: &ProxyConfig, findings: &mut Findings) {
    if ConntrackLimit::in_config(config).is_raised() {
        findings.refuse(
            Check::ConntrackLimit,
            format!(
                "kube-proxy's config raises {SYSCTL}, so without it the conntrack table can be \
                 smaller after the next boot, and drop connections"
            ),
            format!("Set it at boot on each node, and then skip this check: {REMEDY}"),
        );
    }
}
