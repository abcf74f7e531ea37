//! What conntrack remembers of the last minutes. Reading it changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::scene::{Portals, Replacement, Sources};
use crate::kernel::conntrack::{self, Flow};
use crate::kernel::link::Links;
use crate::model::Node;
use crate::network_plugins::REPLACEMENTS;
use crate::ownership::Ranges;
use crate::rollout::check::Findings;
use crate::rollout::probe::AddressKind;
use crate::rollout::traffic::verdict::{self, Owner};
use crate::rollout::traffic::{self, Client, Source, Tally};

const MOST_LISTED: usize = 4096;

#[derive(Debug, Default)]
pub struct Recalled {
    /// Other hosts that kube-proxy has served at a cluster IP. Not every replacement does that.
    pub routed: Vec<Client>,
    /// The others that it has served of late. Without a replacement that is everybody.
    pub others: Vec<Client>,
    /// Of port 10256.
    pub pollers: BTreeSet<IpAddr>,
}

impl Recalled {
    /// For a node by itself, which does not know whether a replacement is on.
    pub fn warnings(&self) -> Result<Findings> {
        let (links, mut product, mut findings) = (Links::open()?, "", Findings::default());
        for plugin in REPLACEMENTS {
            product = links.find(plugin.device)?.map_or(product, |_| plugin.name);
        }
        verdict::warn_of_recalled(&self.routed, product, |_| Owner::Unknown, &mut findings);
        if !self.pollers.is_empty() {
            let polled = verdict::polled_by(&self.pollers);
            findings.warn(format!("{polled}. The replacement must take that over."));
        }
        Ok(findings)
    }
}

/// A flow does not say who translated it, so it counts only where nothing else could have.
pub fn recall(node: &Node, pods: &Ranges) -> Result<Recalled> {
    let portals = Portals::of(node);
    if !portals.has_services() || conntrack::is_empty()? {
        return Ok(Recalled::default());
    }
    let (sources, replacement) = (Sources::find(pods)?, Replacement::find()?);
    let (mut routed, mut others) = <(Tally, Tally)>::default();
    let (lingering, mut polls) = (conntrack::lingering()?, BTreeMap::<_, Vec<_>>::new());
    let note = |flow: Flow| {
        let portal = flow.entry.original.portal(flow.protocol);
        let source = sources.of(flow.entry.original.source.ip());
        let tally = match (portals.kind(portal), source) {
            _ if !flow.is_answered() => return,
            (AddressKind::HealthCheck, Source::Outside(host)) => {
                let whole = lingering.get(&flow.entry.tcp_state);
                let age = whole.map(|it| it.saturating_sub(flow.entry.seconds_left));
                return polls.entry(host).or_default().extend(age);
            }
            _ if !flow.is_translated() => return,
            (AddressKind::Cluster, Source::Outside(_)) => &mut routed,
            // It may be older than the replacement.
            _ if flow.is_open() => return,
            _ => &mut others,
        };
        let has_room = tally.listed.len() < MOST_LISTED;
        tally.add(portal, if has_room { source } else { Source::Unnamed }, 1);
    };
    conntrack::visit(|it| portals.has(it), note).context("cannot list the conntrack flows")?;
    let of_kube_proxy = |tally| {
        let mut clients = portals.clients(tally);
        clients.retain(|client| {
            !replacement.nat.may_translate(client.portal, client.kind)
                && replacement.may_serve_later(client).is_none()
        });
        traffic::busiest(clients)
    };
    polls.retain(|_, ages| traffic::still_polls(ages));
    Ok(Recalled {
        routed: of_kube_proxy(&routed),
        others: of_kube_proxy(&others),
        pollers: polls.into_keys().collect(),
    })
}
