//! Carrying a plan out. Each object is counted once it is gone, so a failure still tells the truth.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::describe::kind;
use super::observe::Observation;
use super::retry::while_busy;
use crate::ansible::Report;
use crate::kernel::link::Links;
use crate::kernel::netlink::Socket;
use crate::kernel::nftables::{Delete, InUse, Object};
use crate::kernel::xtables::Lock;
use crate::kernel::{ipset, ipvs, nfacct, sysctl};
use crate::model::{Backend, Node};
use crate::ownership::plan::Plan;
use crate::ownership::{Policy, catalog};

pub fn needs_lock(seen: &Observation, plan: &Plan) -> bool {
    plan.tables
        .iter()
        .take(seen.legacy.len())
        .any(|table| !table.is_empty())
}

/// The chains, rules and tables of both backends. `Busy` if the node is no longer as it was seen.
pub fn rules(
    seen: Observation,
    plan: &Plan,
    lock: Option<Lock>,
    report: &mut Report,
) -> Result<()> {
    let Observation {
        node,
        ruleset,
        legacy,
        ..
    } = seen;
    if plan.close_localnet {
        sysctl::write(catalog::ROUTE_LOCALNET, "0")?;
        report.count_removed(kind::SYSCTLS, 1);
    }
    for ((source, table), doomed) in legacy.into_iter().zip(&node.tables).zip(&plan.tables) {
        if !doomed.is_empty() {
            let chains: Vec<_> = doomed.chains().collect();
            let ids: Vec<_> = doomed
                .rules
                .iter()
                .map(|&(chain, rule)| table.chains[chain].rules()[rule].id)
                .collect();
            let lock = lock.as_ref().context("the xtables lock is not held")?;
            source
                .delete(lock, &chains, &ids, &mut || {
                    super::describe::count_table(table, doomed, report)
                })
                .with_context(|| format!("cannot replace the table {table}"))?;
        }
    }
    drop(lock);

    let Some(mut ruleset) = ruleset else {
        return Ok(());
    };
    let mut send = |emptied| {
        let (deletes, kinds) = nft_deletes(&node, plan, emptied);
        let mut done = 0;
        let outcome = ruleset.delete(&deletes, &mut |position| done = position + 1);
        for alike in kinds[..done].chunk_by(Option::eq) {
            if let Some(kind) = alike[0] {
                report.count_removed(kind, alike.len());
            }
        }
        (outcome, done)
    };
    let outcome = match send(Emptied::FixedChains) {
        // Someone put a jump in a per-Service chain that runs against the usual order.
        (Err(error), 0) if error.is::<InUse>() && !plan.is_partial => send(Emptied::AllChains).0,
        (outcome, _) => outcome,
    };
    // First, since dropping the ruleset waits for the kernel, which works meanwhile.
    drop(node);
    outcome
}

enum Emptied {
    FixedChains,
    AllChains,
}

/// Each delete with the kind that it counts as. Per-Service chains go callers first, so that
/// each takes its own rules along and nothing needs emptying.
fn nft_deletes<'a>(
    node: &'a Node,
    plan: &Plan,
    emptied: Emptied,
) -> (Vec<Delete<'a>>, Vec<Option<&'static str>>) {
    let (mut deletes, mut kinds) = (Vec::new(), Vec::new());
    let mut add = |family, table, object, kind| {
        deletes.push(Delete {
            family,
            table,
            object,
        });
        kinds.push(kind);
    };
    let tables = node
        .tables
        .iter()
        .zip(&plan.tables)
        .filter(|(table, _)| table.backend == Backend::Nft);
    for (table, doomed) in tables {
        let mut add = |object, kind| add(table.family, table.name.as_str(), object, kind);
        for &(chain, rule) in &doomed.rules {
            let chain = &table.chains[chain];
            let handle = chain.rules()[rule].id;
            add(
                Object::Rule {
                    chain: &chain.name,
                    handle,
                },
                Some(kind::of_rule_in(chain)),
            );
        }
        let also = match emptied {
            Emptied::AllChains => doomed.service_chains.as_slice(),
            Emptied::FixedChains => &[],
        };
        for chain in doomed.fixed_chains.iter().chain(also) {
            add(
                Object::RulesOf {
                    chain: &table.chains[*chain].name,
                },
                None,
            );
        }
        for chain in doomed.chains() {
            add(Object::Chain(&table.chains[chain].name), Some(kind::CHAINS));
        }
    }
    for family in &plan.native_tables {
        add(
            *family,
            catalog::NATIVE_TABLE,
            Object::WholeTable,
            Some(kind::NATIVE_TABLES),
        );
    }
    (deletes, kinds)
}

/// Lists again until none is left, since the evidence goes next and a listing may skip some.
pub fn services(plan: &Plan, policy: &Policy, report: &mut Report) -> Result<()> {
    const MOST_PASSES: usize = 5;
    let mut going = plan.services.clone();
    for _ in 0..MOST_PASSES {
        if going.is_empty() {
            return Ok(());
        }
        ipvs::delete(&going, &mut |_| report.count_removed(kind::SERVICES, 1))
            .context("cannot delete an IPVS service")?;
        going = plan.evidence.going(&ipvs::list()?, policy);
    }
    bail!("another program keeps putting kube-proxy's IPVS services back")
}

pub fn link(plan: &Plan, report: &mut Report) -> Result<()> {
    if plan.link.is_none() && plan.addresses.is_empty() {
        return Ok(());
    }
    let links = Links::open()?;
    for address in &plan.addresses {
        let deleted = links
            .delete_address(*address)
            .with_context(|| format!("cannot delete address {}", address.net))?;
        report.count_removed(kind::ADDRESSES, deleted.into());
    }
    if let Some(link) = plan.link {
        let deleted = links
            .delete(link)
            .with_context(|| format!("cannot delete device {}", catalog::IPVS_LINK))?;
        report.count_removed(kind::LINKS, deleted.into());
    }
    Ok(())
}

/// The kernel lets go of these a little after their rules are gone.
pub fn sets_and_counters(plan: &Plan, patience: Duration, report: &mut Report) -> Result<()> {
    type Remove = fn(&mut Socket, &str) -> Result<bool>;
    let counters = plan.counters.iter().map(|name| {
        (
            name,
            "nfacct counter",
            kind::COUNTERS,
            nfacct::delete as Remove,
        )
    });
    let sets = plan
        .sets
        .iter()
        .map(|name| (name, "ipset", kind::SETS, ipset::destroy as Remove));
    let mut left: Vec<_> = counters.chain(sets).collect();
    if left.is_empty() {
        return Ok(());
    }
    let mut socket = Socket::netfilter()?;
    while_busy(patience, || {
        let mut outcome = Ok(());
        left.retain(
            |(name, noun, kind, remove)| match remove(&mut socket, name) {
                Ok(removed) => {
                    report.count_removed(kind, removed.into());
                    false
                }
                Err(error) => {
                    outcome = Err(error.context(format!("cannot remove {noun} {name}")));
                    true
                }
            },
        );
        outcome
    })
}
