//! A stand-in for `rollout_node`.

use super::faults::Faults;
use super::playbook::{Command, Killed};
use super::world::{Machine, World};
use crate::rollout::machine;
use crate::rollout::operation::Operation;
use crate::rollout::probe::{Origin, Outcome, Probe, Rehearsal, choice};
use crate::rollout::run::{Host, NodeResult, NodeTask, Purge, Run};
use crate::rollout::settings::Settings;

pub fn work(
    world: &mut World,
    faults: &mut Faults,
    task: NodeTask,
    run: &Run,
    host: &Host,
    command: Command,
) -> Result<NodeResult, Killed> {
    let is_up = |name: &String| world.machines.get(name).is_some_and(|it| !it.unreachable);
    let is_reached = match task.is_on_peer() {
        true => host.spec.peers.iter().any(is_up),
        false => is_up(&host.name),
    };
    let (true, Some(machine)) = (is_reached, world.machines.get_mut(&host.name)) else {
        return Ok(NodeResult {
            unreachable: true,
            error: Some("no route".into()),
            ..NodeResult::default()
        });
    };
    let (mut result, verify) = (NodeResult::default(), &host.spec.verify);
    machine.is_detached &= task.is_on_peer() || command.check_mode;
    let mut probes = match task {
        NodeTask::After | NodeTask::PeerAfter => verify.probes.clone(),
        _ => {
            let settings = Settings::read(&host.settings, run.operation).expect("sound settings");
            choice::all(run, &host.spec, &settings)
        }
    };
    probes.retain(|it| (it.origin == Origin::Peer) == task.is_on_peer());
    if task == NodeTask::After {
        result.error = purge(machine, faults, host)?.map(Into::into);
    }
    let outcomes = |answers: bool| {
        let outcome = |probe: &Probe| Outcome {
            probe: probe.clone(),
            error: (!answers).then(|| "refused".into()),
        };
        probes.iter().map(outcome).collect()
    };
    result.probed.outcomes = outcomes(machine.answers());
    result.dirty =
        run.operation != Operation::Restore && machine.rules.iter().any(|it| Some(*it) != run.mode);
    result.machine = Some(machine::Machine {
        boot_id: Some(machine.boot_id.clone()),
        addresses: [machine.address].into_iter().flatten().collect(),
        ..machine::Machine::default()
    });
    let rehearses = run.operation == Operation::Remove && command.rehearses;
    if task == NodeTask::Before && rehearses && !machine.replacement_works {
        result.rehearsal = Some(Rehearsal::Failed(outcomes(machine.replacement_works)));
    }
    Ok(result)
}

/// Returns the task's error.
fn purge(
    machine: &mut Machine,
    faults: &mut Faults,
    host: &Host,
) -> Result<Option<&'static str>, Killed> {
    let verify = &host.spec.verify;
    if machine.pod.filter(|it| !it.hangs).map(|it| it.mode) != verify.mode {
        return Ok(Some("kube-proxy is not as it should be"));
    }
    if verify.purge != Purge::Due || machine.rules.iter().all(|it| Some(*it) == verify.mode) {
        return Ok(None);
    }
    machine.is_detached = true;
    faults.kill(30)?;
    machine.is_detached = false;
    if !machine.has_services() && !verify.probes.is_empty() {
        return Ok(Some("it runs on kube-proxy's last rules"));
    }
    machine.rules.retain(|it| Some(*it) == verify.mode);
    Ok(None)
}
