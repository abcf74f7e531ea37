//! The connections that netfilter translates already, and connected UDP sockets.
//!
//! Conntrack keeps a connection's translation, but acts on it only while its family has a nat rule.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::entries::is_carried;
use super::remains::Remains;
use super::tables::HeldSocket;
use super::udp::{self, Place};
use super::{Carry, flows, limits, routing_replacement};
use crate::ansible::Report;
use crate::kernel::conntrack::{self, Ends, Flow};
use crate::kernel::nat::{self, Translation};
use crate::model::{Destination, Family, Frontend, Portal, SCTP, UDP};
use crate::node::endpoints::{self, Served};
use crate::node::flows::announce_loading;
use crate::node::observe::Observation;
use crate::node::retry::while_busy;
use crate::ownership::frontends::FlowChoice;
use crate::ownership::plan::Plan;
use crate::ownership::{catalog, survey};

const TURNED_OFF: &str = "keep_connections is off";

impl Carry<'_> {
    /// Call once, before the plan's rules go.
    pub fn keep_translated(
        &mut self,
        seen: &mut Observation,
        plan: &Plan,
        report: &mut Report,
    ) -> Result<()> {
        let removed = &plan.removed_frontends;
        if removed.is_empty() || plan.is_empty() {
            return Ok(());
        }
        announce_loading(report)?;
        let found = flows(|it| plan.still_served.local.reaches(it, removed))?;
        let keeps = self.options.keeps_connections;
        let is_counted = |it: &&Flow| is_in_use(it) && !(keeps && is_carried(it));
        let open: Vec<_> = found.iter().filter(is_counted).collect();
        if !self.is_removal() {
            self.counts.kept += open.len();
            return Ok(());
        }
        let policy = &self.options.policy;
        let is_stale = |portal| plan.still_served.is_stale(portal, removed, policy);
        let sockets = self.find_sockets(seen, plan, &found, is_stale)?;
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
        self.cut(cut.len(), "`conntrack: all` deletes their flows", report);
        self.counts.kept += open.len();
        self.has_counted_translated = removes_rules;
        let socket_ends = Vec::from_iter(sockets.iter().map(|it| it.ends));
        let wanted = Remains::for_connections([].into(), bare.clone()).with_sockets(sockets);
        if wanted.is_empty() {
            return Ok(());
        }
        let added_before = self.added.clone();
        let failure = match keeps.then(|| self.install_or_try(wanted)) {
            Some(Ok(())) => {
                self.counts.kept += socket_ends.len();
                return Ok(());
            }
            Some(Err(error)) => Some(format!("{error:#}")),
            None => None,
        };
        self.added = added_before;
        let mut in_need = Vec::from_iter(open.iter().map(|it| it.entry.original.family()));
        in_need.retain(|it| bare.contains(it));
        if !in_need.is_empty() {
            let served = families_of(&self.other_nat()?);
            in_need.retain(|it| !served.contains(it));
        }
        self.counts.kept -= in_need.len();
        let sockets = format!(
            "they are the UDP sockets of {}",
            udp::programs(socket_ends.clone())?
        );
        for (count, what) in [
            (in_need.len(), "no other nat rule keeps them translated"),
            (socket_ends.len(), &sockets),
        ] {
            match &failure {
                Some(failure) => self.lose(count, format!("{what}, and {failure}")),
                None => self.cut(count, &format!("{what}, and {TURNED_OFF}"), report),
            }
        }
        Ok(())
    }

    fn install_or_try(&mut self, wanted: Remains) -> Result<()> {
        if self.options.check_mode {
            limits::try_a_table().context("this kernel refuses an nftables table")?;
        }
        self.install(wanted)
    }

    /// Counts the connections that break because all that an earlier purge left for them goes.
    pub(super) fn abandon(
        &mut self,
        present: &Remains,
        users: &[IpAddr],
        report: &mut Report,
    ) -> Result<()> {
        let mut count = users.len();
        if self.is_removal() {
            count += udp::still_open(&(&present.sockets - &self.superseded))?.len();
        }
        if self.is_removal() && !self.has_counted_translated {
            let bare = &present.tables
                - &families_of(&self.nat_rules(nat::Wanted {
                    table: is_not_ours,
                    ..nat::EVERYWHERE
                })?);
            let open = flows(|it| bare.contains(&Family::of(it.address)))?;
            let is_uncounted = |it: &&Flow| !users.contains(&it.entry.original.source.ip());
            count += open
                .iter()
                .filter(|it| is_in_use(it))
                .filter(is_uncounted)
                .count();
        }
        self.cut(
            count,
            &format!("an earlier purge had kept them, and {TURNED_OFF}"),
            report,
        );
        Ok(())
    }

    /// The programs whose sockets this run gives a rule.
    pub fn programs_with_kept_sockets(&self) -> Result<Option<String>> {
        let ends = self.added.sockets.iter().map(|it| it.ends);
        (ends.len() > 0).then(|| udp::programs(ends)).transpose()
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
            carried.extend(&others - &families_of(&self.other_nat()?));
        }
        Ok(carried)
    }

    fn other_nat(&self) -> Result<Vec<Translation>> {
        self.nat_rules(nat::Wanted {
            table: |table| is_not_ours(table) && table != catalog::NATIVE_TABLE,
            chain: |table, chain| catalog::proxy_chain(table, chain).is_none(),
        })
    }

    fn nat_rules(&self, wanted: nat::Wanted) -> Result<Vec<Translation>> {
        let found = while_busy(self.options.patience, || nat::of_either_end(wanted));
        found.context("cannot read the nat rules")
    }

    /// Each with its endpoint. kube-proxy's rules are newer than what an earlier purge chose.
    fn find_sockets(
        &mut self,
        seen: &mut Observation,
        plan: &Plan,
        flows: &[Flow],
        is_stale: impl Fn(Portal) -> bool,
    ) -> Result<BTreeSet<HeldSocket>> {
        let families = endpoints::families(seen, plan);
        self.superseded = while_busy(self.options.patience, Remains::find)?.sockets;
        self.superseded
            .retain(|it| families.contains(&it.ends.family()));
        let mut open =
            udp::connected(|it| families.contains(&it.family()) && is_stale(it.portal(UDP)))?;
        if open.is_empty() {
            return Ok(BTreeSet::new());
        }
        // It serves each of the host's datagrams, unless a rule has changed where that goes.
        if routing_replacement()?.is_some() {
            open.retain(|_, (place, _)| *place == Place::Pod);
        }
        let datagrams = flows
            .iter()
            .filter(|it| it.protocol == UDP && it.is_translated());
        let current: BTreeMap<_, _> = datagrams
            .map(|it| (it.entry.original, it.entry.reply.source))
            .collect();
        let mut by_service = BTreeMap::<_, Vec<(Ends, Place)>>::new();
        for (ends, (place, _)) in open {
            let sockets = by_service.entry(ends.portal(UDP)).or_default();
            sockets.push((ends, place));
        }
        // A replacement with a nat rule for the Service serves the next datagram.
        for Translation { rule, .. } in self.other_nat()?.iter().filter(|it| it.rule.translates) {
            let served = by_service.extract_if(.., |service, _| {
                rule.destination == Destination::Host(service.address)
                    && (rule.protocol, rule.port) == (Some(UDP), Some(service.port))
            });
            self.counts.kept += served.map(|(_, sockets)| sockets.len()).sum::<usize>();
        }
        let (mut held, mut stranded, mut unproven) = (BTreeSet::new(), Vec::new(), Vec::new());
        for (service, sockets) in by_service {
            let of_flows = current.iter().filter_map(|(ends, endpoint)| {
                (ends.portal(UDP) == service && *endpoint != ends.destination).then_some(*endpoint)
            });
            let Served {
                endpoints,
                is_restricted,
            } = endpoints::of(service, of_flows, seen, plan)
                .context("cannot read a Service's endpoints")?;
            for (ends, place) in sockets {
                match udp::hold(ends, place, current.get(&ends).copied(), &endpoints) {
                    None => stranded.push(ends),
                    // Only a flow shows that kube-proxy let this client in.
                    Some(_) if is_restricted && !current.contains_key(&ends) => unproven.push(ends),
                    Some(socket) => drop(held.insert(socket)),
                }
            }
        }
        for (sockets, why) in [
            (stranded, "kube-proxy's rules show no endpoint for them"),
            (
                unproven,
                "no flow shows that their Service's loadBalancerSourceRanges let them in",
            ),
        ] {
            let (count, programs) = (sockets.len(), udp::programs(sockets)?);
            self.lose(
                count,
                format!("they are the UDP sockets of {programs}, and {why}"),
            );
        }
        Ok(held)
    }
}

fn is_not_ours(table: &str) -> bool {
    !catalog::OWN_TABLES.contains(&table)
}

fn families_of(rules: &[Translation]) -> BTreeSet<Family> {
    rules.iter().map(|it| it.family).collect()
}

fn depends_on_nat(flow: &Flow) -> bool {
    flow.has_destination_nat() && (flow.is_open() || flow.protocol == SCTP)
}

fn is_in_use(flow: &Flow) -> bool {
    depends_on_nat(flow) && flow.is_answered()
}
