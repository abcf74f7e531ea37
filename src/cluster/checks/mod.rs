//! The checks that come before any change. Each is a pure function of the snapshot.

pub mod config_source;
pub mod conntrack_limit;
pub mod dependents;
mod dns_cache;
pub mod hazards;
pub mod owner;
mod program;
pub mod replacement;
pub mod scheduling;
mod shared_addresses;
pub mod version;

use super::objects::ApiKind;
use super::snapshot::Snapshot;
pub use crate::rollout::check::{Check, Findings};
pub use crate::rollout::some_of;

fn warn_if_forbidden(cluster: &Snapshot, kind: ApiKind, unchecked: &str, findings: &mut Findings) {
    if cluster.forbidden.contains(&kind) {
        findings.warn(format!(
            "the kubeconfig's user may not read all {}, so it was not checked {unchecked}",
            kind.plural
        ));
    }
}
