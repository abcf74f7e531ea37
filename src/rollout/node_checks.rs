//! A node's refusals, from what `kube_proxy_info` says of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::check::{Check, Findings};
use super::operation::Operation;
use super::progress::Change;
use super::run::{NodeSpec, Run};
use super::{gapless, listed};
use crate::ownership::Mode;

#[derive(Debug, Default)]
pub struct Facts {
    /// What a purge would remove: counts by kind.
    pub found: BTreeMap<&'static str, usize>,
    pub clean: bool,
    pub processes: Vec<Process>,
    pub kernel: String,
    pub supported_modes: Vec<Mode>,
    pub foreign_ipvs_services: Vec<ForeignService>,
    /// By `remove`, or by the new mode.
    pub hazards: BTreeMap<String, Findings>,
}

#[derive(Debug, Default, Serialize)]
pub struct Process {
    pub pid: Option<u32>,
    pub synced: bool,
    pub started_by: &'static str,
    /// It is not a DaemonSet's. `None` where nothing tells.
    #[serde(skip)]
    pub is_foreign: Option<bool>,
    pub detail: String,
    pub mode: Option<Mode>,
    pub path: Option<String>,
    /// Where its PATH finds each of the firewall's programs.
    pub programs: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Serialize)]
pub struct ForeignService {
    pub service: String,
    pub excluded: bool,
}

impl Facts {
    /// Without a kube-proxy, what a switch finds is not the old mode's but all that there is.
    pub fn is_dirty(&self, job: Operation) -> bool {
        !self.clean
            && (job == Operation::Remove || job == Operation::Switch && !self.processes.is_empty())
    }
}

pub fn findings(facts: &Facts, run: &Run, spec: &NodeSpec) -> Findings {
    let mut findings = Findings::default();
    let hazards = |change: &str| facts.hazards.get(change).cloned().unwrap_or_default();
    match (run.operation, run.mode) {
        (Operation::Remove, _) => {
            check_starter(facts, run, spec, &mut findings);
            findings.extend(hazards("remove"));
        }
        (Operation::Restore, Some(mode)) if facts.processes.is_empty() && spec.runs_kube_proxy => {
            check_start(facts, mode, &mut findings);
        }
        (Operation::Switch, Some(mode)) => {
            check_starter(facts, run, spec, &mut findings);
            // Going back must stay open to a node that the new mode has broken.
            let goes_back = spec.change == Some(Change::SwitchBack);
            if !goes_back {
                check_running_mode(
                    facts,
                    run.configured_mode.filter(|_| spec.proxy.is_none()),
                    mode,
                    &mut findings,
                );
                findings.extend(hazards(mode.name()));
                findings.extend(
                    run.final_mode
                        .map(|it| hazards(it.name()))
                        .unwrap_or_default(),
                );
            }
            // Also a node that is finished: the end of the switch starts its kube-proxy once more.
            if spec.change.is_some() || spec.progress.is_away() {
                for starting in [mode].into_iter().chain(run.final_mode) {
                    check_start(facts, starting, &mut findings);
                }
            }
            if spec.change == Some(Change::Switch) && !spec.pod_hides && spec.proxy.is_none() {
                for process in &facts.processes {
                    check_image(process, run.final_mode.unwrap_or(mode), &mut findings);
                }
            }
        }
        _ => {}
    }
    findings
}

/// For a kube-proxy that the run has no way to stop.
fn check_starter(facts: &Facts, run: &Run, spec: &NodeSpec, findings: &mut Findings) {
    let is_out_of_reach = |process: &&Process| {
        spec.proxy.is_none() && process.is_foreign.unwrap_or(!spec.runs_kube_proxy)
    };
    for process in facts.processes.iter().filter(is_out_of_reach) {
        let (how, detail) = (process.started_by.replace('_', " "), &process.detail);
        let problem = format!("kube-proxy is not the DaemonSet's ({how}: {detail})");
        let remedy = match run.has_daemon_set {
            true => {
                "Have the whole cluster run it in one way first, by the DaemonSet or by each node"
            }
            false => {
                "Give the tasks that stop and start it in unproxy_apply_tasks and unproxy_revert_tasks"
            }
        };
        findings.refuse(Check::Owner, problem, remedy);
    }
}

/// A rollback, and a pod that restarts outside the batch, go by the ConfigMap.
fn check_running_mode(
    facts: &Facts,
    configured: Option<Mode>,
    mode: Mode,
    findings: &mut Findings,
) {
    for running in facts.processes.iter().filter_map(|it| it.mode) {
        if let Some(configured) = configured.filter(|it| ![*it, mode].contains(&running)) {
            findings.refuse(
                Check::Rollout,
                format!("kube-proxy runs in {running} mode, but its ConfigMap says {configured}"),
                format!("Set mode: {running} there again, and leave the change to this playbook"),
            );
        }
    }
}

/// The rollback of a removal starts kube-proxy anew, and in nftables mode that flushes IPVS. The
/// plan judges this, since the node's checks run before the network plugin's settings are read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flush {
    /// Why kube-proxy's image cannot be kept from it.
    obstacle: Option<String>,
    exposed: Option<String>,
}

impl Flush {
    pub fn in_a_rollback(facts: &Facts, run: &Run) -> Option<Self> {
        let mut running = facts.processes.iter();
        let process = running.find(|it| it.mode == Some(Mode::Nftables))?;
        (run.operation == Operation::Remove).then(|| Self {
            obstacle: obstacle_in_image(process),
            exposed: listed(facts.foreign_ipvs_services.iter().map(|it| &it.service)),
        })
    }

    pub fn check(&self, spec: &NodeSpec, findings: &mut Findings) {
        if spec.pod_hides {
            return;
        }
        if spec.plugin.serves_through_ipvs() {
            if let Some(obstacle) = self.obstacle.as_ref().filter(|_| spec.proxy.is_none()) {
                gapless::refuse_the_flush(gapless::Occasion::Rollback, obstacle, findings);
            }
        } else if let Some(exposed) = &self.exposed {
            findings.refuse(
                Check::ForeignIpvs,
                format!("a rollback would start kube-proxy in nftables mode, which flushes all of IPVS, and would delete {exposed}"),
                "Run switch_mode to iptables first. If their owner puts them back, you may skip this check",
            );
        }
    }
}

fn check_start(facts: &Facts, mode: Mode, findings: &mut Findings) {
    if !facts.supported_modes.contains(&mode) {
        findings.refuse(
            Check::Kernel,
            format!(
                "Linux {} cannot run kube-proxy in {mode} mode",
                facts.kernel
            ),
            "Install the kernel's modules for it, or a newer kernel",
        );
    }
    let foreign = facts.foreign_ipvs_services.iter();
    let exposed = foreign.filter(|it| mode == Mode::Nftables || !it.excluded);
    let Some(exposed) = listed(exposed.map(|it| &it.service)) else {
        return;
    };
    match mode {
        Mode::Nftables => findings.refuse(
            Check::ForeignIpvs,
            format!(
                "kube-proxy in nftables mode flushes all of IPVS when it starts, excludeCIDRs or not, \
                 and would delete {exposed}"
            ),
            "Move those services off IPVS (kube-vip: kube_vip_lb_enable: false)",
        ),
        Mode::Ipvs => findings.refuse(
            Check::ForeignIpvs,
            format!("kube-proxy in IPVS mode would delete {exposed}"),
            "Set ipvs.excludeCIDRs in unproxy_proxy_config to their addresses, with the ranges that \
             it lists already",
        ),
        _ => {}
    }
}

fn check_image(process: &Process, mode: Mode, findings: &mut Findings) {
    let is_hidden = |old: &Mode| !gapless::programs_to_hide(*old, mode).is_empty();
    let Some(old) = process.mode.filter(is_hidden) else {
        return;
    };
    if let Some(obstacle) = obstacle_in_image(process) {
        gapless::refuse(old, &obstacle, "Use an image with the usual PATH", findings);
    }
}

fn obstacle_in_image(process: &Process) -> Option<String> {
    match (&process.path, &process.programs) {
        (Some(path), Some(programs)) => gapless::obstacle_in_image(path, programs.values()),
        _ => Some("its process cannot be seen".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::progress::Progress;
    use Mode::{Iptables, Ipvs, Nftables};

    fn node(running: Option<Mode>) -> Facts {
        let process = |mode| Process {
            mode: Some(mode),
            path: Some("/usr/local/sbin:/usr/sbin".into()),
            programs: Some(BTreeMap::from([("nft".into(), "/usr/sbin/nft".into())])),
            ..Process::default()
        };
        Facts {
            processes: running.map(process).into_iter().collect(),
            supported_modes: vec![Iptables, Ipvs, Nftables],
            ..Facts::default()
        }
    }

    fn with_excluded(running: Option<Mode>) -> Facts {
        let mut facts = with_foreign(running);
        facts.foreign_ipvs_services[0].excluded = true;
        facts
    }

    fn with_foreign(running: Option<Mode>) -> Facts {
        let (service, excluded) = ("TCP 192.0.2.100:6443".into(), false);
        Facts {
            foreign_ipvs_services: vec![ForeignService { service, excluded }],
            ..node(running)
        }
    }

    fn refused(
        facts: &Facts,
        job: Operation,
        mode: Mode,
        change: Option<Change>,
        progress: Progress,
    ) -> Vec<Check> {
        let run = Run {
            operation: job,
            mode: Some(mode),
            configured_mode: Some(Iptables),
            ..Run::default()
        };
        let spec = NodeSpec {
            change,
            progress,
            runs_kube_proxy: true,
            ..NodeSpec::default()
        };
        let mut found = findings(facts, &run, &spec);
        if let Some(flush) = Flush::in_a_rollback(facts, &run) {
            flush.check(&spec, &mut found);
        }
        found.refusals.iter().map(|it| it.check).collect()
    }

    #[test]
    fn a_node_is_refused_only_where_the_job_would_harm_it() {
        let old = Some(Iptables);
        let mut unit = node(old);
        unit.processes[0].is_foreign = Some(true);
        let mut other_path = node(old);
        other_path.processes[0].path = Some("/opt/bin".into());
        let plain_kernel = Facts {
            supported_modes: vec![Iptables],
            ..node(old)
        };
        for (job, mode, facts, checks) in [
            (
                Operation::Switch,
                Ipvs,
                &with_foreign(old),
                vec![Check::ForeignIpvs],
            ),
            (Operation::Switch, Ipvs, &with_excluded(old), vec![]),
            (
                Operation::Switch,
                Nftables,
                &with_excluded(old),
                vec![Check::ForeignIpvs],
            ),
            (Operation::Switch, Iptables, &with_foreign(old), vec![]),
            (Operation::Switch, Ipvs, &plain_kernel, vec![Check::Kernel]),
            (
                Operation::Switch,
                Nftables,
                &node(Some(Ipvs)),
                vec![Check::Rollout],
            ),
            (Operation::Switch, Nftables, &other_path, vec![Check::Gap]),
            (Operation::Switch, Ipvs, &other_path, vec![]),
            (
                Operation::Restore,
                Ipvs,
                &with_foreign(None),
                vec![Check::ForeignIpvs],
            ),
            (
                Operation::Restore,
                Nftables,
                &with_excluded(Some(Nftables)),
                vec![],
            ),
            (Operation::Remove, Ipvs, &with_foreign(old), vec![]),
            (
                Operation::Remove,
                Nftables,
                &with_foreign(Some(Nftables)),
                vec![Check::ForeignIpvs],
            ),
            (Operation::Remove, Ipvs, &unit, vec![Check::Owner]),
        ] {
            let found = refused(facts, job, mode, Some(Change::Switch), Progress::Untouched);
            assert_eq!(found, checks, "{job:?} {mode} {facts:?}");
        }
    }

    #[test]
    fn a_finished_node_is_checked_until_the_switch_has_ended() {
        let facts = with_excluded(Some(Nftables));
        let at = |progress| refused(&facts, Operation::Switch, Nftables, None, progress);
        assert_eq!(at(Progress::Finished), [Check::ForeignIpvs]);
        assert_eq!(at(Progress::Untouched), []);
    }

    #[test]
    fn a_node_may_go_back_whatever_it_runs() {
        let back = Some(Change::SwitchBack);
        assert_eq!(
            refused(
                &node(Some(Nftables)),
                Operation::Switch,
                Iptables,
                back,
                Progress::Started
            ),
            []
        );
    }
}
