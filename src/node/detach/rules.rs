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
use serde::{Deserialize, Serialize};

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

const RECORD: records::Kind = records::Kind {
    name: "detached",
    format: 1,
};

/// All that it takes to attach again.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    entrances: Vec<NamedChains>,
    /// The families that may have a table in front of IPVS.
    gates: BTreeSet<Family>,
}

#[derive(Default)]
pub struct Detached {
    record: Record,
    gates: Vec<own_table::Table>,
    gate_owner: Option<Temporary>,
    /// Held from the detach on, so that no other program can delay the attach.
    lock: Option<Lock>,
    since: Option<Instant>,
    /// Tells another run that the record is a live attempt's.
    record_lock: Option<File>,
}

/// Attaches what a killed attempt left detached, and returns whether there was one.
pub fn recover(patience: Duration, report: &mut Report) -> Result<bool> {
    let _held = RECORD.hold()?;
    let Some(record) = RECORD
        .read()
        .context("kube-proxy's rules may be detached. Restart kube-proxy, and delete that file")?
    else {
        return Ok(false);
    };
    let mut left = Detached {
        record,
        ..Detached::default()
    };
    left.attach(patience)?;
    report.changed = true;
    report.warn("a killed run had left kube-proxy's rules detached; they are attached again");
    let policy = Policy::default();
    let (_, plan) = while_busy(patience, || look(&policy, Scope::Both))?;
    flows::release(&plan.removed_frontends, &plan.still_served.local, &policy)?;
    Ok(true)
}

impl Detached {
    /// Changes nothing. `Busy` if the node is no longer as it was seen.
    pub fn prepare(mut seen: Observation, plan: &Plan, policy: &Policy) -> Result<Self> {
        let mut entrances = entrances::of(&seen.node, plan, policy);
        for &family in &plan.native_tables {
            let mut table = [Table::new(Backend::Nft, family, catalog::NATIVE_TABLE)];
            let ruleset = seen.ruleset.as_mut().context("nftables has gone")?;
            ruleset.read_chains(&mut table, None)?;
            let [Table { name, chains, .. }] = table;
            let on_hooks = chains.into_iter().filter(|it| it.is_base);
            entrances.push(NamedChains {
                backend: Backend::Nft,
                family,
                table: name,
                chains: on_hooks.map(|it| it.name).collect(),
            });
        }
        // Legacy tables change one by one, and the time without nat is the one that hurts.
        entrances.sort_by_key(|it| it.table == "nat");
        let gates = tables::detaching(&plan.services, &plan.evidence.bound);
        Ok(Self {
            record: Record {
                entrances,
                gates: gates.iter().map(|it| it.family).collect(),
            },
            gates,
            ..Self::default()
        })
    }

    /// False if there is nothing that can be detached. Call `take_lock` first, and `attach` in any case.
    pub fn detach(&mut self, patience: Duration, report: &mut Report) -> Result<bool> {
        if self.record.entrances.is_empty() && self.gates.is_empty() {
            return Ok(false);
        }
        if let Err(error) = RECORD.write(&self.record) {
            report.warn(format!(
                "{error:#}. After a kill, only kube-proxy's restart would have attached its rules again"
            ));
        }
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
        let detached = self.record.entrances.iter().map(|it| it.chains.len());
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
        let families = std::mem::take(&mut self.record.gates);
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
        let all = self.record.entrances.iter();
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
        let Some((table, chains)) = read_legacy(place)? else {
            return Ok(0);
        };
        let mut returns = Vec::new();
        for chain in chains {
            let rules = table.blob.rules(chain, &SetNames::new())?.into_iter();
            returns.extend(rules.filter(|it| it.comment == DETACHED).map(|it| it.id));
        }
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
