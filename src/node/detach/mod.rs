//! Keeping kube-proxy's rules until the node is known to do without them.

mod rules;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::observe::look_at_entrances;
use super::purge::{self, Options};
use super::retry::while_busy;
use super::{explain_privileges, flows, guard};
use crate::ansible::Report;
use crate::kernel::signals;
use crate::ownership::plan::Scope;
use crate::ownership::summary::PurgeSummary;
use rules::Detached;
pub use rules::recover;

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

/// Detaches the rules that the purges would remove, and asks `works` once. Then it purges, or
/// attaches them again. It also attaches them after any error. Where nothing can be detached, it
/// purges without asking. `works` must be quick: it holds up new connections and the xtables lock.
pub fn try_without(
    options: &Options,
    report: &mut Report,
    mut works: impl FnMut() -> Result<bool>,
) -> Result<Attempt> {
    ensure!(!options.check_mode, "check mode detaches nothing");
    let (policy, patience) = (&options.policy, options.patience);
    purge::recover(options, report)?;
    while_busy(patience, || guard::check(policy, options.force))?;
    let (mut rules, plan) = while_busy(patience, || {
        let (seen, plan) = look_at_entrances(policy)?;
        Ok((Detached::prepare(seen, &plan, policy)?, plan))
    })
    .map_err(explain_privileges)?;

    rules.take_lock(patience)?;
    let _signals = signals::Deferred::begin()?;
    let detached = rules.detach(patience, report);
    let verdict = detached.and_then(|is_detached| Ok(!is_detached || works()?));
    if let Ok(true) = verdict {
        rules.unlock();
        let mut outcome = PurgeSummary::default();
        purge::add(&mut outcome, options, Scope::Ipvs, report);
        let opened = rules.open_ipvs();
        purge::add(&mut outcome, options, Scope::Netfilter, report);
        // What stays must work as before: a chain that another owner uses, or all after a failure.
        if let Err(error) = opened.and(rules.attach(patience)) {
            outcome.error.get_or_insert(format!("{error:#}"));
        }
        return Ok(Attempt::Purged(outcome));
    }
    let is_intact = rules.attach(patience)?;
    let gap = rules.time_since_detach();
    flows::release(&plan.removed_frontends, &plan.still_served.local, policy)
        .context("kube-proxy's rules are attached again, but some connections may hang")?;
    verdict.map(|_| Attempt::Attached { gap, is_intact })
}
