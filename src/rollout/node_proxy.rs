//! A kube-proxy that its node starts: by a systemd unit, or in a way that only the operator's task
//! files know.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::operation::Operation;
use super::progress::{Change, Progress};
use super::run::Run;
use crate::ownership::Mode;
use crate::proxy_config::ProxyConfig;

/// As it was before any change that is unfinished, and so as a rollback leaves it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeProxy {
    /// `None` where the task files stop and start it.
    pub unit: Option<String>,
    pub mode: Mode,
    /// Of release 1.`minor`.
    pub minor: Option<u32>,
    /// The text of its config file, or what its flags amount to.
    pub config: String,
    /// The same after the switch. The cluster's side writes it.
    pub wanted: Option<String>,
    pub now: Now,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Now {
    Runs(Mode),
    /// It would start again at the next boot.
    Stopped,
    Removed,
}

impl NodeProxy {
    pub fn runs(&self) -> bool {
        matches!(self.now, Now::Runs(_))
    }

    pub fn config(&self) -> Result<ProxyConfig> {
        Ok(ProxyConfig::parse(&self.config)?.with_mode(self.mode))
    }

    /// The node itself shows what is left to do. A label only adds that it was not verified.
    pub fn change(&self, run: &Run, progress: Progress) -> Option<Change> {
        let runs = |mode: Option<Mode>| mode.map(Now::Runs) == Some(self.now);
        let has_settings = self.config().is_ok_and(|it| run.overrides.are_in(&it));
        let (change, is_made) = match run.operation {
            Operation::Remove => (Change::Remove, self.now == Now::Removed),
            Operation::Restore => (Change::Restore, self.runs()),
            _ => (
                Change::Switch,
                (runs(run.mode) || runs(run.goal())) && has_settings,
            ),
        };
        (!is_made || progress.is_half_done()).then_some(change)
    }

    /// The run as its node sees it: each has a config of its own.
    pub fn fill_in(&self, run: &mut Run) -> Result<()> {
        run.configured_mode = Some(self.mode);
        run.wanted_config = self.wanted.as_deref().map(ProxyConfig::parse).transpose()?;
        let config = run
            .wanted_config
            .clone()
            .map_or_else(|| self.config(), Ok)?;
        run.note_ranges(Some(&config));
        if run.operation == Operation::Restore {
            run.mode = Some(self.mode);
        }
        Ok(())
    }
}
