//! Stale conntrack flows, and the journal that remembers them.
//!
//! Flows must go after the rules, or traffic makes them again, but only the rules show which they
//! are. So the frontends are written down first. The journal also carries them from one purge to
//! the other. It lives in `/run`, and like the flows it ends with a reboot.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::describe::{kind, section};
use super::observe::look;
use super::purge::Options;
use super::records;
use super::retry::{PATIENCE, while_busy};
use crate::ansible::Report;
use crate::kernel::conntrack::{self, Flow};
use crate::kernel::modules;
use crate::ownership::Policy;
use crate::ownership::frontends::{self, FlowChoice, Frontends, LocalAddresses};
use crate::ownership::plan::{Plan, Scope};

const JOURNAL: records::Kind = records::Kind {
    name: "flows",
    format: 1,
};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Entries {
    /// `netfilter_purge`'s option. Until it has run, no flow is deleted.
    conntrack: Option<FlowChoice>,
    frontends: Frontends,
    /// kube-proxy's services in a saved IPVS file. Nothing else shows that once the node is clean.
    #[serde(default)]
    saved_services: Frontends,
}

pub struct Journal {
    entries: Entries,
    /// `None` for a file that cannot be read.
    stored: Option<Entries>,
    check_mode: bool,
}

impl Journal {
    /// `choice` is `None` for `ipvs_purge`, which has no say in it.
    pub fn open(choice: Option<FlowChoice>, options: &Options, report: &mut Report) -> Self {
        let stored = match JOURNAL.read::<Entries>() {
            Ok(found) => Some(found.unwrap_or_default()),
            Err(error) => {
                report.warn(format!("ignored {error:#}. Some stale flows may stay"));
                None
            }
        };
        let mut entries = stored.clone().unwrap_or_default();
        entries.conntrack = choice.or(entries.conntrack);
        Self {
            entries,
            stored,
            check_mode: options.check_mode,
        }
    }

    pub fn remembered(&self) -> Frontends {
        &self.entries.frontends | &self.entries.saved_services
    }

    pub fn record_saved(&mut self, services: Frontends, report: &mut Report) {
        if services != self.entries.saved_services {
            self.entries.saved_services = services;
            self.store(report);
        }
    }

    /// Call before the plan's first change.
    pub fn record(&mut self, plan: &Plan, report: &mut Report) {
        let choice = self.entries.conntrack.unwrap_or(FlowChoice::All);
        let removed = plan.removed_frontends.iter().filter(|_| !plan.is_empty());
        let mut added: Frontends = removed.filter(|it| choice.includes(it)).copied().collect();
        if !added.is_empty() {
            self.entries.frontends.append(&mut added);
            self.store(report);
        }
    }

    /// Call once the plan's rules and services are gone. `awaits_ipvs` leaves the choice of
    /// protocols behind for `ipvs_purge`, whose services still serve their flows.
    pub fn delete_flows(
        &mut self,
        plan: &Plan,
        policy: &Policy,
        awaits_ipvs: bool,
        is_spared: impl Fn(&Flow) -> bool,
        report: &mut Report,
    ) -> Result<()> {
        let Some(choice) = self.entries.conntrack else {
            return Ok(());
        };
        let mut removed = std::mem::take(&mut self.entries.frontends);
        removed.retain(|frontend| choice.includes(frontend));
        if !removed.is_empty() && !conntrack::is_empty()? {
            announce_loading(report)?;
            let is_stale = |destination| plan.still_served.is_stale(destination, &removed, policy);
            let flows = conntrack::keys(is_stale, |flow| !is_spared(flow))
                .context("cannot list the conntrack flows")?
                .context(
                    "this kernel has no netlink interface to conntrack; set `conntrack: none`",
                )?;
            if self.check_mode {
                report.count_removed(kind::FLOWS, flows.len());
            } else {
                conntrack::delete(&flows, &mut |_| report.count_removed(kind::FLOWS, 1))
                    .context("cannot delete a conntrack flow")?;
            }
            let line = (!flows.is_empty())
                .then(|| format!("flows to removed Services ({} of them)", flows.len()));
            section(&mut report.diff, "conntrack", Vec::from_iter(line));
        }
        self.entries.conntrack = awaits_ipvs.then_some(choice);
        self.store(report);
        self.entries.conntrack = Some(choice);
        Ok(())
    }

    /// A purge matters more than its journal, so a read-only `/run` is only a warning.
    fn store(&mut self, report: &mut Report) {
        if self.check_mode || Some(&self.entries) == self.stored.as_ref() {
            return;
        }
        let written = match self.entries == Entries::default() {
            true => JOURNAL.remove(),
            false => JOURNAL.write(&self.entries),
        };
        match written {
            Ok(()) => self.stored = Some(self.entries.clone()),
            Err(error) => report.warn(format!(
                "{error:#}. A later run cannot finish removing stale flows"
            )),
        }
    }
}

/// Call before the flows are listed.
pub(super) fn announce_loading(report: &mut Report) -> Result<()> {
    if !conntrack::is_empty()? && modules::is_unloaded(conntrack::MODULE) {
        let module = conntrack::MODULE;
        report.warn(format!(
            "loading the kernel module {module} to look for stale flows and open connections"
        ));
    }
    Ok(())
}

/// Deletes the flows that began while nothing served their Service, and that the kept mode serves
/// now. Conntrack remembers that their first packet was not translated, so every retry would hang.
pub fn release_stuck(policy: &Policy) -> Result<usize> {
    if conntrack::is_empty()? {
        return Ok(0);
    }
    let (seen, plan) = while_busy(PATIENCE, || look(policy, Scope::Both))?;
    let served = frontends::of_kept_mode(&seen.node, policy);
    release(&served, &plan.still_served.local, policy)
}

/// Deletes the flows to these frontends that nothing has translated or answered.
pub(super) fn release(
    served: &Frontends,
    local: &LocalAddresses,
    policy: &Policy,
) -> Result<usize> {
    if conntrack::is_empty()? {
        return Ok(0);
    }
    let is_served = |destination| {
        local.reaches(destination, served) && !policy.exclude.contains(destination.address)
    };
    let is_stuck = |flow: &Flow| !flow.is_translated() && !flow.is_answered();
    let stuck = conntrack::keys(is_served, is_stuck)
        .context("cannot list the conntrack flows")?
        .context("this kernel has no netlink interface to conntrack")?;
    let mut released = 0;
    conntrack::delete(&stuck, &mut |_| released += 1).context("cannot delete a conntrack flow")?;
    Ok(released)
}
