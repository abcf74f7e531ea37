//! A node's part in changing a kube-proxy that it starts.

use anyhow::{Context, Result};

use super::Worker;
use crate::node::own_proxy::{self, Means, Purpose, Record};
use crate::node::unit::ProxyUnit;
use crate::ownership::Mode;
use crate::rollout::check::Check;
use crate::rollout::gapless;
use crate::rollout::lifecycle::State;
use crate::rollout::node_proxy::Now;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Change;
use crate::rollout::run::Purge;
use crate::rollout::settings::TaskFiles;

impl Worker<'_> {
    /// Whether the other checks can follow. They need the cluster's side to know of it first.
    pub(super) fn check_own_proxy(&mut self) -> bool {
        if self.run.has_daemon_set || self.run.operation.only_looks() {
            return true;
        }
        let known = self.host.spec.proxy.as_ref();
        let found = self.find_own_proxy().and_then(|found| {
            let unit = found.as_ref().and_then(|it| it.0.unit.as_ref());
            if let Some((unit, wanted)) = unit.zip(known.and_then(|it| it.wanted.as_ref())) {
                unit.files_for(wanted)
                    .with_context(|| format!("cannot change the systemd unit {}", unit.name))?;
            }
            Ok(found)
        });
        match found {
            Ok(found) => self.result.proxy = found.map(|(record, now)| record.describe(now)),
            Err(error) => self.result.findings.refuse(
                Check::Node,
                format!("{error:#}"),
                "Fix that, or give your own tasks in unproxy_apply_tasks and unproxy_revert_tasks",
            ),
        }
        self.result.findings.refusals.is_empty() && (known.is_some() || self.result.proxy.is_none())
    }

    /// Ahead of the Node's label, so that whoever finds that can undo the change.
    pub(super) fn record_own_proxy(&self) -> Result<()> {
        let spec = &self.host.spec;
        if spec.proxy.is_none() || !matches!(spec.change, Some(Change::Remove | Change::Switch)) {
            return Ok(());
        }
        self.find_own_proxy()?
            .context("kube-proxy has ended since the checks")?
            .0
            .write()
    }

    /// In place of an exchange of pods.
    pub(super) fn act(&mut self) -> Result<()> {
        let (spec, unit) = (&self.host.spec, recorded_unit()?);
        let proxy = spec
            .proxy
            .as_ref()
            .context("it has no kube-proxy of its own")?;
        self.report.changed = true;
        match (spec.change, spec.status.state) {
            (Some(Change::Remove), State::Changing) => unit.stop(),
            (Some(Change::Switch), State::Changing) => {
                let wanted = proxy.wanted.as_ref().context("it has no new config")?;
                unit.try_out(wanted, hidden_from(self.run.mode))
            }
            (Some(Change::Switch), _) => unit.put_back(hidden_from(Some(proxy.mode))),
            // See `cluster::plans::ipvs_guard`.
            _ if spec.plugin.serves_through_ipvs() && proxy.mode == Mode::Nftables => {
                unit.start_again(&["modprobe"])
            }
            _ => unit.start_again(&[]),
        }
    }

    /// Once the node has worked without the old rules, the change is made to outlast a reboot.
    /// Returns whether kube-proxy has restarted for that.
    pub(super) fn settle_own_proxy(&mut self) -> Result<bool> {
        let spec = &self.host.spec;
        let Some(proxy) = spec
            .proxy
            .as_ref()
            .filter(|_| spec.verify.purge != Purge::Done)
        else {
            return Ok(false);
        };
        let unit = Record::read()?
            .and_then(|it| it.unit)
            .filter(|_| proxy.unit.is_some());
        match (spec.change, spec.status.state, unit, &proxy.wanted) {
            (Some(Change::Remove), State::Changing, Some(unit), _) => unit.keep_stopped()?,
            (Some(Change::Switch), State::Changing, Some(unit), Some(wanted)) => {
                return unit.adopt(wanted).map(|()| true);
            }
            (Some(Change::Restore), _, unit, _)
            | (Some(Change::Remove | Change::Switch), State::RollingBack, unit, _) => {
                unit.as_ref().map(ProxyUnit::end_trial).transpose()?;
                Record::remove()?;
            }
            _ => {}
        }
        Ok(false)
    }

    fn find_own_proxy(&self) -> Result<Option<(Record, Now)>> {
        let means = match self.settings.has(TaskFiles::RevertTasks) {
            true => Means::TaskFiles,
            false => Means::Systemd,
        };
        let purpose = match self.run.operation {
            Operation::Switch => Purpose::Switch,
            _ => Purpose::Removal,
        };
        own_proxy::find(means, self.host.spec.progress, purpose)
    }
}

fn recorded_unit() -> Result<ProxyUnit> {
    let unit = Record::read()?.and_then(|it| it.unit);
    unit.context("the record of kube-proxy's unit is gone")
}

/// Whichever other mode has rules there, after a killed run too.
fn hidden_from(starting: Option<Mode>) -> &'static [&'static str] {
    match starting {
        Some(Mode::Nftables) => gapless::programs_to_hide(Mode::Iptables, Mode::Nftables),
        _ => gapless::programs_to_hide(Mode::Nftables, Mode::Iptables),
    }
}
