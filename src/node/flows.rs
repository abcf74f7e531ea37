//! Stale conntrack flows, and the journal that remembers them.
//!
//! Flows must go after the rules, or traffic makes them again, but only the rules show which they
//! are. So the frontends are written down first. The journal also carries them from one purge to
//! the other. It lives in `/run`, and like the flows it ends with a reboot.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::describe::{kind, section};
use super::files;
use super::observe::look;
use super::retry::while_busy;
use crate::ansible::Report;
use crate::kernel::conntrack::{self, Flow};
use crate::kernel::{self, modules, unless_missing};
use crate::ownership::Policy;
use crate::ownership::frontends::{self, FlowChoice, Frontends};
use crate::ownership::plan::{Plan, Scope};

const FORMAT: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Entries {
    format: u32,
    /// `netfilter_purge`'s option. Until it has run, no flow is deleted.
    conntrack: Option<FlowChoice>,
    frontends: Frontends,
    /// kube-proxy's services in a saved IPVS file. Nothing else shows that once the node is clean.
    #[serde(default)]
    saved_services: Frontends,
}

impl Entries {
    fn empty() -> Self {
        Self {
            format: FORMAT,
            ..Self::default()
        }
    }
}

pub struct Journal {
    path: PathBuf,
    entries: Entries,
    stored: Entries,
    check_mode: bool,
}

impl Journal {
    /// `choice` is `None` for `ipvs_purge`, which has no say in it.
    pub fn open(choice: Option<FlowChoice>, check_mode: bool, report: &mut Report) -> Result<Self> {
        let path = PathBuf::from(format!(
            "/run/unproxy/flows-{}.json",
            kernel::namespace_id()?
        ));
        let stored = read(&path).unwrap_or_else(|error| {
            report.warn(format!(
                "ignored {}, so some stale flows may stay: {error:#}",
                path.display()
            ));
            Some(Entries::default())
        });
        let stored = stored.unwrap_or_else(Entries::empty);
        let entries = Entries {
            format: FORMAT,
            conntrack: choice.or(stored.conntrack),
            ..stored.clone()
        };
        Ok(Self {
            path,
            entries,
            stored,
            check_mode,
        })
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
            if modules::is_unloaded(conntrack::MODULE) {
                report.warn(format!(
                    "loading the kernel module {} to look for stale flows",
                    conntrack::MODULE
                ));
            }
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
        if self.check_mode || self.entries == self.stored {
            return;
        }
        let write = || -> Result<()> {
            if self.entries == Entries::empty() {
                unless_missing(fs::remove_file(&self.path))?;
                return Ok(());
            }
            fs::create_dir_all(self.path.with_file_name(""))?;
            files::write_atomically(&self.path, &serde_json::to_vec(&self.entries)?, None)
        };
        match write() {
            Ok(()) => self.stored = self.entries.clone(),
            Err(error) => report.warn(format!(
                "cannot write {}, so a later run cannot finish removing stale flows: {error:#}",
                self.path.display()
            )),
        }
    }
}

fn read(path: &std::path::Path) -> Result<Option<Entries>> {
    let Some(bytes) = files::read(path, files::LARGEST_RULE_FILE)? else {
        return Ok(None);
    };
    let entries: Entries = serde_json::from_slice(&bytes)?;
    ensure!(
        entries.format == FORMAT,
        "its format {} is a later release's",
        entries.format
    );
    Ok(Some(entries))
}

/// Deletes the flows that began while nothing served their Service, and that the kept mode serves
/// now. Conntrack remembers that their first packet was not translated, so every retry would hang.
pub fn release_stuck(policy: &Policy) -> Result<usize> {
    const PATIENCE: Duration = Duration::from_secs(30);
    if conntrack::is_empty()? {
        return Ok(0);
    }
    let (seen, plan) = while_busy(PATIENCE, || look(policy, Scope::Both))?;
    let served = frontends::of_kept_mode(&seen.node, policy);
    let is_served = |destination| {
        plan.still_served.local.reaches(destination, &served)
            && !policy.exclude.contains(destination.address)
    };
    let is_stuck = |flow: &Flow| !flow.is_translated() && !flow.is_answered();
    let stuck = conntrack::keys(is_served, is_stuck)
        .context("cannot list the conntrack flows")?
        .context("this kernel has no netlink interface to conntrack")?;
    let mut released = 0;
    conntrack::delete(&stuck, &mut |_| released += 1).context("cannot delete a conntrack flow")?;
    Ok(released)
}
