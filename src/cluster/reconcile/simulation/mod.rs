//! The real decisions, driven through thousands of seeded schedules of faults.

mod api;
mod cases;
mod executor;
mod faults;
mod fleet;
mod node;
mod outcomes;
mod playbook;
mod two_parts;
mod world;

use fastrand::Rng;

use crate::cluster::objects::{KUBE_PROXY, NODE, Object, kubeadm, rollout};
use crate::ownership::Mode;
use crate::rollout::lifecycle::State;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Progress;
use crate::rollout::run::Run;
use crate::rollout::settings::TaskFiles;
use faults::Faults;
use playbook::{Command, Playbook};
use world::{Kubelet, Pod, Replacement, World};

const SCHEDULES: u64 = 2000;

impl Command {
    fn reversed(self) -> Self {
        match (self.operation, self.mode) {
            (Operation::Remove, _) => Self {
                operation: Operation::Restore,
                ..self
            },
            (Operation::Switch, Mode::Nftables) => Self {
                mode: Mode::Iptables,
                ..self
            },
            (Operation::Switch, _) => Self {
                mode: Mode::Nftables,
                ..self
            },
            _ => Self {
                operation: Operation::Remove,
                ..self
            },
        }
    }
}

/// Up to three runs with faults, of a change or its reverse, and then one without.
fn schedule(seed: u64, broken_transition: Option<(Progress, Progress)>) -> Option<String> {
    let mut dice = Rng::with_seed(seed);
    let mut command = Command {
        operation: if dice.bool() {
            Operation::Remove
        } else {
            Operation::Switch
        },
        mode: Mode::Nftables,
        serial: ["", "2", "100%"][dice.usize(..3)],
        rehearses: dice.bool(),
        controls: dice.u8(..4) == 0,
        check_mode: false,
    };
    let mut world = World::new();
    world.broken_transition = broken_transition;
    for name in ["a", "b", "c"] {
        let replacement = match dice.u8(..10) {
            0 => Replacement::Broken,
            _ => Replacement::beside(command.operation),
        };
        world.join(name, replacement);
    }
    for _ in 0..dice.u8(1..=3) {
        disturbed_run(&mut world, command, Faults::seeded(dice.u64(..)));
        world.now += 3600;
        if dice.u8(..3) == 0 {
            command = command.reversed();
        }
    }
    // The last part of a switch is finished, and never undone.
    let under_way = world.mode_in(rollout::INTERIM);
    command.mode = under_way
        .filter(|_| under_way == world.mode_in(KUBE_PROXY))
        .unwrap_or(command.mode);
    repair(&mut world, command);
    undisturbed_run(&mut world, command);
    world.violation.map(|it| format!("seed {seed}: {it}"))
}

fn disturbed_run(world: &mut World, command: Command, mut faults: Faults) {
    faults.guard_a_node(world);
    let half_done = world.machines.keys().filter(|it| world.is_half_done(it));
    let was_half_done = Vec::from_iter(half_done.cloned());
    let mut playbook = Playbook::new(world, &mut faults, command);
    let _ = playbook.play();
    let Playbook {
        run,
        lost,
        in_doubt,
        id,
        hosts,
        ..
    } = playbook;
    if faults.killed || faults.overtaken {
        return;
    }
    let (lost, said) = (lost > 0 && !run.has_ended, &run.outcome.messages);
    world.require(lost || run.has_ended, || "the run has no end".into());
    let holder = world
        .lease
        .as_ref()
        .map(|it| it.text("/spec/holderIdentity"));
    let has_said_so = run
        .outcome
        .checks
        .warnings
        .concat()
        .contains("the Lease stays");
    let is_unlocked = lost || has_said_so || holder != Some(&id);
    world.require(is_unlocked, || "the run kept its Lease".into());
    let first_line = said.first().filter(|_| run.outcome.failed);
    let first_line = first_line.map_or("", String::as_str);
    for name in Vec::from_iter(world.machines.keys().cloned()) {
        let is_new = !was_half_done.contains(&name);
        let is_named = match lost {
            true => in_doubt.contains(&name) || !is_new,
            false => first_line.split([' ', ',']).any(|it| it == name),
        };
        world.require(is_named || !world.is_half_done(&name), || {
            format!("{name} is half done, and the run says: {first_line}")
        });
        let can_roll_back = is_new && !lost && !faults.gave_up && world.node(&name).is_ready();
        let is_rolled_back = world.machines[&name].has_services()
            || !can_roll_back
            || command.operation == Operation::Restore;
        world.require(is_rolled_back, || {
            format!("{name} was not rolled back: {said:?}")
        });
        let pod = world.machines[&name].pod;
        let is_as_asked = match command.operation {
            Operation::Remove => pod.is_none(),
            Operation::Switch => pod.is_some_and(|it| it.mode == command.mode),
            _ => pod.is_some(),
        };
        world.require(is_as_asked || run.outcome.failed || lost, || {
            format!("{name} has {pod:?}, and the run succeeds: {said:?}")
        });
        let Some(host) = hosts.get(&name) else {
            continue;
        };
        let is_done = host.spec.status.state == State::Done;
        world.require(!is_done || !host.spec.status.verified.is_empty(), || {
            format!("{name} is done, and no probe says so")
        });
        let has_pod = world.machines[&name].pod.is_some() && world.node(&name).is_ready();
        let is_undone = command.operation == Operation::Remove && has_pod && !run.outcome.failed;
        world.require(!is_done || !is_undone || lost, || {
            format!("{name} has kube-proxy again, and the run says: {said:?}")
        });
        let has_run = |which| host.notes.contains_key(&which);
        let is_closed = has_run(TaskFiles::BeforeBatch) == has_run(TaskFiles::AlwaysAfterBatch);
        world.require(is_closed, || format!("{name} stays out of its balancer"));
    }
}

fn repair(world: &mut World, command: Command) {
    world.guarded = None;
    for name in Vec::from_iter(world.machines.keys().cloned()) {
        let machine = world.machines.get_mut(&name).expect("listed");
        (machine.unreachable, machine.replacement_works) =
            (false, command.operation != Operation::Switch);
        machine.holds_up_a_drain = false;
        machine.pod.take_if(|it| it.hangs);
        world.set_kubelet(&name, Kubelet::Ready);
    }
}

fn undisturbed_run(world: &mut World, command: Command) {
    let mut none = Faults::default();
    let mut play = |world: &mut World, command| {
        let mut playbook = Playbook::new(world, &mut none, command);
        let _ = playbook.play();
        let Run {
            has_ended, outcome, ..
        } = playbook.run;
        world.require(has_ended && !outcome.failed, || {
            format!("the last run failed: {:?}", outcome.messages)
        });
        outcome.messages
    };
    let before = (world.objects.clone(), world.lease.clone());
    let preview = Command {
        check_mode: true,
        ..command
    };
    play(world, preview);
    let is_unchanged = before == (world.objects.clone(), world.lease.clone());
    world.require(is_unchanged, || "--check has changed something".into());
    let said = play(world, command);
    let mode = match command.operation {
        Operation::Remove => None,
        Operation::Restore => Some(Mode::Iptables),
        _ => Some(command.mode),
    };
    let pod = mode.map(|mode| Pod {
        daemon_set: KUBE_PROXY,
        mode,
        hangs: false,
    });
    let stray = world
        .machines
        .iter()
        .find(|(_, it)| it.pod != pod || it.is_detached || !it.rules.iter().eq(&mode));
    let stray = stray.map(|it| format!("{it:?} is left by {command:?}"));
    world.require(stray.is_none(), || stray.clone().unwrap_or_default());
    let is_marked = world.objects.iter().any(|(target, it)| {
        let has_marks =
            it.entries("/metadata/labels").next().is_some() || it["spec"]["unschedulable"] == true;
        target.kind == NODE && has_marks || target.name == rollout::INTERIM
    });
    let spec = world
        .objects
        .get(&kubeadm::daemon_set())
        .map(|it| it["spec"].clone());
    let is_as_new = spec == mode.map(|_| world::daemon_set(world.release)["spec"].take());
    world.require(is_as_new && !is_marked && world.lease.is_none(), || {
        format!("{command:?} leaves its marks: {said:?}")
    });
}

#[test]
fn every_schedule_keeps_the_guarantees_and_one_more_run_finishes() {
    let half = |first| {
        Vec::from_iter(
            (first..SCHEDULES)
                .step_by(2)
                .filter_map(|seed| schedule(seed, None)),
        )
    };
    let odd = std::thread::spawn(move || half(1));
    let violations = [half(0), odd.join().unwrap()].concat();
    assert!(
        violations.is_empty(),
        "{}: {:#?}",
        violations.len(),
        &violations[..violations.len().min(20)]
    );
}

#[test]
fn a_broken_transition_is_found() {
    use Progress::*;
    for broken in [
        (Started, Finished),
        (Unverified, Untouched),
        (Stopping, Finished),
    ] {
        assert!(
            (0..100).any(|seed| schedule(seed, Some(broken)).is_some()),
            "{broken:?}"
        );
    }
}
