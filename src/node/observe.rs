//! One look at the node. It reads no more than the plan needs.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use super::files;
use crate::kernel::link::Links;
use crate::kernel::nftables::Ruleset;
use crate::kernel::xtables::{self, LegacyTable};
use crate::kernel::{SetNames, address, ipset, ipvs, nfacct, sysctl};
use crate::model::{Backend, Family, NativeTable, Node, Rule, Table};
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::{Notes, Policy, catalog, chains, frontends, sets};

const CNI_CONFIGS: [&str; 3] = [
    "/etc/cni/net.d/*.conf",
    "/etc/cni/net.d/*.conflist",
    "/etc/cni/net.d/*.json",
];

/// The node, and the handles through which to change exactly what was seen.
pub struct Observation {
    pub node: Node,
    pub ruleset: Option<Ruleset>,
    /// In step with the first of the node's tables.
    pub legacy: Vec<LegacyTable>,
}

/// Observes and plans. `Busy` if another program changed the node meanwhile.
///
/// Rules that were just deleted hold their sets for a moment more, so
/// references that nothing explains get a second to go away.
pub fn look(policy: &Policy, scope: Scope) -> Result<(Observation, Plan)> {
    let mut pauses = [20, 80, 300, 600].into_iter().map(Duration::from_millis);
    loop {
        let seen = observe(policy, scope)?;
        let plan = Plan::new(&seen.node, policy, scope);
        let Some(pause) = pauses.next().filter(|_| plan.has_unseen_users) else {
            return Ok((seen, plan));
        };
        drop(seen);
        sleep(pause);
    }
}

fn observe(policy: &Policy, scope: Scope) -> Result<Observation> {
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
        });
    }

    node.counters = nfacct::list().context("cannot list the nfacct counters")?;
    node.mark_users = mark_users()?;
    node.routes_localnet = sysctl::read(catalog::ROUTE_LOCALNET)?.is_some_and(|value| value != "0");
    let holds_counter = node
        .counters
        .iter()
        .any(|it| it.references > 0 && catalog::COUNTERS.contains(&it.name.as_str()));
    let reader = Reader {
        policy,
        reads_every_table: holds_counter || !set_names.is_empty(),
        set_names,
        mark_users: node.mark_users.clone(),
    };
    let wants = |backend| policy.only_backend.is_none_or(|only| only == backend);
    let legacy = if wants(Backend::Legacy) {
        reader.legacy(&mut node)?
    } else {
        Vec::new()
    };
    // Last, since any commit from here on spoils the attempt.
    let ruleset = if wants(Backend::Nft) {
        reader
            .nft(&mut node)
            .context("cannot read the nftables ruleset")?
    } else {
        None
    };
    Ok(Observation {
        node,
        ruleset,
        legacy,
    })
}

struct Reader<'a> {
    policy: &'a Policy,
    set_names: SetNames,
    mark_users: Vec<String>,
    /// A rule in any table may be what uses one of kube-proxy's sets or counters.
    reads_every_table: bool,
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
                    source.blob.rules(chain, &self.set_names)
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
        for family in Family::BOTH {
            let shared = headers
                .iter()
                .filter(|it| it.family == family && Table::NAMES.contains(&it.name.as_str()));
            let mut tables: Vec<_> = shared
                .map(|it| Table::new(Backend::Nft, family, &it.name))
                .collect();
            if !tables.is_empty() {
                ruleset.read_chains(family, &mut tables)?;
            }
            for table in tables.iter_mut().filter(|table| self.matters(table)) {
                ruleset.read_maps(table)?;
                self.read_rules(table, |table, chain| {
                    ruleset.rules(table, chain, &self.set_names)
                })?;
            }
            node.tables.extend(tables);
        }
        for header in headers
            .into_iter()
            .filter(|header| header.name == catalog::NATIVE_TABLE)
        {
            let mut found = Vec::new();
            for map in catalog::NATIVE_FRONTEND_MAPS {
                ruleset.keys(&header, map, |key| {
                    found.extend(frontends::of_map_key(header.family, key))
                })?;
            }
            let (family, locked) = (header.family, header.locked);
            node.native_tables.push(NativeTable {
                family,
                name: header.name,
                locked,
                frontends: found,
            });
        }
        ruleset.ensure_unchanged()?;
        Ok(Some(ruleset))
    }

    fn matters(&self, table: &Table) -> bool {
        self.reads_every_table || chains::is_concerned(table, self.policy)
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
                table.chains[chain].rules = Some(read(table, chain)?);
            }
            wanted =
                chains::judge(table, self.policy, &self.mark_users, &mut Notes::default()).unread;
        }
        Ok(())
    }
}

/// portmap's `externalSetMarkChain` needs the chain for the next pod, though no rule shows it yet.
fn mark_users() -> Result<Vec<String>> {
    let quoted = format!("\"{}\"", catalog::MARK_MASQ);
    let mut users = Vec::new();
    for pattern in CNI_CONFIGS {
        for path in files::matching(Path::new(pattern))? {
            let bytes = files::read(&path, files::LARGEST_CONFIG)
                .with_context(|| format!("cannot read the CNI config {}", path.display()))?;
            if bytes.is_some_and(|bytes| encoding_rs::UTF_8.decode(&bytes).0.contains(&quoted)) {
                users.push(path.display().to_string());
            }
        }
    }
    Ok(users)
}
