//! How a run holds the Lease.

use std::time::Duration;

use anyhow::Result;

use super::{Reconciler, half_done};
use crate::cluster::api::Unreachable;
use crate::cluster::locking::{self, Lock};
use crate::cluster::objects::lease::{self, Claim, Denial};
use crate::rollout::check::{Check, Refusal};
use crate::rollout::messages::MAY_BE_ITS_BATCH;
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::settings::{Pause, TaskFiles};

pub enum Hold {
    /// Also where the run needs none.
    Kept,
    /// It was gone since the last call, so another run may have come and gone. It holds the reason
    /// to stop, once the batch under way is settled.
    Regained(String),
    Denied(Denial),
}

impl Reconciler<'_> {
    pub(super) fn lock(&mut self) -> Result<Hold> {
        if self.run.operation.only_looks() {
            return Ok(Hold::Kept);
        }
        let only_looks =
            self.check_mode || self.call.stage == Stage::Plan && !self.goes_on_to_batches();
        // The try before this one may have ended the run.
        let must_be_ours = self.run.holds_lock && !(self.call.repeated && self.may_end());
        let may_roll_back = self.call.stage == Stage::Stop
            || (self.members.iter()).any(|it| it.host.spec.status.state.is_in_doubt());
        let attempt = if only_looks {
            locking::look
        } else {
            locking::take
        };
        match attempt(self.server, &self.claim()) {
            Ok(Lock::Denied(denial)) => return Ok(Hold::Denied(denial)),
            Ok(Lock::Taken) if must_be_ours => {
                return Ok(Hold::Regained(format!(
                    "[lock] {} was deleted or taken over since this run's last step.",
                    lease::target()
                )));
            }
            Ok(Lock::Taken | Lock::Renewed) => self.run.holds_lock |= !only_looks,
            Ok(Lock::Forbidden) => self.warn(
                "the kubeconfig's user may not use Leases in kube-system, so nothing keeps a second run out",
            ),
            // Only another live run stops a rollback.
            Err(error) if may_roll_back && !error.is::<Unreachable>() => {
                self.warn(format!("cannot renew {}: {error:#}", lease::target()));
            }
            Err(error) => return Err(error),
        }
        Ok(Hold::Kept)
    }

    /// Another run has the cluster.
    pub(super) fn give_way(&mut self, denial: Denial) -> Result<Next> {
        let cluster = self.snapshot()?;
        let refusal = Refusal {
            check: Check::Lock,
            problem: denial.to_string(),
            remedy: "Run this again once that has ended. If that run was cancelled, or must give \
                     way, add -e unproxy_take_over=true"
                .into(),
        };
        let heading = "Stopped, and no further node was touched.".into();
        self.run.outcome.fail([heading, refusal.to_string()]);
        if !half_done(&cluster).is_empty() {
            self.run.outcome.fail([MAY_BE_ITS_BATCH.into()]);
        }
        self.run.outcome.checks.refusals.push(refusal);
        self.run.holds_lock = false;
        self.expect_close();
        self.reply.holder = Some(denial.holder);
        self.end(&cluster)
    }

    /// Long enough for the tasks until the next call. An end too soon only lets another run in,
    /// which this one then notices.
    pub(super) fn claim(&self) -> Claim {
        const MARGIN: Duration = Duration::from_secs(60);
        const FOR_THE_OPERATOR: u64 = 300;
        const FOR_EACH_HOST: u64 = 2;
        let until_next_call = self.members.longest(|settings| {
            let has_tasks = TaskFiles::ALL.into_iter().any(|which| settings.has(which));
            let pause = match settings.pause {
                Some(Pause::Seconds(seconds)) => seconds,
                _ => 0,
            };
            let waits = has_tasks || settings.pause == Some(Pause::Confirm);
            settings.wait_timeout
                + settings.listen
                + Duration::from_secs(pause + u64::from(waits) * FOR_THE_OPERATOR)
        });
        // In a play of the operator's, its own serial makes the batch.
        let hosts = self.run.largest_batch.max(self.call.batch.len());
        let takes_over = self.members.iter().any(|it| it.settings.take_over);
        Claim {
            id: self.call.id.clone(),
            seconds: (MARGIN + until_next_call + self.run.size.time_to_sync()).as_secs()
                + FOR_EACH_HOST * hosts as u64,
            replaces: self.call.dead_holder.clone(),
            // Only once, so that two such runs do not take turns.
            takes_over: takes_over && !self.run.holds_lock,
        }
    }

    fn may_end(&self) -> bool {
        matches!(self.call.stage, Stage::Plan | Stage::Stop | Stage::Finish)
    }
}
