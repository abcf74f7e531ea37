//! The time in a switch when `kube-ipvs0` and another mode's rules are both on the node.
//!
//! The device gives a connection from the host the Service's address as its source. If the other
//! mode translates it, no answer comes back without a masquerade, and that mode has none unless it
//! knows the pods' range.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use super::remains::{self, Remains};
use crate::kernel::link::Links;
use crate::model::Frontend;
use crate::node::observe::look;
use crate::node::retry::while_busy;
use crate::ownership::plan::Scope;
use crate::ownership::{Mode, Policy, catalog};

/// Call before the new mode starts. The purge of the old mode removes what this adds.
pub fn masquerade_the_host(new: Mode, patience: Duration) -> Result<()> {
    if new != Mode::Ipvs && Links::open()?.find(catalog::IPVS_LINK)?.is_none() {
        return Ok(());
    }
    let (seen, plan) = while_busy(patience, || look(&Policy::default(), Scope::Both))?;
    let address = |frontend: &Frontend| match frontend {
        Frontend::Portal(portal) => Some(portal.address),
        Frontend::NodePort { .. } => None,
    };
    let mut services: BTreeSet<_> = plan.removed_frontends.iter().filter_map(address).collect();
    services.extend(remains::leaving(&plan, &seen.node.addresses));
    services.retain(|it| !plan.still_served.local.contains(*it));
    while_busy(patience, Remains::find)?
        .masquerade_too(services)
        .context("the host's new connections to Services may hang until the old mode is purged")
}
