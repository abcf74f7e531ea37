//! One look at the node. It reads no more than the plan needs.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};

use super::nft_chains::Wanted;
use super::retry::{PATIENCE, poll, while_busy};
use super::{cni, nft_chains};
use crate::kernel::link::Links;
use crate::kernel::nftables::{Ruleset, TableHeader};
use crate::kernel::xtables::{self, LegacyTable};
use crate::kernel::{SetNames, address, ip_at, ipset, ipvs, nfacct, sysctl};
use crate::model::{Address, Backend, Family, NativeTable, Node, Rule, Table, Values};
use crate::network_plugins::{self, DataPlane};
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::{Mode, Notes, Policy, catalog, chains, entrances, frontends, sets};

/// The node, and the handles through which to change exactly what was seen.
pub struct Observation {
    pub node: Node,
    pub ruleset: Option<Ruleset>,
    /// In step with the first of the node's tables.
    pub legacy: Vec<LegacyTable>,
    needs: Needs,
}

/// The nftables part of an observation, which a later look with the same policy can take over.
pub struct NftPart {
    ruleset: Ruleset,
    tables: Vec<Table>,
    native_tables: Vec<NativeTable>,
    needs: Needs,
}

/// What decides, besides the policy, how much of the tables is read.
#[derive(Default, PartialEq)]
struct Needs {
    set_names: SetNames,
    mark_users: Vec<String>,
    /// A rule in any table may be what uses one of kube-proxy's sets or counters.
    every_table: bool,
    firewalls: bool,
    cluster_ips: bool,
    chains: Wanted,
}

impl Observation {
    pub fn into_nft_part(mut self) -> Option<NftPart> {
        Some(NftPart {
            ruleset: self.ruleset?,
            tables: self.node.tables.split_off(self.legacy.len()),
            native_tables: self.node.native_tables,
            needs: self.needs,
        })
    }
}

impl NftPart {
    /// `None` if it no longer holds. Then it adds nothing to the node.
    fn add_to(mut self, node: &mut Node, needs: &Needs) -> Option<Ruleset> {
        self.ruleset.overlook_own_writes();
        (self.needs == *needs && self.ruleset.ensure_unchanged().is_ok()).then(|| {
            node.tables.extend(self.tables);
            node.native_tables = self.native_tables;
            self.ruleset
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Part(Wanted),
    Whole,
    WithFirewalls(Wanted),
}

/// Observes and plans. `Busy` if another program changed the node meanwhile.
///
/// Rules that were just deleted hold their sets for a moment more, so
/// references that nothing explains get a second to go away.
pub fn look(policy: &Policy, scope: Scope) -> Result<(Observation, Plan)> {
    look_until_settled(policy, scope, Depth::Whole, None)
}

/// May miss the chains of a large table that nothing jumps to, and then plans only a part of the
/// work. The kernel refuses that plan if one of those chains uses what it deletes.
pub fn look_quickly(
    policy: &Policy,
    scope: Scope,
    earlier: Option<NftPart>,
) -> Result<(Observation, Plan)> {
    look_until_settled(policy, scope, in_part(policy, Wanted::Reachable), earlier)
}

/// As `look_quickly`, with the plan for the whole work. That tells what to detach, and must not be
/// carried out.
pub fn look_ahead(policy: &Policy, earlier: Option<NftPart>) -> Result<(Observation, Plan)> {
    let (mut seen, mut plan) = look_quickly(policy, Scope::Both, earlier)?;
    if plan.is_partial {
        let tables = seen.node.tables.iter_mut();
        let were_partial = Vec::from_iter(tables.map(|it| std::mem::take(&mut it.is_partial)));
        plan = Plan::new(&seen.node, policy, Scope::Both);
        for (table, is_partial) in seen.node.tables.iter_mut().zip(were_partial) {
            table.is_partial = is_partial;
        }
    }
    Ok((seen, plan))
}

/// Finds the Services' addresses, but not every Service's chains. Its plan must not be carried out.
pub fn look_at_entrances(policy: &Policy) -> Result<(Observation, Plan)> {
    look_until_settled(
        policy,
        Scope::Both,
        in_part(policy, Wanted::Entrances),
        None,
    )
}

fn in_part(policy: &Policy, wanted: Wanted) -> Depth {
    // No refusal would guard a rule in a chain that the kept mode shares.
    match policy.keep {
        None | Some(Mode::Nftables) => Depth::Part(wanted),
        _ => Depth::Whole,
    }
}

/// For check mode. It does not list a very large table for the sake of its stale chains.
pub fn preview(policy: &Policy, scope: Scope) -> Result<(Observation, Plan)> {
    preview_at(policy, scope, Depth::Part)
}

/// A `preview` that also reads the firewalls that hold nothing of kube-proxy's.
pub fn look_at_firewalls_too(policy: &Policy) -> Result<(Observation, Plan)> {
    preview_at(policy, Scope::Both, Depth::WithFirewalls)
}

fn preview_at(
    policy: &Policy,
    scope: Scope,
    depth: fn(Wanted) -> Depth,
) -> Result<(Observation, Plan)> {
    let (seen, plan) = look_until_settled(policy, scope, depth(Wanted::Preview), None)?;
    // "Nothing to do" needs every chain.
    if plan.is_empty() && seen.node.tables.iter().any(|it| it.unlisted > 0) {
        return look_until_settled(policy, scope, depth(Wanted::All), None);
    }
    Ok((seen, plan))
}

/// The network plugins whose devices the node has.
pub fn data_planes() -> Result<Vec<DataPlane>> {
    let (links, mut found) = (Links::open()?, Vec::new());
    for plugin in network_plugins::data_planes() {
        found.extend(links.find(plugin.device)?.map(|_| plugin));
    }
    Ok(found)
}

/// Each pod that starts or ends can interrupt the listing.
pub fn addresses() -> Result<Vec<Address>> {
    while_busy(PATIENCE, address::list).context("cannot list the addresses")
}

/// Far quicker than a look.
pub fn has_native_table() -> Result<bool> {
    let tables = Ruleset::open()?.map(|mut it| it.tables()).transpose()?;
    Ok(tables.iter().flatten().any(is_native))
}

fn look_until_settled(
    policy: &Policy,
    scope: Scope,
    depth: Depth,
    mut earlier: Option<NftPart>,
) -> Result<(Observation, Plan)> {
    const SECOND: Duration = Duration::from_secs(1);
    let look = || {
        let seen = observe(policy, scope, depth, earlier.take())?;
        let plan = Plan::new(&seen.node, policy, scope);
        Ok((seen, plan))
    };
    let is_final = |it: &Result<(_, Plan)>| !matches!(it, Ok((_, plan)) if plan.has_unseen_users);
    poll(SECOND, SECOND, look, is_final)
}

fn observe(
    policy: &Policy,
    scope: Scope,
    depth: Depth,
    earlier: Option<NftPart>,
) -> Result<Observation> {
    let links = Links::open()?;
    let mut node = Node {
        sets: ipset::list(sets::needs_members).context("cannot list the ipsets")?,
        services: ipvs::list().context("cannot list the IPVS services")?,
        ipvs_link: links
            .find(catalog::IPVS_LINK)
            .context("cannot look up devices")?,
        router_link: links
            .find(catalog::ROUTER_LINK)
            .context("cannot look up devices")?,
        addresses: address::list().context("cannot list the addresses")?,
        ..Node::default()
    };
    let own_sets = node
        .sets
        .iter()
        .map(|set| set.name.as_str())
        .filter(|it| catalog::proxy_set(it).is_some());
    let set_names = ipset::indexes(own_sets).context("cannot look up the ipsets")?;
    if scope == Scope::Ipvs && set_names.is_empty() && node.services.is_empty() {
        return Ok(Observation {
            node,
            ruleset: None,
            legacy: Vec::new(),
            needs: Needs::default(),
        });
    }

    node.counters = nfacct::list().context("cannot list the nfacct counters")?;
    node.mark_users = cni::mark_users(&mut node.unread_runtime_configs)?;
    node.uplinks = address::uplinks().context("cannot list the routes")?;
    for link in node.addresses.iter().map(|it| it.link) {
        node.devices.entry(link).or_insert_with(|| {
            let name = address::device_name(link);
            name.map(|it| Values::of_device(&it)).unwrap_or_default()
        });
    }
    node.routes_localnet = sysctl::read(catalog::ROUTE_LOCALNET)?.is_some_and(|value| value != "0");
    let holds_counter = node
        .counters
        .iter()
        .any(|it| it.references > 0 && catalog::COUNTERS.contains(&it.name.as_str()));
    let needs = Needs {
        every_table: holds_counter || !set_names.is_empty(),
        firewalls: matches!(depth, Depth::WithFirewalls(_)),
        cluster_ips: matches!(
            depth,
            Depth::WithFirewalls(_) | Depth::Part(Wanted::Entrances)
        ),
        chains: match depth {
            Depth::Part(wanted) | Depth::WithFirewalls(wanted) if set_names.is_empty() => wanted,
            _ => Wanted::All,
        },
        set_names,
        mark_users: node.mark_users.clone(),
    };
    let reader = Reader {
        policy,
        needs: &needs,
    };
    let wants = |backend| policy.only_backend.is_none_or(|only| only == backend);
    let legacy = if wants(Backend::Legacy) {
        reader.legacy(&mut node)?
    } else {
        Vec::new()
    };
    // Last, since any commit from here on spoils the attempt.
    let mut ruleset = earlier.and_then(|it| it.add_to(&mut node, &needs));
    if ruleset.is_none() && wants(Backend::Nft) {
        ruleset = reader
            .nft(&mut node)
            .context("cannot read the nftables ruleset")?;
    }
    Ok(Observation {
        node,
        ruleset,
        legacy,
        needs,
    })
}

struct Reader<'a> {
    policy: &'a Policy,
    needs: &'a Needs,
}

impl Reader<'_> {
    fn legacy(&self, node: &mut Node) -> Result<Vec<LegacyTable>> {
        let mut sources = Vec::new();
        for (family, name) in xtables::table_names()? {
            let mut table = Table::new(Backend::Legacy, family, &name);
            let failed = format!("cannot read the table {table}");
            let source = LegacyTable::read(family, name).context(failed.clone())?;
            table.chains = source.blob.chains();
            if self.matters(&table) {
                self.read_rules(&mut table, |_, chain| {
                    source.blob.rules(chain, &self.needs.set_names)
                })
                .context(failed)?;
            }
            node.tables.push(table);
            sources.push(source);
        }
        Ok(sources)
    }

    fn nft(&self, node: &mut Node) -> Result<Option<Ruleset>> {
        let Some(mut ruleset) = Ruleset::open()? else {
            return Ok(None);
        };
        let headers = ruleset.tables()?;
        for (family, is_inet) in Family::BOTH
            .into_iter()
            .flat_map(|it| [(it, false), (it, true)])
        {
            let is_wanted = |header: &&TableHeader| {
                let is_firewall = self.needs.firewalls && !header.is_dormant && !is_native(header);
                (header.family, header.is_inet) == (family, is_inet)
                    && (is_shared(header.is_inet, &header.name) || is_firewall)
            };
            let table = |header: &TableHeader| Table {
                is_inet,
                ..Table::new(Backend::Nft, family, &header.name)
            };
            let mut tables: Vec<_> = headers.iter().filter(is_wanted).map(table).collect();
            nft_chains::find(&mut ruleset, &mut tables, self.needs.chains)?;
            for mut table in tables {
                // Only a deletion must wait for the chains that were not found.
                table.is_partial &= self.needs.chains != Wanted::Entrances;
                if is_shared(is_inet, &table.name) {
                    if self.matters(&table) {
                        ruleset.read_maps(&mut table)?;
                        self.read_rules(&mut table, |table, chain| {
                            ruleset.rules(table, chain, &self.needs.set_names)
                        })?;
                    }
                    node.tables.push(table);
                } else if table.chains.iter().any(|it| it.filters_arrivals()) {
                    read_input_rules(&mut ruleset, &mut table)?;
                    node.other_firewalls.push(table);
                }
            }
        }
        for header in headers.into_iter().filter(is_native) {
            let (mut found, mut cluster_ips) = (Vec::new(), Vec::new());
            for map in catalog::NATIVE_FRONTEND_MAPS {
                ruleset.keys(&header, map, |key| {
                    found.extend(frontends::of_map_key(header.family, key))
                })?;
            }
            if self.needs.cluster_ips {
                ruleset.keys(&header, catalog::NATIVE_CLUSTER_IPS, |key| {
                    cluster_ips.extend(ip_at(header.family, key))
                })?;
            }
            node.native_tables.push(NativeTable {
                family: header.family,
                name: header.name,
                locked: header.locked,
                frontends: found,
                cluster_ips,
            });
        }
        ruleset.ensure_unchanged()?;
        Ok(Some(ruleset))
    }

    fn matters(&self, table: &Table) -> bool {
        self.needs.every_table
            || self.needs.firewalls && table.name != "nat"
            || chains::is_concerned(table, self.policy)
    }

    /// Reads all but the per-Service chains, then those of them that turn out to stay.
    fn read_rules(
        &self,
        table: &mut Table,
        mut read: impl FnMut(&Table, usize) -> Result<Vec<Rule>>,
    ) -> Result<()> {
        let all = 0..table.chains.len();
        let mut wanted: Vec<_> = all
            .filter(|it| chains::is_always_read(table, &table.chains[*it]))
            .collect();
        while !wanted.is_empty() {
            for chain in wanted {
                let mut rules = read(table, chain)?;
                // A detached node is judged as it is once it is attached again.
                rules.retain(|it| it.comment != entrances::DETACHED);
                table.chains[chain].rules = Some(rules);
            }
            wanted = chains::judge(
                table,
                self.policy,
                &self.needs.mark_users,
                &mut Notes::default(),
            )
            .unread;
        }
        Ok(())
    }
}

/// One of iptables' tables.
fn is_shared(is_inet: bool, name: &str) -> bool {
    !is_inet && Table::NAMES.contains(&name)
}

fn is_native(table: &TableHeader) -> bool {
    !table.is_inet && table.name == catalog::NATIVE_TABLE
}

/// Reads the chains that filter what arrives, and those that they reach.
fn read_input_rules(ruleset: &mut Ruleset, table: &mut Table) -> Result<()> {
    ruleset.read_maps(table)?;
    let names = table.chains.iter().map(|chain| chain.name.clone());
    let mut unread: HashMap<_, _> = names.zip(0..).collect();
    let on_hooks = table.chains.iter().filter(|it| it.filters_arrivals());
    let mut wanted: Vec<_> = on_hooks.filter_map(|it| unread.remove(&it.name)).collect();
    while let Some(chain) = wanted.pop() {
        let rules = ruleset.rules(table, chain, &SetNames::new())?;
        let reached = rules.iter().flat_map(Rule::reached_chains);
        wanted.extend(reached.filter_map(|name| unread.remove(name)));
        table.chains[chain].rules = Some(rules);
    }
    Ok(())
}
