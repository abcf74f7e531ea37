//! What stays on a node for as long as a carried connection needs it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};

use super::tables::{self, GATE, HeldSocket, LASTING, PAUSE};
use super::udp;
use crate::ansible::{Report, sample};
use crate::kernel::link::Links;
use crate::kernel::nftables::{Ruleset, TableHeader};
use crate::kernel::route::{self, Mark};
use crate::kernel::{own_table, sockets};
use crate::model::{Address, Family, Link};
use crate::node::describe::{abridged, kind, section};
use crate::node::{felix, observe};
use crate::ownership::plan::Plan;

/// A routing protocol number that no known program uses.
const ROUTES: Mark = Mark {
    protocol: 117,
    metric: 117_117,
};
/// Felix applies no pod's ingress policy to what IPVS serves on an address of the host, and takes
/// a local route for one unless its device is named like a pod's.
const BESIDE_FELIX: &str = "cali-unproxy";
const MOST_NAMED: usize = 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Remains {
    pub(super) tables: BTreeSet<Family>,
    /// The Service addresses that a route keeps local.
    routes: BTreeSet<IpAddr>,
    pub(super) sockets: BTreeSet<HeldSocket>,
}

impl Remains {
    /// `Busy` if another program changed the node meanwhile.
    pub fn find() -> Result<Self> {
        let mut found = Self::default();
        if let Some(mut ruleset) = Ruleset::open()? {
            for table in ruleset
                .tables()?
                .into_iter()
                .filter(|it| it.name == LASTING)
            {
                found.tables.insert(table.family);
                found.sockets.extend(udp::held(&mut ruleset, table.family)?);
            }
        }
        found.routes.extend(routes()?);
        Ok(found)
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.routes.is_empty()
    }

    pub fn count(&self, report: &mut Report) {
        report.count_removed(kind::CONNECTION_TABLES, self.tables.len());
        report.count_removed(kind::CONNECTION_ROUTES, self.routes.len());
        report.count_removed(kind::CONNECTION_SOCKETS, self.sockets.len());
    }

    /// `tables` has the families whose connections need netfilter kept at work.
    pub(super) fn for_connections(routes: BTreeSet<IpAddr>, mut tables: BTreeSet<Family>) -> Self {
        tables.extend(routes.iter().copied().map(Family::of));
        Self {
            tables,
            routes,
            ..Self::default()
        }
    }

    pub(super) fn with_sockets(mut self, sockets: BTreeSet<HeldSocket>) -> Self {
        self.tables
            .extend(sockets.iter().map(|it| it.ends.family()));
        Self { sockets, ..self }
    }

    /// The address of each socket on the host that depends on one of the routes.
    pub(super) fn users(&self) -> Result<Vec<IpAddr>> {
        if self.routes.is_empty() {
            return Ok(Vec::new());
        }
        let mut addresses = sockets::local_addresses()?;
        addresses.retain(|address| self.routes.contains(address));
        Ok(addresses)
    }

    /// An address that is `local` on some device needs no route.
    pub(super) fn needed_by(
        &self,
        users: &[IpAddr],
        local: &BTreeSet<IpAddr>,
        carried: BTreeSet<Family>,
    ) -> Self {
        let routes = users.iter().filter(|it| !local.contains(it)).copied();
        let mut needed = Self::for_connections(routes.collect(), carried);
        needed.tables.retain(|family| self.tables.contains(family));
        needed
    }

    pub(super) fn extend(&mut self, other: &Self) {
        self.tables.extend(&other.tables);
        self.routes.extend(&other.routes);
        self.sockets.extend(&other.sockets);
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        Self {
            tables: &self.tables - &other.tables,
            routes: &self.routes - &other.routes,
            sockets: &self.sockets - &other.sockets,
        }
    }

    /// The tables come first, since they guard the addresses.
    pub(super) fn install(&self) -> Result<()> {
        /// Stands for wherever the default route leads. Nothing is sent there.
        const AFAR: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
        self.write_tables(&self.routes)?;
        let own = observe::addresses()?.into_iter().map(|it| it.net.addr());
        let mut own =
            own.filter(|it| it.is_ipv4() && !it.is_loopback() && !self.routes.contains(it));
        let source = route::source_towards(AFAR.into())?.or_else(|| own.next());
        let missing = Vec::from_iter(&self.routes - &routes()?.into_iter().collect());
        if missing.is_empty() {
            return Ok(());
        }
        let added = device_for_routes().and_then(|device| ROUTES.add(&missing, device, source));
        added.context("cannot keep a Service address local")
    }

    pub(super) fn reduce_to(&self, needed: &Self) -> Result<()> {
        let going = self.without(needed);
        delete_routes(&Vec::from_iter(going.routes.clone()))?;
        for family in going.tables {
            own_table::delete(family, LASTING)
                .with_context(|| format!("cannot delete table {family} {LASTING}"))?;
        }
        if going.routes.is_empty() && going.sockets.is_empty() {
            return Ok(());
        }
        needed.write_tables(&needed.routes)
    }

    pub(super) fn delete_unused_routes(&self) -> Result<()> {
        self.reduce_to(&Self {
            routes: self.users()?.into_iter().collect(),
            ..self.clone()
        })
    }

    pub(super) fn masquerade_too(mut self, mut sources: BTreeSet<IpAddr>) -> Result<()> {
        self.tables.extend(sources.iter().copied().map(Family::of));
        sources.extend(&self.routes);
        self.write_tables(&sources)
    }

    fn write_tables(&self, sources: &BTreeSet<IpAddr>) -> Result<()> {
        self.tables.iter().try_for_each(|family| {
            let mut table = tables::lasting(*family, &self.routes, sources);
            tables::add_sockets(&mut table, &self.sockets);
            own_table::write(&table)
                .with_context(|| format!("cannot write table {family} {LASTING}"))
        })
    }

    pub fn report_removed(&self, report: &mut Report) {
        self.count(report);
        let mut lines = abridged(self.routes.iter().map(|it| format!("route local {it}")));
        lines.extend(abridged(
            self.sockets
                .iter()
                .map(|it| format!("endpoint of UDP socket {}", it.ends)),
        ));
        lines.extend(self.tables.iter().map(|it| format!("table {it} {LASTING}")));
        section(&mut report.diff, "carried connections", lines);
    }

    pub(super) fn explain(&self, report: &mut Report) -> Result<()> {
        const REASON: &str =
            "needed by connections that were opened through kube-proxy, and harmless afterwards";
        for family in &self.tables {
            report.keep(format!("table {family} {LASTING}"), REASON);
        }
        for program in udp::by_program(self.sockets.iter().map(|it| it.ends))? {
            report.keep(
                format!("an endpoint for each UDP socket of {program}"),
                "it was connected through kube-proxy, and follows its Service again once the program connects anew",
            );
        }
        if !self.routes.is_empty() {
            let addresses = sample(&self.routes, MOST_NAMED, ", ");
            report.keep(format!("a local route for {addresses}"), REASON);
        }
        Ok(())
    }
}

pub(super) fn routes() -> Result<Vec<IpAddr>> {
    ROUTES.list().context("cannot list the routes")
}

/// The sockets keep their addresses, which the device now makes local. The tables stay as they are.
pub fn replace_routes(links: &Links, device: Link) -> Result<()> {
    let held = routes()?;
    for address in &held {
        let added = links.add_address(device, *address);
        added.with_context(|| format!("cannot add the address {address}"))?;
    }
    delete_routes(&held)
}

fn device_for_routes() -> Result<u32> {
    if !felix::has_rules()? {
        return Ok(route::LOOPBACK_DEVICE);
    }
    let links = Links::open()?;
    links.add_dummy(BESIDE_FELIX)?;
    let device = links.find(BESIDE_FELIX)?.context("its device has gone")?;
    links.set_up(device)?;
    Ok(device.index)
}

/// Their device goes with the last.
fn delete_routes(going: &[IpAddr]) -> Result<()> {
    ROUTES.delete(going).context("cannot delete a route")?;
    let links = Links::open()?;
    if let Some(device) = links.find(BESIDE_FELIX)?.filter(|it| it.is_dummy)
        && routes()?.is_empty()
    {
        links.delete(device)?;
    }
    Ok(())
}

/// Those that a killed run leaves on a kernel that does not delete them with their process.
pub(super) fn delete_abandoned_tables() -> Result<()> {
    let all = Ruleset::open()?.map(|mut it| it.tables()).transpose()?;
    for TableHeader {
        family,
        name,
        locked,
        ..
    } in all.into_iter().flatten()
    {
        if !locked && [GATE, PAUSE].contains(&name.as_str()) {
            own_table::delete(family, &name)
                .with_context(|| format!("cannot delete table {family} {name}"))?;
        }
    }
    Ok(())
}

/// The addresses that are no longer the node's once the plan is carried out.
pub(super) fn leaving(plan: &Plan, addresses: &[Address]) -> BTreeSet<IpAddr> {
    let single: BTreeSet<_> = plan.addresses.iter().map(|it| (it.link, it.net)).collect();
    let (going, staying): (Vec<&Address>, Vec<_>) = addresses.iter().partition(|address| {
        plan.link.is_some_and(|link| link.index == address.link)
            || single.contains(&(address.link, address.net))
    });
    let bare = |some: Vec<&Address>| some.iter().map(|it| it.net.addr()).collect::<BTreeSet<_>>();
    &bare(going) - &bare(staying)
}
