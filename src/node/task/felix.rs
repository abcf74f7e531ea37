//! What a node's tasks do about Felix. Nothing of it may stand in the way of going back.

use anyhow::{Result, anyhow};

use super::Worker;
use crate::ansible::trace;
use crate::network_plugins::felix::Move;
use crate::node::felix::{self, Expected};
use crate::node::hold;
use crate::ownership::Mode;
use crate::rollout::hold::{Gaps, after_ipvs, at_first};
use crate::rollout::lifecycle::State;
use crate::rollout::progress::Change;
use crate::rollout::run::NodeTask;

impl Worker<'_> {
    pub(super) fn hold_what_felix_misses(&mut self, starting: Option<Mode>) -> Result<()> {
        at_first(&self.host.spec, starting).map_or(Ok(()), |gaps| self.hold(gaps))
    }

    pub(super) fn hold_for_a_return_to_ipvs(&mut self) -> Result<()> {
        match after_ipvs(&self.host.spec) {
            Some(gaps) if self.run.configured_mode == Some(Mode::Ipvs) || felix::sees_ipvs()? => {
                self.hold(gaps)
            }
            _ => Ok(()),
        }
    }

    fn hold(&mut self, gaps: Gaps) -> Result<()> {
        let spec = &self.host.spec;
        if self.check_mode {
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
