//! Where a replacement could be that a rehearsal hides along with kube-proxy.

use std::net::IpAddr;

use anyhow::Result;

use super::ipvs;
use crate::network_plugins::Interception;
use crate::node::carry;
use crate::node::observe::data_planes;
use crate::node::other_nat::OtherNat;
use crate::rollout::probe::{AddressKind, Target};

pub struct BlindSpots {
    nat: OtherNat,
    in_ipvs: ipvs::Services,
    behind_ipvs: Option<&'static str>,
    kept_local: Vec<IpAddr>,
}

impl BlindSpots {
    pub fn find() -> Result<Self> {
        // In IPVS mode the host routes nothing to a replacement: each Service address is its own.
        let mut plugins = data_planes()?.into_iter();
        let behind = plugins.find(|it| it.interception != Interception::AheadOfNetfilter);
        Ok(Self {
            nat: OtherNat::find()?,
            in_ipvs: ipvs::Services::find()?,
            behind_ipvs: behind.map(|it| it.name),
            kept_local: carry::routes_in_the_way()?,
        })
    }

    /// What may serve the target once kube-proxy has gone, though it did not in the rehearsal.
    pub fn hiding(&self, target: &Target) -> Option<String> {
        if let Some(chain) = self
            .nat
            .not_ahead_of_kube_proxy(target.portal(), target.kind)
        {
            return Some(format!(
                "{chain} may serve {target}, and cannot be tried apart from kube-proxy's"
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
