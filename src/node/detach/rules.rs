//! Taking kube-proxy's rules out of the packets' path, and putting them back.
//!
//! Each chain through which packets enter gets a RETURN as its first rule. So every hook keeps its
//! place, netfilter goes on translating the open connections, and a kube-proxy that starts undoes
//! it by rewriting its chains. IPVS is kept from new connections by a table in front of it.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::libc;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::ansible::Report;
use crate::kernel::nftables::{Delete, Object, Ruleset};
use crate::kernel::own_table::{self, Temporary};
use crate::kernel::xtables::{self, LegacyTable, Lock};
use crate::kernel::{Busy, SetNames, error_code};
use crate::model::{Backend, Family, NamedChains, Table};
use crate::node::carry::tables::{self, DETACHING};
use crate::node::observe::{Observation, look};
use crate::node::retry::while_busy;
use crate::node::{flows, records};
use crate::ownership::entrances::{self, DETACHED};
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::{Policy, catalog};

/// It only says that an attempt is under way. The rules themselves show what is detached.
const RECORD: records::Kind = records::Kind {
    name: "detached",
    format: 1,
};

#[derive(Default, PartialEq)]
struct Places {
    entrances: Vec<NamedChains>,
    /// The families that may have a table in front of IPVS.
    gates: BTreeSet<Family>,
}

#[derive(Default)]
pub struct Detached {
    places: Places,
    gates: Vec<own_table::Table>,
    gate_owner: Option<Temporary>,
    /// Held from the detach on, so that no other program can delay the attach.
    lock: Option<Lock>,
    since: Option<Instant>,
    /// Tells another run that the record is a live attempt's.
    record_lock: Option<File>,
}

/// As `recover_by_comments`, but only where an attempt has left its record, which is far quicker.
pub fn recover(patience: Duration, report: &mut Report) -> Result<bool> {
    let has_record = RECORD.hold()?.is_some();
    Ok(has_record && recover_by_comments(patience, report)?)
}

/// Attaches what a killed attempt left detached, and returns whether there was any.
pub fn recover_by_comments(patience: Duration, report: &mut Report) -> Result<bool> {
    let _held = RECORD.hold()?;
    if let Err(error) = RECORD.read::<IgnoredAny>()
        && !error.is::<serde_json::Error>()
    {
        const REMEDY: &str =
            "kube-proxy's rules may be detached. Restart kube-proxy, and delete that file";
        return Err(error.context(REMEDY));
    }
    let mut left = Detached {
        places: while_busy(patience, || Places::possible()?.now_detached())?,
        ..Detached::default()
    };
    if left.places == Places::default() {
        RECORD.remove()?;
        return Ok(false);
    }
    left.attach(patience)?;
    report.changed = true;
    report.warn("a killed run had left kube-proxy's rules detached; they are attached again");
    let policy = Policy::default();
    let (_, plan) = while_busy(patience, || look(&policy, Scope::Both))?;
    flows::release(&plan.removed_frontends, &plan.still_served.local, &policy)?;
    Ok(true)
}

impl Places {
    /// All that any attempt may have detached in the node's tables.
    fn possible() -> Result<Self> {
        let mut entrances = Vec::new();
        for (family, table) in xtables::table_names()? {
            entrances.push(entrances::known(Backend::Legacy, family, table));
        }
        if let Some(mut ruleset) = Ruleset::open()? {
            for table in ruleset.tables()?.into_iter().filter(|it| !it.is_inet) {
                entrances.push(match table.name == catalog::NATIVE_TABLE {
                    true => native_entrances(&mut ruleset, table.family)?,
                    false => entrances::known(Backend::Nft, table.family, table.name),
                });
            }
        }
        let gates = Family::BOTH.into();
        Ok(Self { entrances, gates })
    }

    /// Those of them that are detached, as the kernel shows it.
    fn now_detached(&self) -> Result<Self> {
        let (mut found, mut ruleset) = (Self::default(), Ruleset::open()?);
        for place in self.entrances.iter().filter(|it| !it.chains.is_empty()) {
            let mut chains = Vec::new();
            if place.backend == Backend::Legacy {
                let returns = legacy_returns(place)?.map(|(_, returns)| returns);
                chains.extend(returns.into_iter().flatten().map(|(chain, _)| chain));
            } else if let Some(ruleset) = &mut ruleset {
                for chain in &place.chains {
                    if ruleset.has_comment(place.family, &place.table, chain, DETACHED)? {
                        chains.push(chain.clone());
                    }
                }
            }
            let mut place = place.clone();
            place.chains.retain(|it| chains.contains(it));
            found
                .entrances
                .extend((!chains.is_empty()).then_some(place));
        }
        let tables = ruleset.map(|mut it| it.tables()).transpose()?;
        let gates = tables.iter().flatten().filter(|it| it.name == DETACHING);
        found.gates = &self.gates & &gates.map(|it| it.family).collect();
        Ok(found)
    }
}

impl Detached {
    /// Changes nothing. `Busy` if the node is no longer as it was seen.
    pub fn prepare(seen: &mut Observation, plan: &Plan, policy: &Policy) -> Result<Self> {
        let mut entrances = entrances::of(&seen.node, plan, policy);
        for &family in &plan.native_tables {
            let ruleset = seen.ruleset.as_mut().context("nftables has gone")?;
            entrances.push(native_entrances(ruleset, family)?);
        }
        entrances.retain(|it| !it.chains.is_empty());
        // Legacy tables change one by one, and the time without nat is the one that hurts.
        entrances.sort_by_key(|it| it.table == "nat");
        let gates = tables::detaching(&plan.services, &plan.evidence.bound);
        Ok(Self {
            places: Places {
                entrances,
                gates: gates.iter().map(|it| it.family).collect(),
            },
            gates,
            ..Self::default()
        })
    }

    /// Whether all that it would detach is detached already.
    pub fn is_complete(&self) -> Result<bool> {
        Ok(self.places.now_detached()? == self.places)
    }

    /// False if there is nothing that can be detached. Call `take_lock` first, and `attach` in any case.
    pub fn detach(&mut self, patience: Duration, report: &mut Report) -> Result<bool> {
        if self.places.entrances.is_empty() && self.gates.is_empty() {
            return Ok(false);
        }
        // With a read-only `/run`, a rollout's first task still finds the rules by their comment.
        let _ = RECORD.write(json!({}));
        self.record_lock = RECORD.hold()?;
        self.since = Some(Instant::now());
        if let Err(error) = self.close_ipvs() {
            report.warn(format!(
                "IPVS cannot be detached without nftables ({error:#}), so it is purged before the node is probed"
            ));
            return Ok(false);
        }
        if !self.of(Backend::Nft).is_empty() {
            while_busy(patience, || self.detach_nft())
                .context("cannot detach kube-proxy's rules")?;
        }
        for place in self.of(Backend::Legacy) {
            while_busy(patience, || self.detach_legacy(place))
                .context("cannot detach kube-proxy's rules")?;
        }
        Ok(true)
    }

    /// Undoes as much as is still there, and returns whether that was all.
    pub fn attach(&mut self, patience: Duration) -> Result<bool> {
        const FAILED: &str = "cannot attach kube-proxy's rules again; its restart does that";
        // One part's failure must not leave another detached.
        let mut parts = vec![while_busy(patience, || self.attach_nft())];
        parts.push(self.take_lock(patience).map(|()| 0));
        let mut legacy = self.of(Backend::Legacy);
        legacy.sort_by_key(|it| it.table != "nat");
        for place in legacy {
            parts.push(while_busy(patience, || self.attach_legacy(place)));
        }
        self.unlock();
        parts.push(self.open_ipvs().map(|()| 0));
        let attached = parts.into_iter().sum::<Result<usize>>().context(FAILED)?;
        RECORD.remove()?;
        let detached = self.places.entrances.iter().map(|it| it.chains.len());
        Ok(attached >= detached.sum())
    }

    pub fn time_since_detach(&self) -> Duration {
        self.since.map(|it| it.elapsed()).unwrap_or_default()
    }

    pub fn unlock(&mut self) {
        self.lock = None;
    }

    /// Lets new connections reach IPVS again, or what takes its addresses over.
    pub fn open_ipvs(&mut self) -> Result<()> {
        let families = std::mem::take(&mut self.places.gates);
        if self.gate_owner.take().is_none() && Ruleset::open()?.is_some() {
            for family in families {
                own_table::delete(family, DETACHING)
                    .with_context(|| format!("cannot delete table {family} {DETACHING}"))?;
            }
        }
        Ok(())
    }

    fn close_ipvs(&mut self) -> Result<()> {
        if !self.gates.is_empty() {
            self.gate_owner = Some(Temporary::write_on_any_kernel(self.gates.clone())?);
        }
        Ok(())
    }

    fn of(&self, backend: Backend) -> Vec<&NamedChains> {
        let all = self.places.entrances.iter();
        all.filter(|it| it.backend == backend).collect()
    }

    pub fn take_lock(&mut self, patience: Duration) -> Result<()> {
        if self.lock.is_none() && !self.of(Backend::Legacy).is_empty() {
            self.lock = Some(while_busy(patience, Lock::try_take)?);
        }
        Ok(())
    }

    /// Another program may have deleted some chains since they were seen.
    fn detach_nft(&self) -> Result<()> {
        let mut ruleset = Ruleset::open()?.context("nftables has gone")?;
        let mut present = Vec::new();
        for place in self.of(Backend::Nft) {
            let (table, mut chains) = (
                Table::new(place.backend, place.family, &place.table),
                Vec::new(),
            );
            for chain in &place.chains {
                chains.extend(ruleset.chain(&table, chain)?.map(|(_, it)| it.name));
            }
            present.push(NamedChains {
                chains,
                ..place.clone()
            });
        }
        own_table::insert_returns(&present, DETACHED).map_err(|error| match error_code(&error) {
            Some(libc::ENOENT) => Busy("another program kept deleting chains".into()).into(),
            _ => error,
        })
    }

    fn attach_nft(&self) -> Result<usize> {
        let places = self.of(Backend::Nft);
        let ruleset = (!places.is_empty()).then(Ruleset::open).transpose()?;
        let Some(mut ruleset) = ruleset.flatten() else {
            return Ok(0);
        };
        let mut deletes = Vec::new();
        for NamedChains {
            family,
            table,
            chains,
            ..
        } in places
        {
            for chain in chains {
                let handles = ruleset.commented(*family, table, chain, DETACHED)?;
                deletes.extend(handles.into_iter().map(|handle| Delete {
                    family: *family,
                    table,
                    object: Object::Rule { chain, handle },
                }));
            }
        }
        ruleset.ensure_unchanged()?;
        ruleset.delete(&deletes, &mut |_| {})?;
        Ok(deletes.len())
    }

    fn detach_legacy(&self, place: &NamedChains) -> Result<()> {
        let Some((table, chains)) = read_legacy(place)? else {
            return Ok(());
        };
        let new = table.blob.with_returns(&chains, DETACHED)?;
        table.replace(self.held()?, new, &mut || {})
    }

    fn attach_legacy(&self, place: &NamedChains) -> Result<usize> {
        let Some((table, returns)) = legacy_returns(place)? else {
            return Ok(0);
        };
        let returns = Vec::from_iter(returns.into_iter().map(|(_, id)| id));
        if !returns.is_empty() {
            table.delete(self.held()?, &[], &returns, &mut || {})?;
        }
        Ok(returns.len())
    }

    fn held(&self) -> Result<&Lock> {
        self.lock.as_ref().context("the xtables lock is not held")
    }
}

/// The table, and the positions of those of the chains that it still has.
fn read_legacy(place: &NamedChains) -> Result<Option<(LegacyTable, Vec<usize>)>> {
    if !xtables::table_names()?.contains(&(place.family, place.table.clone())) {
        return Ok(None);
    }
    let table = LegacyTable::read(place.family, place.table.clone())?;
    let all = table.blob.chains().into_iter().enumerate();
    let named = all.filter(|(_, it)| !it.is_base && place.chains.contains(&it.name));
    let positions = named.map(|(position, _)| position).collect();
    Ok(Some((table, positions)))
}

/// A rule that detaches, by the name of its chain and its id.
type Return = (String, u64);

fn legacy_returns(place: &NamedChains) -> Result<Option<(LegacyTable, Vec<Return>)>> {
    let Some((table, positions)) = read_legacy(place)? else {
        return Ok(None);
    };
    let (chains, mut returns) = (table.blob.chains(), Vec::new());
    for position in positions {
        let rules = table.blob.rules(position, &SetNames::new())?.into_iter();
        let own = rules.filter(|it| it.comment == DETACHED);
        returns.extend(own.map(|it| (chains[position].name.clone(), it.id)));
    }
    Ok(Some((table, returns)))
}

fn native_entrances(ruleset: &mut Ruleset, family: Family) -> Result<NamedChains> {
    let mut table = [Table::new(Backend::Nft, family, catalog::NATIVE_TABLE)];
    ruleset.read_chains(&mut table, None)?;
    let [Table { name, chains, .. }] = table;
    let on_hooks = chains.into_iter().filter(|it| it.is_base);
    Ok(NamedChains {
        backend: Backend::Nft,
        family,
        table: name,
        chains: on_hooks.map(|it| it.name).collect(),
    })
}
