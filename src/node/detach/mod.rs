//! Keeping kube-proxy's rules until the node is known to do without them.

mod rules;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::observe::{NftPart, look_ahead};
use super::purge::{self, Options};
use super::retry::while_busy;
use super::{explain_privileges, flows, guard};
use crate::ansible::{Report, trace};
use crate::kernel::signals;
use crate::ownership::plan::{Plan, Scope};
use crate::ownership::summary::PurgeSummary;
use rules::Detached;
pub use rules::{recover, recover_by_comments};

#[derive(Debug)]
pub enum Attempt {
    /// The node works without the rules, or had none to detach. The purge itself may have failed.
    Purged(PurgeSummary),
    /// It does not work, and runs on kube-proxy's last rules again.
    Attached {
        /// How long new connections went without them.
        gap: Duration,
        /// False if another program has deleted or rewritten some of them meanwhile.
        is_intact: bool,
    },
}

enum Verdict {
    Works,
    Fails,
    /// The rules came back meanwhile, as at a firewall's reload, and may be what answered.
    Void,
}

/// Detaches the rules that the purges would remove, and asks `works`. Then it purges, or
/// attaches them again. It also attaches them after any error. Where nothing can be detached, it
/// purges without asking. `works` must be quick: it holds up new connections and the xtables lock.
pub fn try_without(
    options: &Options,
    report: &mut Report,
    mut works: impl FnMut() -> Result<bool>,
) -> Result<Attempt> {
    const MOST_ATTEMPTS: usize = 3;
    ensure!(!options.check_mode, "check mode detaches nothing");
    purge::recover(options, report)?;
    for _ in 0..MOST_ATTEMPTS {
        while_busy(options.patience, || {
            guard::check(&options.policy, options.force)
        })?;
        if let Some(done) = attempt(options, report, &mut works)? {
            return Ok(done);
        }
    }
    bail!(
        "another program keeps loading kube-proxy's rules, so the node cannot be tried without them"
    )
}

/// `read` goes from each look to the next, so nftables is read once unless another program commits.
fn prepare(options: &Options, read: &mut Option<NftPart>) -> Result<(Detached, Plan)> {
    let (mut seen, plan) = look_ahead(&options.policy, read.take())?;
    let rules = Detached::prepare(&mut seen, &plan, &options.policy)?;
    *read = seen.into_nft_part();
    Ok((rules, plan))
}

fn judge(
    options: &Options,
    read: &mut Option<NftPart>,
    works: impl FnOnce() -> Result<bool>,
) -> Result<Verdict> {
    if !trace::timed("probe without kube-proxy's rules", works)? {
        return Ok(Verdict::Fails);
    }
    // A fresh look, since a saved file may also bring another mode's or another backend's rules.
    let stayed = while_busy(options.patience, || prepare(options, read)?.0.is_complete())?;
    Ok(if stayed {
        Verdict::Works
    } else {
        Verdict::Void
    })
}

/// `None` after a void verdict.
fn attempt(
    options: &Options,
    report: &mut Report,
    works: impl FnOnce() -> Result<bool>,
) -> Result<Option<Attempt>> {
    let (policy, patience) = (&options.policy, options.patience);
    let mut read = None;
    let (mut rules, plan) =
        while_busy(patience, || prepare(options, &mut read)).map_err(explain_privileges)?;
    rules.take_lock(patience)?;
    let _signals = signals::Deferred::begin()?;
    let detached = trace::timed("detach kube-proxy's rules", || {
        rules.detach(patience, report)
    });
    let verdict = detached.and_then(|is_detached| match is_detached {
        true => judge(options, &mut read, works),
        false => Ok(Verdict::Works),
    });
    if let Ok(Verdict::Works) = verdict {
        rules.unlock();
        let mut outcome = PurgeSummary::default();
        purge::add(&mut outcome, options, Scope::Ipvs, None, report);
        let opened = rules.open_ipvs();
        purge::add(&mut outcome, options, Scope::Netfilter, read, report);
        // What stays must work as before: a chain that another owner uses, or all after a failure.
        if let Err(error) = opened.and(rules.attach(patience)) {
            outcome.error.get_or_insert(format!("{error:#}"));
        }
        return Ok(Some(Attempt::Purged(outcome)));
    }
    let is_intact = trace::timed("attach the rules again", || rules.attach(patience))?;
    let gap = rules.time_since_detach();
    flows::release(&plan.removed_frontends, &plan.still_served.local, policy)
        .context("kube-proxy's rules are attached again, but some connections may hang")?;
    Ok(matches!(verdict?, Verdict::Fails).then_some(Attempt::Attached { gap, is_intact }))
}
