//! Where a replacement could be that a rehearsal hides along with kube-proxy.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{bypass, ipvs};
use crate::kernel::link::Links;
use crate::kernel::nat::{self, Translation};
use crate::model::{Destination, Family};
use crate::node::carry;
use crate::node::retry::while_busy;
use crate::ownership::catalog;
use crate::rollout::probe::{AddressKind, Target};

const PATIENCE: Duration = Duration::from_secs(10);

pub struct BlindSpots {
    translations: Vec<Translation>,
    in_ipvs: ipvs::Services,
    behind_ipvs: Option<&'static str>,
    kept_local: Vec<IpAddr>,
}

impl BlindSpots {
    pub fn find() -> Result<Self> {
        let mut translations = while_busy(PATIENCE, || nat::translations(may_be_a_replacements))
            .context("cannot read the nat rules")?;
        translations.retain(|it| it.priority >= bypass::PRIORITY);
        let (links, mut behind_ipvs) = (Links::open()?, None);
        // In IPVS mode the host routes nothing to a replacement: each Service address is its own.
        let in_ipvs = (catalog::ROUTER_LINK, "kube-router");
        for (device, product) in [in_ipvs].into_iter().chain(catalog::ROUTING_REPLACEMENTS) {
            behind_ipvs = behind_ipvs.or(links.find(device)?.map(|_| product));
        }
        Ok(Self {
            translations,
            in_ipvs: ipvs::Services::find()?,
            behind_ipvs,
            kept_local: carry::routes_in_the_way()?,
        })
    }

    /// What may serve the target once kube-proxy has gone, though it did not in the rehearsal.
    pub fn hiding(&self, target: &Target) -> Option<String> {
        if let Some(Translation { table, chain, .. }) =
            self.translations.iter().find(|it| may_match(it, target))
        {
            return Some(format!(
                "the chain {chain} of the table {table} may serve {target}, \
                 and cannot be tried apart from kube-proxy's"
            ));
        }
        self.hiding_while_detached(target)
    }

    /// The part of that which also holds while kube-proxy's rules are detached.
    pub fn hiding_while_detached(&self, target: &Target) -> Option<String> {
        if self.kept_local.contains(&target.address.ip()) {
            return Some(format!(
                "until the purge, the host cannot reach the replacement at {target}: a local \
                 route keeps that address for a connection that was opened through IPVS"
            ));
        }
        let is_outside = matches!(
            target.kind,
            AddressKind::External | AddressKind::LoadBalancer
        );
        let other = self.behind_ipvs.or(is_outside.then_some("another host"))?;
        self.in_ipvs.has(target).then(|| {
            format!("{other} may serve {target}, and cannot be tried apart from kube-proxy's IPVS")
        })
    }
}

/// Not kube-proxy's own chains, nor those that publish a container's port on the host.
fn may_be_a_replacements(table: &str, chain: &str) -> bool {
    let is_for_host_ports = table == "cni_hostport"
        || chain == "DOCKER"
        || ["CNI-DN-", "KUBE-HP-", "NETAVARK-DN-"]
            .iter()
            .any(|prefix| chain.starts_with(prefix));
    !is_for_host_ports
        && table != catalog::NATIVE_TABLE
        && catalog::proxy_chain(table, chain).is_none()
}

fn may_match(nat: &Translation, target: &Target) -> bool {
    let Translation { family, rule, .. } = nat;
    // Its rules match by a set, so they look as if for everything. It routes all but node ports.
    let is_antreas = nat.table == "antrea" || nat.chain.starts_with("ANTREA-");
    *family == Family::of(target.address.ip())
        && (!is_antreas || target.kind == AddressKind::NodePort)
        && !matches!(rule.destination, Destination::Host(it) if it != target.address.ip())
        && rule
            .protocol
            .is_none_or(|it| it == target.protocol.number())
        && rule.port.is_none_or(|it| it == target.address.port())
}
