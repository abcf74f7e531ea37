//! `rollout_node`, the roles' private module: all that one stage of a rollout does on a host.

mod after;
mod before;
mod check;
mod felix;
mod listen;
mod own_proxy;

use std::borrow::Cow;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::probe::{self, Limits};
use super::{carry, detach, explain_privileges, hold, machine, purge, traffic};
use crate::ansible::{Args, Kind, Module, Opt, Report};
use crate::ownership::{Mode, Ranges};
use crate::rollout::operation::Operation;
use crate::rollout::probe::{Origin, Pod, Probe, Probed};
use crate::rollout::protocol::NodeCall;
use crate::rollout::run::{Host, NodeResult, NodeTask, Run};
use crate::rollout::settings::Settings;

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub const MODULE: Module = Module {
    name: "rollout_node",
    about: "One task of the roles that need the API server. Only they call it.",
    options: &[
        Opt::new(
            "call",
            Kind::Data,
            "",
            "The task, and what the run knows. Without it, the host only says which machine it is.",
        ),
        Opt::new(
            "stop_listening",
            Kind::Bool,
            "false",
            "In place of a call, at the end of a run.",
        ),
    ],
    returns: &["found"],
};

/// What goes wrong on the node is part of the result: the cluster's next call decides on it.
pub fn run(args: &Args, report: &mut Report) -> Result<()> {
    if args.flag("stop_listening") {
        return hold::end().and(traffic::stop()).map(drop);
    }
    let Some(call) = args.data::<NodeCall>("call")? else {
        let result = NodeResult {
            machine: Some(machine::read()?),
            ..NodeResult::default()
        };
        report.set("found", [result]);
        return Ok(());
    };
    let work = |host: &Host, report: &mut Report| {
        let settings = Settings::read(&host.settings, call.run.operation);
        let mut run = Cow::Borrowed(&call.run);
        if let Some(proxy) = &host.spec.proxy {
            proxy.fill_in(run.to_mut())?;
        }
        let mut worker = Worker {
            task: call.task,
            run: &run,
            host,
            settings: settings.map_err(|it| anyhow!(it.join("; ")))?,
            check_mode: args.check_mode,
            shows_diff: args.diff,
            report,
            result: NodeResult::default(),
        };
        let error = worker.work().map_err(explain_privileges).err();
        worker.result.error = error.map(|it| format!("{it:#}"));
        worker.result.traffic.is_listening =
            !call.task.is_on_peer() && worker.listens() && traffic::is_listening();
        worker.result.is_holding = host.spec.felix_signs.is_some() && hold::is_there();
        Ok(worker.result)
    };
    let results = match &call.hosts[..] {
        [host] => vec![work(host, report)?],
        _ => side_by_side(&call, |host| work(host, &mut Report::default()))?,
    };
    report.set("found", results);
    Ok(())
}

/// One after the other, a peer would wait for each silent node port in turn.
fn side_by_side(
    call: &NodeCall,
    work: impl Fn(&Host) -> Result<NodeResult> + Sync,
) -> Result<Vec<NodeResult>> {
    let sampled = call.run.samples.iter().map(|it| it.targets.len()).max();
    let mut results = Vec::new();
    for group in call
        .hosts
        .chunks(probe::most_runs(sampled.unwrap_or_default()))
    {
        thread::scope(|scope| {
            let threads = Vec::from_iter(group.iter().map(|host| scope.spawn(|| work(host))));
            results.extend(
                threads
                    .into_iter()
                    .map(|it| it.join().expect("a panic aborts")),
            );
        });
    }
    results.into_iter().collect()
}

struct Worker<'a> {
    task: NodeTask,
    run: &'a Run,
    host: &'a Host,
    settings: Settings,
    check_mode: bool,
    shows_diff: bool,
    report: &'a mut Report,
    result: NodeResult,
}

impl Worker<'_> {
    fn work(&mut self) -> Result<()> {
        if !self.task.is_on_peer() {
            self.identify()?;
            if !self.check_mode && self.run.operation != Operation::Verify {
                self.recover()?;
            }
        }
        match self.task {
            NodeTask::Check => self.check(),
            NodeTask::Before => self.before(),
            NodeTask::Act => self.act(),
            NodeTask::After => self.after(),
            NodeTask::PeerCheck | NodeTask::PeerBefore => self.baseline(),
            NodeTask::PeerAfter => self.verify().and_then(|()| self.try_what_is_silent()),
            NodeTask::Listen => self.finish_listening(),
        }
    }

    /// Undoes what earlier runs left in kube-proxy's way. The first task searches for it.
    fn recover(&mut self) -> Result<()> {
        let patience = self.settings.wait_timeout;
        if self.task != NodeTask::Check {
            return detach::recover(patience, self.report).map(drop);
        }
        detach::recover_by_comments(patience, self.report)?;
        let options = purge::Options {
            patience,
            ..Default::default()
        };
        carry::yield_sockets(&options, self.report)
    }

    /// The cluster judges a check's machine. Later, the host's name may have come to lead elsewhere.
    fn identify(&mut self) -> Result<()> {
        let (own, spec) = (machine::read()?, &self.host.spec);
        if self.task == NodeTask::Check {
            self.result.machine = Some(own);
            return Ok(());
        }
        ensure!(
            spec.machine.as_ref().is_some_and(|it| it.is_still(&own)),
            "this host is not the machine of Node {}",
            spec.node
        );
        Ok(())
    }

    /// Those of `probes` that are this host's to try.
    fn probe(&self, probes: &[Probe], attempts: u64, pod: Option<&Pod>) -> Result<Probed> {
        let is_own = |it: &&Probe| (it.origin == Origin::Peer) == self.task.is_on_peer();
        let own = Vec::from_iter(probes.iter().filter(is_own).cloned());
        probe::run(&own, limits(attempts), pod)
    }

    /// The error has all that is wrong with the host's settings for a purge.
    fn read_purge_options(&self, keep: Option<Mode>) -> Result<purge::Options, Vec<String>> {
        let mut options = purge::Options::read(self.host.settings.purge.clone())?;
        options.policy.keep = keep;
        options
            .policy
            .shared
            .0
            .extend(Ranges::of_valid(&self.run.shared_cidrs).0);
        options.check_mode = self.check_mode;
        Ok(options)
    }

    fn purge_options(&self, keep: Option<Mode>) -> Result<purge::Options> {
        let options = self.read_purge_options(keep);
        options.map_err(|it| anyhow!(it.join("; ")))
    }
}

fn limits(attempts: u64) -> Limits {
    Limits {
        attempts,
        timeout: PROBE_TIMEOUT,
    }
}
