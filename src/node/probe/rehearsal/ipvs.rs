//! IPVS comes after the nat hook, and cannot be hidden. But it lists the connections that it took.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};

use crate::kernel::link::Links;
use crate::kernel::{address, unless_missing};
use crate::model::{TCP, UDP};
use crate::node::probe::connection::Connection;
use crate::ownership::catalog;
use crate::rollout::probe::{AddressKind, Probe, Target};

const CONNECTIONS: &str = "/proc/thread-self/net/ip_vs_conn";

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
        if !sought.is_empty()
            && let Some(table) = unless_missing(File::open(CONNECTIONS))?
        {
            for line in BufReader::new(table).lines() {
                let line = line.context("cannot read IPVS's connections")?;
                taken.extend(
                    row(&line)
                        .and_then(|it| sought.remove(&it))
                        .unwrap_or_default(),
                );
            }
        }
        Ok(taken)
    }
}

/// The protocol, the client's port and the virtual service.
fn row(line: &str) -> Option<(u8, u16, SocketAddr)> {
    let mut columns = line.split_whitespace();
    let protocol = match columns.next()? {
        "TCP" => TCP,
        "UDP" => UDP,
        _ => return None,
    };
    let (source_port, address, port) = (columns.nth(1)?, columns.next()?, columns.next()?);
    let address = match u32::from_str_radix(address, 16) {
        Ok(bits) => IpAddr::V4(bits.into()),
        Err(_) => address.parse().ok()?,
    };
    let number = |port| u16::from_str_radix(port, 16).ok();
    let service = SocketAddr::new(address, number(port)?);
    Some((protocol, number(source_port)?, service))
}
