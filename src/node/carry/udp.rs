//! UDP sockets that are connected to a Service.
//!
//! A balancer that acts when a socket connects never sees one that was connected before it came.
//! Its flow ends after a quiet minute or two, so only a rule can keep such a socket at work.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::Result;

use super::tables::{HeldSocket, LASTING, UDP_MASQUERADED, UDP_SOCKETS};
use crate::kernel::conntrack::Ends;
use crate::kernel::namespace::{self, Namespace};
use crate::kernel::nftables::Ruleset;
use crate::kernel::{ip_at, sockets};
use crate::model::Family;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    Pod,
}

/// Those of the host and of its pods that are `wanted`.
pub fn connected(wanted: impl Fn(&Ends) -> bool) -> Result<BTreeMap<Ends, Place>> {
    let mut found = BTreeMap::new();
    for (_, pids) in namespace::others()? {
        // A process may end while it is read, and one that has ended shows no sockets.
        let Some((pid, pod)) = pids
            .into_iter()
            .find_map(|it| Some((it, Namespace::of(it)?)))
        else {
            continue;
        };
        let mut own = sockets::connected_udp(Some(pid)).unwrap_or_default();
        own.retain(&wanted);
        if !own.is_empty() && pod.is_attached_here().unwrap_or(true) {
            found.extend(own.into_iter().map(|it| (it, Place::Pod)));
        }
    }
    let own = sockets::connected_udp(None)?.into_iter().filter(wanted);
    found.extend(own.map(|it| (it, Place::Host)));
    Ok(found)
}

pub fn still_open(held: &BTreeSet<HeldSocket>) -> Result<BTreeSet<HeldSocket>> {
    let mut held = held.clone();
    if !held.is_empty() {
        let wanted: BTreeSet<_> = held.iter().map(|it| it.ends).collect();
        let open = connected(|ends| wanted.contains(ends))?;
        held.retain(|it| open.contains_key(&it.ends));
    }
    Ok(held)
}

/// A socket stays with the endpoint of its flow, unless that is no longer one of the Service's.
pub fn hold(
    ends: Ends,
    place: Place,
    current: Option<SocketAddr>,
    endpoints: &BTreeSet<SocketAddr>,
) -> Option<HeldSocket> {
    let spread = || {
        endpoints
            .iter()
            .nth(usize::from(ends.source.port()).checked_rem(endpoints.len())?)
    };
    let endpoint = current
        .filter(|it| endpoints.contains(it))
        .or_else(|| spread().copied())?;
    // The host chose its source for the route to the Service, and a pod may be its own endpoint.
    let is_masqueraded = place == Place::Host || endpoint.ip() == ends.source.ip();
    Some(HeldSocket {
        ends,
        endpoint,
        is_masqueraded,
    })
}

/// Those that an earlier purge left in its table.
pub fn held(ruleset: &mut Ruleset, family: Family) -> Result<Vec<HeldSocket>> {
    let (mut masqueraded, mut found) = (BTreeSet::new(), Vec::new());
    ruleset.visit_set(family, LASTING, UDP_MASQUERADED.name, |element| {
        masqueraded.extend(address_in(family, element.key));
    })?;
    ruleset.visit_set(family, LASTING, UDP_SOCKETS.name, |element| {
        let (source, destination) = element.key.split_at(element.key.len() / 2);
        if let [Some(source), Some(destination), Some(endpoint)] =
            [source, destination, element.value].map(|bytes| address_in(family, bytes))
        {
            found.push(HeldSocket {
                ends: Ends {
                    source,
                    destination,
                },
                endpoint,
                is_masqueraded: masqueraded.contains(&source),
            });
        }
    })?;
    Ok(found)
}

/// An address, and a port that is padded to four bytes.
fn address_in(family: Family, bytes: &[u8]) -> Option<SocketAddr> {
    let (address, &[high, low, _, _]) = bytes.split_last_chunk()?;
    Some(SocketAddr::new(
        ip_at(family, address)?,
        u16::from_be_bytes([high, low]),
    ))
}
