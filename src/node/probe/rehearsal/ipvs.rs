//! IPVS comes after the nat hook, and cannot be hidden. But it lists the connections that it took.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;

use crate::kernel::link::Links;
use crate::kernel::{address, ipvs};
use crate::node::probe::connection::Connection;
use crate::ownership::catalog;
use crate::rollout::probe::{AddressKind, Probe, Target};

/// The Service addresses of a kube-proxy in IPVS mode. None in another mode.
pub struct Services(BTreeSet<IpAddr>);

impl Services {
    pub fn find() -> Result<Self> {
        let Some(link) = Links::open()?.find(catalog::IPVS_LINK)? else {
            return Ok(Self(BTreeSet::new()));
        };
        let bound = address::list()?
            .into_iter()
            .filter(|it| it.link == link.index);
        Ok(Self(bound.map(|it| it.net.addr()).collect()))
    }

    /// Other virtual services, such as keepalived's, stay when kube-proxy goes.
    pub fn has(&self, target: &Target) -> bool {
        self.0.contains(&target.address.ip())
            || target.kind == AddressKind::NodePort && !self.0.is_empty()
    }

    /// The positions of the connections that one of them took.
    pub fn taken(&self, probes: &[&Probe], connections: &[Connection]) -> Result<Vec<usize>> {
        let mut sought = BTreeMap::<_, Vec<_>>::new();
        for (position, (probe, connection)) in probes.iter().zip(connections).enumerate() {
            if let Some(it) = connection.packet().filter(|_| self.has(&probe.target)) {
                let key = (it.protocol, it.source.port(), it.destination);
                sought.entry(key).or_default().push(position);
            }
        }
        let mut taken = Vec::new();
        if !sought.is_empty() {
            for connection in ipvs::connections()? {
                let ipvs::Connection {
                    client, service, ..
                } = connection?;
                let destination = SocketAddr::new(service.address, service.port);
                let key = (service.protocol, client.port(), destination);
                taken.extend(sought.remove(&key).unwrap_or_default());
            }
        }
        Ok(taken)
    }
}
