//! What a node's tasks do about Felix. Nothing of it may stand in the way of going back.

use anyhow::{Result, anyhow};

use super::Worker;
use crate::ansible::trace;
use crate::network_plugins::felix::Move;
use crate::node::felix::{self, Expected};
use crate::node::hold;
use crate::ownership::Mode;
use crate::rollout::lifecycle::State;
use crate::rollout::progress::Change;
use crate::rollout::run::NodeTask;

impl Worker<'_> {
    /// It stays until the run ends, since a rollback moves Felix again with no task ahead of it.
    pub(super) fn hold_what_felix_misses(&mut self, starting: Option<Mode>) -> Result<()> {
        let spec = &self.host.spec;
        let restarts_felix = spec.felix.is_some() || spec.status.state == State::RollingBack;
        self.hold(starting == Some(Mode::Ipvs) && restarts_felix)
    }

    /// Once IPVS serves no more. The purge ends Felix's support for it, and a rollback would start
    /// IPVS mode with no task ahead of it.
    pub(super) fn hold_for_a_return_to_ipvs(&mut self) -> Result<()> {
        let spec = &self.host.spec;
        let leaves_ipvs = spec.felix_signs.is_some()
            && spec.status.state == State::Changing
            && spec.verify.mode.is_some_and(|it| it != Mode::Ipvs)
            && (self.run.configured_mode == Some(Mode::Ipvs) || felix::sees_ipvs()?);
        match leaves_ipvs {
            true => self.hold(true),
            false => Ok(()),
        }
    }

    fn hold(&mut self, through_ipvs: bool) -> Result<()> {
        let spec = &self.host.spec;
        let gaps = hold::Gaps {
            no_rules: spec.felix.is_some(),
            through_ipvs,
        };
        if self.check_mode || !(gaps.no_rules || gaps.through_ipvs) {
            return Ok(());
        }
        // With another data plane, such as VPP, it has no rules and marks nothing.
        self.result.has_felix = match self.host.results.get(&NodeTask::Before) {
            Some(before) if before.has_felix => true,
            _ => felix::has_rules()?,
        };
        let Some(signs) = spec.felix_signs.as_ref().filter(|_| self.result.has_felix) else {
            return Ok(());
        };
        let waits = self.settings.rollout_timeout + self.settings.wait_timeout;
        let longest = waits + self.run.size.time_to_sync() + 2 * felix::LEAST_PATIENCE;
        match hold::begin(signs, gaps, longest) {
            // A kernel that is too old for the table must still be able to leave IPVS.
            Err(error) if !gaps.no_rules => {
                self.report.warn(format!(
                    "in a rollback to IPVS mode, network policies lapse until Felix has restarted: {error:#}"
                ));
                Ok(())
            }
            outcome => self.unless_going_back(outcome.err().map(|it| format!("{it:#}"))),
        }
    }

    /// Felix has settled after a rollback, and will not restart again.
    pub(super) fn end_the_hold_after_a_rollback(&mut self) {
        let spec = &self.host.spec;
        if spec.status.state == State::RollingBack
            && self.result.has_felix
            && let Err(error) = hold::end()
        {
            self.report.warn(format!("{error:#}"));
        }
    }

    pub(super) fn await_felixs_rules(&mut self) -> Result<()> {
        let spec = &self.host.spec;
        let expected = match spec.felix.as_ref().filter(|_| self.result.has_felix) {
            None => Expected::Anywhere,
            Some(Move { edit: None, .. }) => Expected::LikeKubeProxy,
            Some(Move {
                edit: Some(edit), ..
            }) if spec.status.state == State::RollingBack => Expected::In(edit.from),
            Some(Move { to, .. }) => Expected::In(*to),
        };
        trace::timed("wait for Felix", || {
            self.await_felix(felix::settle, expected)
        })
    }

    pub(super) fn await_felix(&mut self, wait: felix::Wait, expected: Expected) -> Result<()> {
        let problem = wait(expected, self.settings.wait_timeout)?;
        self.unless_going_back(problem)
    }

    fn unless_going_back(&mut self, problem: Option<String>) -> Result<()> {
        let spec = &self.host.spec;
        let goes_on = match spec.change {
            Some(Change::Switch | Change::Remove) => true,
            Some(Change::Clean) => spec.felix.is_some(),
            _ => false,
        };
        match problem {
            Some(problem) if goes_on && spec.status.state != State::RollingBack => {
                Err(anyhow!(problem))
            }
            other => {
                other.into_iter().for_each(|it| self.report.warn(it));
                Ok(())
            }
        }
    }
}
