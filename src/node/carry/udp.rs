//! UDP sockets that are connected to a Service.
//!
//! A balancer that acts when a socket connects never sees one that was connected before it came.
//! Its flow ends after a quiet minute or two, so only a rule can keep such a socket at work.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result};

use super::tables::{HeldSocket, LASTING, UDP_MASQUERADED, UDP_SOCKETS};
use crate::ansible::sample;
use crate::kernel::conntrack::{self, Ends, Flow};
use crate::kernel::namespace::{self, Namespace};
use crate::kernel::nftables::{Ruleset, address_in};
use crate::kernel::{process, sockets};
use crate::model::{Family, UDP};

const MOST_NAMED: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    Pod,
}

/// Those of the host and of its pods that are `wanted`, each with its inode.
pub fn connected(wanted: impl Fn(&Ends) -> bool) -> Result<BTreeMap<Ends, (Place, u64)>> {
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
        own.retain(|(ends, _)| wanted(ends));
        if !own.is_empty() && pod.is_attached_here().unwrap_or(true) {
            found.extend(
                own.into_iter()
                    .map(|(ends, inode)| (ends, (Place::Pod, inode))),
            );
        }
    }
    let own = sockets::connected_udp(None)?
        .into_iter()
        .filter(|(ends, _)| wanted(ends));
    found.extend(own.map(|(ends, inode)| (ends, (Place::Host, inode))));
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

/// A phrase for each program that has some of them, such as "statsd (pid 7): A to B, C to D".
pub fn by_program(sockets: impl IntoIterator<Item = Ends>) -> Result<Vec<String>> {
    let wanted = BTreeSet::from_iter(sockets);
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let open = connected(|it| wanted.contains(it))?.into_iter();
    let mut unnamed: BTreeMap<_, _> = open.map(|(ends, (_, inode))| (inode, ends)).collect();
    let mut phrases = Vec::new();
    for process in process::all()? {
        let own = BTreeSet::from_iter(process.sockets().filter_map(|it| unnamed.remove(&it)));
        if !own.is_empty() {
            let (name, own) = (process.name.escape_debug(), sample(own, MOST_NAMED, ", "));
            phrases.push(format!("{name} (pid {}): {own}", process.pid));
        }
    }
    if !unnamed.is_empty() {
        let rest = sample(unnamed.values(), MOST_NAMED, ", ");
        phrases.push(format!("an unknown program: {rest}"));
    }
    Ok(phrases)
}

/// The same, for one message.
pub fn programs(sockets: impl IntoIterator<Item = Ends>) -> Result<String> {
    Ok(sample(by_program(sockets)?, MOST_NAMED, "; "))
}

/// A flow would keep a busy socket at its endpoint after the rule has gone.
pub fn delete_flows(released: &BTreeSet<HeldSocket>) -> Result<()> {
    if released.is_empty() || conntrack::is_empty()? {
        return Ok(());
    }
    let paths = BTreeSet::from_iter(released.iter().map(|it| (it.ends, it.endpoint)));
    let is_released = |it: &Flow| paths.contains(&(it.entry.original, it.entry.reply.source));
    let keys = conntrack::keys(|it| it.protocol == UDP, is_released)?;
    conntrack::delete(&keys.unwrap_or_default(), &mut |_| {})
        .context("cannot delete a conntrack flow")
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
