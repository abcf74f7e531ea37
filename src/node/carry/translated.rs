//! The connections that netfilter translates already, and connected UDP sockets.
//!
//! Conntrack keeps a connection's translation, but acts on it only while its family has a nat rule.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::entries::is_carried;
use super::remains::Remains;
use super::tables::{DETACHING, HeldSocket, LASTING};
use super::udp::{self, Place};
use super::{Carry, flows, routing_replacement};
use crate::ansible::{Report, sample};
use crate::kernel::conntrack::{self, Ends, Flow};
use crate::kernel::nat::{self, Translation};
use crate::kernel::nftables::Ruleset;
use crate::model::{Destination, Family, Frontend, Portal, SCTP, UDP};
use crate::node::endpoints;
use crate::node::observe::Observation;
use crate::node::retry::while_busy;
use crate::ownership::frontends::FlowChoice;
use crate::ownership::plan::Plan;
use crate::ownership::{catalog, survey};

const MOST_NAMED: usize = 10;

impl Carry<'_> {
    /// Call once, before the plan's rules go. Returns whether it changed the ruleset.
    pub fn keep_translated(
        &mut self,
        seen: &mut Observation,
        plan: &Plan,
        report: &mut Report,
    ) -> Result<bool> {
        let removed = &plan.removed_frontends;
        if removed.is_empty() || plan.is_empty() {
            return Ok(false);
        }
        let found = flows(|it| plan.still_served.local.reaches(it, removed))?;
        let is_counted = |it: &&Flow| depends_on_nat(it) && it.is_answered() && !is_carried(it);
        let open: Vec<_> = found.iter().filter(is_counted).collect();
        if !self.is_removal() {
            self.counts.kept += open.len();
            return Ok(false);
        }
        let policy = &self.options.policy;
        let is_stale = |portal| plan.still_served.is_stale(portal, removed, policy);
        let sockets = self.find_sockets(seen, plan, &found, is_stale, report)?;
        // A connection may yet open, so this goes by the Services. `tidy` removes what none needs.
        let mut bare = BTreeSet::new();
        let removes_rules = !plan.tables.is_empty() || !plan.native_tables.is_empty();
        if removes_rules && !conntrack::is_empty()? {
            bare.extend(removed.iter().map(Frontend::family));
            bare = &bare - &survey::families_with_other_nat(&seen.node);
        }

        let (cut, open): (Vec<_>, Vec<_>) = open.into_iter().partition(|flow| {
            self.options.flows == FlowChoice::All
                && is_stale(flow.entry.original.portal(flow.protocol))
        });
        self.lose(cut.len(), "`conntrack: all` deletes their flows", report);
        self.counts.kept += open.len();
        let names = sample(sockets.iter().map(|it| it.ends), MOST_NAMED, ", ");
        let socket_count = sockets.len();
        let wanted = Remains::for_connections([].into(), bare).with_sockets(sockets);
        if wanted.is_empty() {
            return Ok(false);
        }
        let added_before = self.added.clone();
        let reason = match self.options.keeps_connections.then(|| self.install(wanted)) {
            Some(Ok(())) => {
                self.counts.kept += socket_count;
                return Ok(!self.options.check_mode);
            }
            Some(Err(error)) => {
                self.added = added_before;
                format!("{error:#}")
            }
            None => "keep_connections is off".into(),
        };
        let served = self.families_with_other_nat()?;
        let is_in_need = |it: &&&Flow| !served.contains(&it.entry.original.family());
        let in_need = open.iter().filter(is_in_need).count();
        self.counts.kept -= in_need;
        self.lose(
            in_need,
            &format!("no other nat rule keeps them translated, and {reason}"),
            report,
        );
        if socket_count > 0 {
            report.warn(format!(
                "the UDP sockets {names} stop working if the replacement acts only when a socket connects: {reason}"
            ));
        }
        Ok(self.options.keeps_connections && !self.options.check_mode)
    }

    /// Whether it is a held socket's flow, and leads to that socket's endpoint.
    pub(super) fn holds(&self, flow: &Flow) -> bool {
        let is_held = |is_masqueraded| {
            self.added.sockets.contains(&HeldSocket {
                ends: flow.entry.original,
                endpoint: flow.entry.reply.source,
                is_masqueraded,
            })
        };
        flow.protocol == UDP && flow.has_destination_nat() && [true, false].into_iter().any(is_held)
    }

    /// The families that have a connection for which a table of ours must stay.
    pub(super) fn families_to_translate(&self) -> Result<BTreeSet<Family>> {
        let (mut carried, mut others) = (BTreeSet::new(), BTreeSet::new());
        for flow in flows(|it| it.protocol != UDP)?
            .iter()
            .filter(|it| depends_on_nat(it))
        {
            let kind = if is_carried(flow) {
                &mut carried
            } else {
                &mut others
            };
            kind.insert(flow.entry.original.family());
        }
        if !others.is_subset(&carried) {
            carried.extend(&others - &self.families_with_other_nat()?);
        }
        Ok(carried)
    }

    fn families_with_other_nat(&self) -> Result<BTreeSet<Family>> {
        Ok(self.other_nat()?.iter().map(|it| it.family).collect())
    }

    /// It lists every chain, which is slow while kube-proxy's are there.
    fn other_nat(&self) -> Result<Vec<Translation>> {
        let find = || {
            let tables = Ruleset::open()?.map(|mut it| it.tables()).transpose()?;
            let dormant: Vec<_> = tables
                .into_iter()
                .flatten()
                .filter(|it| it.is_dormant)
                .collect();
            nat::of_either_end(|table, chain| {
                ![catalog::NATIVE_TABLE, LASTING, DETACHING].contains(&table)
                    && catalog::proxy_chain(table, chain).is_none()
                    && dormant.iter().all(|it| it.name != table)
            })
        };
        while_busy(self.options.patience, find).context("cannot read the nat rules")
    }

    /// Those that are not held yet, each with its endpoint.
    fn find_sockets(
        &mut self,
        seen: &mut Observation,
        plan: &Plan,
        flows: &[Flow],
        is_stale: impl Fn(Portal) -> bool,
        report: &mut Report,
    ) -> Result<BTreeSet<HeldSocket>> {
        let mut open = udp::connected(|it| is_stale(it.portal(UDP)))?;
        if open.is_empty() {
            return Ok(BTreeSet::new());
        }
        for held in while_busy(self.options.patience, Remains::find)?.sockets {
            open.remove(&held.ends);
        }
        // It serves each of the host's datagrams, unless a rule has changed where that goes.
        if routing_replacement()?.is_some() {
            open.retain(|_, place| *place == Place::Pod);
        }
        let datagrams = flows.iter().filter(|it| it.protocol == UDP);
        let current: BTreeMap<_, _> = datagrams
            .map(|it| (it.entry.original, it.entry.reply.source))
            .collect();
        let mut by_service = BTreeMap::<_, Vec<(Ends, Place)>>::new();
        for socket in open {
            by_service
                .entry(socket.0.portal(UDP))
                .or_default()
                .push(socket);
        }
        // A replacement with a nat rule for the Service serves the next datagram.
        for Translation { rule, .. } in self.other_nat()?.iter().filter(|it| it.rule.translates) {
            let served = by_service.extract_if(.., |service, _| {
                rule.destination == Destination::Host(service.address)
                    && (rule.protocol, rule.port) == (Some(UDP), Some(service.port))
            });
            self.counts.kept += served.map(|(_, sockets)| sockets.len()).sum::<usize>();
        }
        let (mut held, mut stranded) = (BTreeSet::new(), Vec::new());
        for (service, sockets) in by_service {
            let endpoints =
                endpoints::of(service, seen, plan).context("cannot read a Service's endpoints")?;
            for (ends, place) in sockets {
                match udp::hold(ends, place, current.get(&ends).copied(), &endpoints) {
                    Some(socket) => drop(held.insert(socket)),
                    None => stranded.push(ends),
                }
            }
        }
        if !stranded.is_empty() {
            report.warn(format!(
                "the UDP sockets {} stop working if the replacement acts only when a socket connects: \
                 kube-proxy's rules show no endpoint for them",
                sample(stranded, MOST_NAMED, ", ")
            ));
        }
        Ok(held)
    }
}

fn depends_on_nat(flow: &Flow) -> bool {
    flow.has_destination_nat() && (flow.is_open() || flow.protocol == SCTP)
}
