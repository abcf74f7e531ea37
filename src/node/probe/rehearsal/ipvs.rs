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

/// The probes' source addresses and positions, by protocol, source port and destination. A socket
/// that could not connect has no address.
type Sought = BTreeMap<(u8, u16, SocketAddr), Vec<(IpAddr, usize)>>;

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
                sought
                    .entry(key)
                    .or_default()
                    .push((it.source.ip(), position));
            }
        }
        match sought.is_empty() {
            true => Ok(Vec::new()),
            false => find(sought, ipvs::connections()?),
        }
    }
}

fn find(
    sought: Sought,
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
        // A busy node lists a DNS query of some pod's for most ports.
        let probes = sought.get(&key).into_iter().flatten();
        let own = probes.filter(|(source, _)| *source == client.ip() || source.is_unspecified());
        taken.extend(own.map(|(_, position)| position));
    }
    Ok(taken)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Portal, TCP};

    #[test]
    fn only_the_probes_own_connection_counts_and_a_list_that_is_too_long_gives_no_answer() {
        let another_client = "10.244.1.2".parse().unwrap();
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
                [((TCP, 7, web), vec![(web.ip(), 3), (another_client, 4)])].into(),
                (0..count).map(connection).map(Ok),
            )
        };
        assert_eq!(among(MOST_READ).unwrap(), [3]);
        assert!(among(MOST_READ + 1).unwrap_err().is::<TooManyConnections>());
    }
}
