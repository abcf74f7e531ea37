//! Other programs' nat rules that may serve a Service's address.

use std::time::Duration;

use anyhow::{Context, Result};

use super::retry::while_busy;
use crate::kernel::nat::{self, Translation};
use crate::model::{Destination, Family, Portal};
use crate::network_plugins::REPLACEMENTS;
use crate::ownership::catalog;
use crate::rollout::probe::AddressKind;

/// A nat chain's priority. The first that binds a connection is the last to see it.
pub const AHEAD_OF_KUBE_PROXY: i32 = -101;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct OtherNat(Vec<Translation>);

impl OtherNat {
    pub fn find() -> Result<Self> {
        let found = while_busy(PATIENCE, || nat::translations(OF_A_REPLACEMENT));
        found.map(Self).context("cannot read the nat rules")
    }

    pub fn may_translate(&self, portal: Portal, kind: AddressKind) -> bool {
        self.0.iter().any(|it| may_match(it, portal, kind))
    }

    /// Names a chain that may translate it, and that kube-proxy's rules may come before.
    pub fn not_ahead_of_kube_proxy(&self, portal: Portal, kind: AddressKind) -> Option<String> {
        let mut late = self
            .0
            .iter()
            .filter(|it| it.priority >= AHEAD_OF_KUBE_PROXY);
        let Translation { table, chain, .. } = late.find(|it| may_match(it, portal, kind))?;
        Some(format!("the chain {chain} of the table {table}"))
    }
}

/// Not kube-proxy's own chains, nor ours, nor those that publish a container's port on the host.
const OF_A_REPLACEMENT: nat::Wanted = nat::Wanted {
    table: |table| {
        !["cni_hostport", catalog::NATIVE_TABLE].contains(&table) && !table.starts_with("unproxy-")
    },
    chain: |table, chain| {
        let mut for_host_ports = ["CNI-DN-", "KUBE-HP-", "NETAVARK-DN-"].iter();
        chain != "DOCKER"
            && !for_host_ports.any(|prefix| chain.starts_with(prefix))
            && catalog::proxy_chain(table, chain).is_none()
    },
};

fn may_match(nat: &Translation, portal: Portal, kind: AddressKind) -> bool {
    let Translation { family, rule, .. } = nat;
    // Such rules match by a set, so they look as if for everything.
    let mut starts = REPLACEMENTS.iter().flat_map(|it| it.node_port_nat);
    let is_for_node_ports = starts.any(|it| nat.table.starts_with(it) || nat.chain.starts_with(it));
    *family == Family::of(portal.address)
        && (!is_for_node_ports || kind == AddressKind::NodePort)
        && !matches!(rule.destination, Destination::Host(it) if it != portal.address)
        && rule.protocol.is_none_or(|it| it == portal.protocol)
        && rule.port.is_none_or(|it| it == portal.port)
}
