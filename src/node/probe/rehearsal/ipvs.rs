//! IPVS comes after the nat hook, and cannot be hidden. But it lists the connections that it took.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};

use crate::kernel::ipvs;
use crate::kernel::link::Links;
use crate::node::observe::addresses;
use crate::node::probe::connection::Connection;
use crate::ownership::catalog;
use crate::rollout::probe::{AddressKind, Probe, Target};

/// The time that the kernel takes to list them grows with their square.
const MOST_READ: usize = 50_000;

/// The probes' positions, by protocol, source port and destination.
type Sought = BTreeMap<(u8, u16, SocketAddr), Vec<usize>>;

#[derive(Debug)]
pub struct TooManyConnections;

impl fmt::Display for TooManyConnections {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "IPVS has more than {MOST_READ} connections to search for the probes'"
        )
    }
}

/// The Service addresses of a kube-proxy in IPVS mode. None in another mode.
pub struct Services(BTreeSet<IpAddr>);

impl Services {
    pub fn find() -> Result<Self> {
        let Some(link) = Links::open()?.find(catalog::IPVS_LINK)? else {
            return Ok(Self(BTreeSet::new()));
        };
        let bound = addresses()?.into_iter().filter(|it| it.link == link.index);
        Ok(Self(bound.map(|it| it.net.addr()).collect()))
    }

    /// Other virtual services, such as keepalived's, stay when kube-proxy goes.
    pub fn has(&self, target: &Target) -> bool {
        self.0.contains(&target.address.ip())
            || target.kind == AddressKind::NodePort && !self.0.is_empty()
    }

    /// The positions of the connections that one of them took.
    pub fn taken(&self, probes: &[&Probe], connections: &[Connection]) -> Result<Vec<usize>> {
        let mut sought = Sought::new();
        for (position, (probe, connection)) in probes.iter().zip(connections).enumerate() {
            if let Some(it) = connection.packet().filter(|_| self.has(&probe.target)) {
                let key = (it.protocol, it.source.port(), it.destination);
                sought.entry(key).or_default().push(position);
            }
        }
        match sought.is_empty() {
            true => Ok(Vec::new()),
            false => find(sought, ipvs::connections()?),
        }
    }
}

fn find(
    mut sought: Sought,
    listed: impl Iterator<Item = Result<ipvs::Connection>>,
) -> Result<Vec<usize>> {
    let mut taken = Vec::new();
    for (count, connection) in listed.enumerate() {
        ensure!(count < MOST_READ, TooManyConnections);
        let ipvs::Connection {
            client, service, ..
        } = connection?;
        let destination = SocketAddr::new(service.address, service.port);
        let key = (service.protocol, client.port(), destination);
        taken.extend(sought.remove(&key).unwrap_or_default());
    }
    Ok(taken)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Portal, TCP};

    #[test]
    fn a_list_that_is_too_long_gives_no_answer() {
        let web: SocketAddr = "10.96.0.80:80".parse().unwrap();
        let connection = |port| ipvs::Connection {
            client: SocketAddr::new(web.ip(), port as u16),
            service: Portal {
                address: web.ip(),
                protocol: TCP,
                port: 80,
            },
            is_established: true,
        };
        let among = |count| {
            find(
                [((TCP, 7, web), vec![3])].into(),
                (0..count).map(connection).map(Ok),
            )
        };
        assert_eq!(among(MOST_READ).unwrap(), [3]);
        assert!(among(MOST_READ + 1).unwrap_err().is::<TooManyConnections>());
    }
}
