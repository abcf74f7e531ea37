//! Keeping the connections that are open through kube-proxy. See `docs/development/connections.md`.
//!
//! One through IPVS has a conntrack entry that names its real server, but that netfilter does not
//! act on. IPVS deletes that entry with the service, and it is then made anew as a translated one.

mod entries;
mod limits;
mod overlap;
mod record;
mod remains;
mod returned;
pub(super) mod tables;
mod translated;
mod udp;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;

use super::describe::kind;
use super::observe::addresses;
use super::purge::Options;
use super::retry::while_busy;
use crate::ansible::Report;
use crate::kernel::conntrack::{self, Entry, Flow};
use crate::kernel::own_table::Temporary;
use crate::kernel::{ipvs, signals};
use crate::model::{Family, Node, Portal, TCP, UDP, VirtualService};
use crate::node::observe::data_planes;
use crate::ownership::Mode;
use crate::ownership::plan::Plan;
use crate::ownership::summary::Connections;
use crate::rollout::probe::Origin;
use entries::is_carried;
pub use limits::{TooMany, foresee_loss};
pub use overlap::masquerade_the_host;
use remains::Remains;
pub use remains::replace_routes;
pub use returned::yield_sockets;
use tables::HeldSocket;

pub struct Carry<'a> {
    options: &'a Options,
    pub counts: Connections,
    /// How many are lost though they were to be kept, and why.
    pub losses: Vec<(usize, String)>,
    /// An earlier purge's choices, from before kube-proxy was back.
    superseded: BTreeSet<HeldSocket>,
    /// Those that need netfilter to go on translating.
    has_counted_translated: bool,
    paused: Option<Duration>,
    /// What this run put on the node, or in check mode would have.
    added: Remains,
    /// In check mode, the connections that the node does not show as carried.
    foreseen: Vec<Entry>,
    /// In check mode, the addresses that the node still has.
    leaving: BTreeSet<IpAddr>,
    /// The families of the connections that `ipvs_purge` has yet to carry.
    awaiting: BTreeSet<Family>,
}

impl<'a> Carry<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self {
            options,
            counts: Connections::default(),
            losses: Vec::new(),
            superseded: BTreeSet::new(),
            has_counted_translated: false,
            paused: None,
            added: Remains::default(),
            foreseen: Vec::new(),
            leaving: BTreeSet::new(),
            awaiting: BTreeSet::new(),
        }
    }

    /// Carries the connections that a killed run left without an entry. Those whose service is
    /// still there are IPVS's as before.
    pub fn resume(&mut self, report: &mut Report) -> Result<()> {
        let mut waiting = record::read(report);
        if self.options.keeps_connections && !waiting.is_empty() {
            let services = ipvs::list()?;
            let served: BTreeSet<_> = services.iter().filter_map(VirtualService::portal).collect();
            waiting.retain(|entry| !served.contains(&entry.original.portal(TCP)));
            let missing = entries::still_missing(&waiting, &flows(|it| it.protocol == TCP)?);
            self.lose(
                missing.displaced,
                "they sent a packet after a run was killed",
            );
            self.install(Remains::for_connections(
                [].into(),
                families(&missing.entries),
            ))?;
            let before = self.counts.carried;
            self.create(&missing.entries, entries::encode(&missing.entries))?;
            report.changed |= self.counts.carried > before;
        }
        if !self.options.check_mode {
            while_busy(self.options.patience, remains::delete_abandoned_tables)?;
            record::remove()?;
        }
        Ok(())
    }

    /// Call before the rules go, where the IPVS services outlast them. IPVS does not keep conntrack
    /// at work, and a masqueraded connection needs it.
    pub fn keep_tracking(&mut self, node: &Node, plan: &Plan) -> Result<()> {
        if !self.options.keeps_connections || self.options.policy.keep.is_some() {
            return Ok(());
        }
        let open = active(plan.evidence.going(&node.services, &self.options.policy))?;
        self.awaiting = open.keys().map(|it| Family::of(it.address)).collect();
        if self.awaiting.is_empty() || plan.is_empty() || limits::obstacle().is_some() {
            return Ok(());
        }
        self.install(Remains::for_connections([].into(), self.awaiting.clone()))
    }

    /// Call before the plan's services and addresses go; it deletes those services that have
    /// connections. While the result lives, a new connection to IPVS waits and is not refused.
    pub fn hand_over(&mut self, plan: &Plan, report: &mut Report) -> Result<Option<Temporary>> {
        if plan.services.is_empty() && plan.link.is_none() && plan.addresses.is_empty() {
            return Ok(None);
        }
        let going: BTreeSet<_> = plan.services.iter().copied().collect();
        let busy = active(going.iter().copied())?;
        let open_at_first: usize = busy.values().sum();
        if !self.options.keeps_connections {
            self.cut(
                open_at_first,
                "they go through IPVS, and keep_connections is off",
                report,
            );
            return Ok(None);
        }
        let gate = match self.close_gate(&going)? {
            Ok(gate) => gate,
            Err(obstacle) => {
                self.lose(open_at_first, obstacle);
                return Ok(None);
            }
        };
        let (udp, tcp): (Vec<_>, Vec<_>) = flows(|it| going.contains(&it))?
            .into_iter()
            .filter(entries::is_ipvs_flow)
            .partition(|flow| flow.protocol == UDP);
        let mut open = entries::of_open(tcp);
        limits::check_count(open.len())?;
        // Some may have opened or closed while the flows were listed.
        let still_open = active(busy.into_keys())?.values().sum();
        let unseen = open_at_first.min(still_open).saturating_sub(open.len());
        let unseen = confirm_unseen(unseen, &going)?;
        let reason = "they are SCTP, or conntrack has no entry for them in its default zone";
        self.lose(unseen, reason);

        self.hold_addresses(plan, &mut open)?;
        if self.options.check_mode {
            self.create(&open, Vec::new())?;
            return Ok(None);
        }
        // Their next packets then go to the new mode. IPVS would drop one on losing the service.
        let udp: Vec<_> = udp.into_iter().map(|flow| flow.key).collect();
        conntrack::delete(&udp, &mut |_| {}).context("cannot delete a conntrack flow")?;
        if !open.is_empty() {
            record::write(&open, report);
            self.move_over(&open, report)?;
            record::remove()?;
        }
        Ok(gate)
    }

    /// Call last. Removes what carried connections needed, but for what an open one still does.
    /// Returns what went that was there before this run.
    pub fn tidy(&mut self, report: &mut Report) -> Result<Remains> {
        let mut present = while_busy(self.options.patience, Remains::find)?;
        present.extend(&self.added);
        let outdated = &self.superseded - &self.added.sockets;
        if present.is_empty() {
            return Ok(present);
        }
        let mut users = present.users()?;
        let mut needed = Remains::default();
        if self.options.keeps_connections {
            // An earlier switch may have left routes, before the replacement was turned on.
            if let Some(reason) = self.obstacle_to_routes()? {
                self.lose(std::mem::take(&mut users).len(), reason);
            }
            let mut local: BTreeSet<_> = addresses()?.iter().map(|it| it.net.addr()).collect();
            local.retain(|address| !self.leaving.contains(address));
            let (mut in_use, mut sockets) = (self.awaiting.clone(), BTreeSet::new());
            // Any mode of kube-proxy keeps netfilter translating, and serves UDP sockets.
            if self.is_removal() {
                in_use.extend(families(&self.foreseen));
                in_use.extend(self.families_to_translate()?);
                sockets = udp::still_open(&(&present.sockets - &outdated))?;
            }
            needed = present
                .needed_by(&users, &local, in_use)
                .with_sockets(sockets);
            needed.explain(report)?;
        } else {
            self.abandon(&present, &users, report)?;
        }
        if !self.options.check_mode {
            present.reduce_to(&needed)?;
            udp::delete_flows(&(&(&present.sockets | &outdated) - &needed.sockets))?;
        }
        Ok(present.without(&needed).without(&self.added))
    }

    /// After a failure, removes what this run added in vain.
    pub fn take_back(&mut self, report: &mut Report) {
        if !self.added.is_empty()
            && let Err(error) = self.tidy(report)
        {
            report.warn(format!("{error:#}; the next purge removes what is left"));
        }
    }

    /// Whether a flow to a removed Service stays, whatever the option `conntrack` says.
    pub fn spares(&self, flow: &Flow) -> bool {
        let is_foreseen = self.options.check_mode && flow.is_open() && entries::is_ipvs_flow(flow);
        self.options.keeps_connections && (is_carried(flow) || is_foreseen || self.holds(flow))
    }

    /// A sentence for the module's message, or nothing.
    pub fn summary(&self) -> String {
        let Connections {
            kept,
            carried,
            lost,
        } = self.counts;
        let pause = self.paused.map_or(String::new(), |pause| {
            format!(", with a pause of {:.2} s", pause.as_secs_f64())
        });
        match kept + lost {
            0 => String::new(),
            _ => {
                format!(" Open connections: {kept} kept, {carried} carried and {lost} lost{pause}.")
            }
        }
    }

    fn is_removal(&self) -> bool {
        matches!(self.options.policy.keep, None | Some(Mode::Userspace))
    }

    /// The inner error says why this node cannot carry connections.
    fn close_gate(&self, going: &BTreeSet<Portal>) -> Result<Result<Option<Temporary>, String>> {
        if let Some(obstacle) = limits::obstacle() {
            return Ok(Err(obstacle));
        }
        if going.is_empty() || self.options.check_mode {
            return Ok(Ok(None));
        }
        let gate = Temporary::write_on_any_kernel(tables::gate(going))
            .context("cannot hold back new connections to IPVS")?;
        Ok(Ok(Some(gate)))
    }

    /// A socket on the host has the Service's address as its own. All of the addresses stay local
    /// at first, since until the device goes a new socket may take any of them.
    fn hold_addresses(&mut self, plan: &Plan, open: &mut Vec<Entry>) -> Result<()> {
        let mut held = remains::leaving(plan, &addresses()?);
        if self.options.check_mode {
            self.leaving.clone_from(&held);
        }
        if let Some(reason) = self.obstacle_to_routes()? {
            let before = open.len();
            open.retain(|entry| !held.contains(&entry.original.source.ip()));
            self.lose(before - open.len(), reason);
            held.clear();
        }
        self.install(Remains::for_connections(held, families(open)))
    }

    /// Why the connections that need a local route are lost.
    fn obstacle_to_routes(&self) -> Result<Option<String>> {
        let device = routing_replacement()?.filter(|_| self.options.policy.keep.is_none());
        Ok(device.map(|it| format!("they start on the host, whose Services go through {it} now")))
    }

    fn install(&mut self, mut wanted: Remains) -> Result<()> {
        let mut present = while_busy(self.options.patience, Remains::find)?;
        let is_outdated =
            |it: &HeldSocket| self.superseded.contains(it) && !self.added.sockets.contains(it);
        present.sockets.retain(|it| !is_outdated(it));
        self.added.extend(&wanted.without(&present));
        wanted.extend(&present);
        if !self.options.check_mode {
            wanted.install()?;
        }
        Ok(())
    }

    fn move_over(&mut self, open: &[Entry], report: &mut Report) -> Result<()> {
        let busy: BTreeSet<_> = open.iter().map(|it| it.original.portal(TCP)).collect();
        let (busy, requests) = (Vec::from_iter(busy), entries::encode(open));
        // A hang-up or an interrupt waits until every connection has its entry again.
        let _signals = signals::Deferred::begin()?;
        let _pause = Temporary::write_on_any_kernel(tables::pause(open))
            .context("cannot pause the open connections")?;
        let start = Instant::now();
        let deleted = ipvs::delete(&busy, &mut |_| report.count_removed(kind::SERVICES, 1));
        self.create(open, requests)?;
        self.paused = Some(start.elapsed());
        deleted.context("cannot delete an IPVS service")
    }

    fn create(&mut self, wanted: &[Entry], requests: Vec<conntrack::Creation>) -> Result<()> {
        let mut refused = BTreeMap::new();
        if self.options.check_mode {
            self.foreseen.extend(wanted);
        } else {
            refused = entries::create(requests).context("cannot create a conntrack entry")?;
        }
        let created = wanted.len() - refused.values().sum::<usize>();
        self.counts.carried += created;
        self.counts.kept += created;
        for (code, count) in refused {
            let reason = match Errno::from_raw(code) {
                Errno::EEXIST => "another flow has their addresses and ports".into(),
                error => format!("the kernel refused their conntrack entries ({error})"),
            };
            self.lose(count, reason);
        }
        Ok(())
    }

    /// For those that were to be kept.
    fn lose(&mut self, count: usize, reason: impl Into<String>) {
        self.counts.lost += count;
        self.losses
            .extend((count > 0).then(|| (count, reason.into())));
    }

    /// For those that the options give up.
    fn cut(&mut self, count: usize, reason: &str, report: &mut Report) {
        self.counts.lost += count;
        if count > 0 {
            report.warn(not_kept(count, reason));
        }
    }

    pub fn warn_of_losses(&self, report: &mut Report) {
        for (count, reason) in &self.losses {
            report.warn(not_kept(*count, reason));
        }
    }
}

pub fn not_kept(count: usize, reason: &str) -> String {
    format!("{count} of the open connections cannot be kept: {reason}")
}

fn families(entries: &[Entry]) -> BTreeSet<Family> {
    entries.iter().map(|it| it.original.family()).collect()
}

fn active(services: impl IntoIterator<Item = Portal>) -> Result<BTreeMap<Portal, usize>> {
    ipvs::active(services).context("cannot count IPVS's connections")
}

/// IPVS also counts handshakes that never end, as when a client uses a port again through the new
/// mode. Its list of connections tells them apart. Of a very long one, the start must do.
fn confirm_unseen(estimate: usize, going: &BTreeSet<Portal>) -> Result<usize> {
    const MOST_READ: usize = 20_000;
    if estimate == 0 {
        return Ok(0);
    }
    let listed: Vec<_> = ipvs::connections()?
        .take(MOST_READ)
        .collect::<Result<_>>()?;
    // Listed afterwards, so that one that opened meanwhile is among them.
    let tracked = flows(|it| it.protocol == TCP && going.contains(&it))?.into_iter();
    let tracked = tracked
        .filter(entries::is_ipvs_flow)
        .map(|it| it.entry.original);
    let seen = BTreeSet::from_iter(tracked.map(|it| (it.source, it.portal(TCP))));
    let established = listed
        .iter()
        .filter(|it| it.is_established && going.contains(&it.service));
    let unseen = established.filter(|it| !seen.contains(&(it.client, it.service)));
    Ok(match unseen.count() {
        count @ 1.. if listed.len() == MOST_READ => estimate.max(count),
        count => count,
    })
}

fn flows(wanted: impl Fn(Portal) -> bool) -> Result<Vec<Flow>> {
    if conntrack::is_empty()? {
        return Ok(Vec::new());
    }
    let found = conntrack::find(wanted).context("cannot list the conntrack flows")?;
    Ok(found.unwrap_or_default())
}

/// The addresses whose local routes keep the host from a replacement, until a removal's purge.
pub fn routes_in_the_way() -> Result<Vec<IpAddr>> {
    match routing_replacement()? {
        Some(_) => remains::routes(),
        None => Ok(Vec::new()),
    }
}

/// Deletes those of them that no socket needs any more, as every purge would.
pub fn clear_the_way(patience: Duration) -> Result<()> {
    if routes_in_the_way()?.is_empty() {
        return Ok(());
    }
    while_busy(patience, Remains::find)?.delete_unused_routes()
}

/// A local route would take every new connection of the host's away from it.
fn routing_replacement() -> Result<Option<&'static str>> {
    let mut plugins = data_planes()?.into_iter();
    let routed_to = plugins.find(|it| it.is_routed_to_by(Origin::Host));
    Ok(routed_to.map(|it| it.device))
}
