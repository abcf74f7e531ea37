//! Faults at chosen moments, which the seeded schedules seldom or never hit.

use super::faults::{Faults, revert};
use super::playbook::{Command, Playbook};
use super::world::{Kubelet, Replacement, World};
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::objects::{NODE, Object, backup, kubeadm};
use crate::ownership::Mode;
use crate::rollout::check::Check;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Progress;
use crate::rollout::protocol::Stage;
use crate::rollout::run::{Ended, NodeTask};
use crate::rollout::settings::TaskFiles;

pub const REMOVE: Command = Command {
    operation: Operation::Remove,
    mode: Mode::Nftables,
    serial: "100%",
    rehearses: false,
    controls: false,
    check_mode: false,
};
const RESTORE: Command = Command {
    operation: Operation::Restore,
    ..REMOVE
};

pub fn three_nodes() -> World {
    let mut world = World::new();
    for name in ["a", "b", "c"] {
        world.join(name, Replacement::Works);
    }
    world
}

/// What the run says at its end, and whether it failed. `steps` take it part of the way.
pub fn run(
    world: &mut World,
    command: Command,
    steps: impl FnOnce(&mut Playbook),
) -> (String, bool) {
    let mut none = Faults::default();
    let mut playbook = Playbook::new(world, &mut none, command);
    steps(&mut playbook);
    whole(&mut playbook);
    assert!(playbook.run.has_ended);
    let outcome = playbook.run.outcome;
    let lines = [outcome.messages, outcome.checks.warnings];
    (lines.concat().join("\n"), outcome.failed)
}

pub fn whole(playbook: &mut Playbook) {
    playbook.play().unwrap();
}

fn progress(world: &World, name: &str) -> Progress {
    world.progress(REMOVAL, name)
}

fn limited(playbook: &mut Playbook) {
    playbook.whole_fleet = false;
    playbook.hosts.remove("a");
    whole(playbook);
}

#[test]
fn a_batch_fails_with_its_node_even_if_that_is_then_deleted() {
    let mut world = three_nodes();
    let (said, failed) = run(&mut world, REMOVE, |playbook| {
        playbook.play_until(Stage::Begin).unwrap();
        playbook.world.machines.get_mut("c").unwrap().is_stuck = true;
        playbook.play_until(Stage::Conclude).unwrap();
        playbook.world.leave("c");
    });
    assert!(
        failed && said.contains("c: after 300 s, kube-proxy still has a pod on c"),
        "{said}"
    );
    assert!(said.contains("Rolled back: b."), "{said}");
}

#[test]
fn a_node_that_a_purge_alone_has_broken_holds_up_every_later_run() {
    let mut world = three_nodes();
    world.objects.remove(&kubeadm::daemon_set());
    world.reconcile();
    world.machines.get_mut("b").unwrap().replacement_works = false;
    for _ in 0..2 {
        let (said, failed) = run(&mut world, REMOVE, whole);
        assert!(failed && said.contains("b MAY HAVE NO SERVICES"), "{said}");
        assert!(!world.machines["a"].rules.is_empty());
    }
    world.machines.get_mut("b").unwrap().replacement_works = true;
    assert!(!run(&mut world, REMOVE, whole).1);
    assert_eq!(progress(&world, "b"), Progress::Untouched);
}

#[test]
fn a_host_that_is_lost_in_the_operators_tasks_stops_the_run() {
    let mut world = three_nodes();
    let command = Command {
        controls: true,
        ..REMOVE
    };
    let (said, failed) = run(&mut world, command, |playbook| {
        playbook.play_until(Stage::Prepare).unwrap();
        let notes = &mut playbook.hosts.get_mut("b").unwrap().notes;
        notes.insert(TaskFiles::BeforeBatch, Ended::Passed);
        playbook.world.machines.get_mut("c").unwrap().unreachable = true;
        playbook.call().unwrap();
    });
    assert!(failed && said.contains("c: unproxy_before_batch did not finish"));
    assert_eq!(progress(&world, "b"), Progress::Untouched);
}

#[test]
fn a_node_that_goes_down_with_its_preparation_stops_the_run() {
    for (variable, kubelet) in [
        ("unproxy_restart_agents", Kubelet::Ready),
        ("unproxy_drain", Kubelet::Down),
    ] {
        let mut world = three_nodes();
        let (said, failed) = run(&mut world, REMOVE, |playbook| {
            for host in playbook.hosts.values_mut() {
                host.settings.variables.insert(variable.into(), true.into());
            }
            playbook
                .world
                .machines
                .values_mut()
                .for_each(|it| it.is_drained = true);
            playbook.play_until(Stage::Begin).unwrap();
            playbook.world.machines.get_mut("c").unwrap().unreachable = kubelet == Kubelet::Ready;
            playbook.world.set_kubelet("c", kubelet);
        });
        assert!(failed && said.contains("c: it went down"), "{said}");
        assert_eq!(progress(&world, "b"), Progress::Untouched);
    }
}

#[test]
fn a_damaged_backup_does_not_hide_a_half_done_node() {
    let mut world = three_nodes();
    let mut none = Faults::default();
    let mut killed = Playbook::new(&mut world, &mut none, REMOVE);
    killed.play_until(Stage::Conclude).unwrap();
    world.now += 3600;
    let saved = world.objects.get_mut(&backup::target()).unwrap();
    saved["data"] = serde_json::json!({});
    let (said, failed) = run(&mut world, REMOVE, whole);
    assert!(failed && said.contains("cannot read the backup"), "{said}");
    assert!(said.contains("b, c MAY HAVE NO SERVICES"), "{said}");
}

#[test]
fn a_limited_restore_frees_the_nodes_that_are_down() {
    for is_deleted in [false, true] {
        let mut world = three_nodes();
        let steps = if is_deleted { whole } else { limited };
        assert!(!run(&mut world, REMOVE, steps).1);
        world.set_kubelet("c", Kubelet::Down);
        let (said, failed) = run(&mut world, RESTORE, limited);
        assert!(failed && said.contains("is not Ready: c."), "{said}");
        world.set_kubelet("c", Kubelet::Ready);
        let has_pod = ["a", "b", "c"].map(|it| world.machines[it].pod.is_some());
        assert_eq!(has_pod, [!is_deleted, true, true]);
        assert_eq!(said.contains("still off a."), is_deleted, "{said}");
    }
}

#[test]
fn a_host_without_a_node_holds_up_a_removal_but_no_restore() {
    let mut world = three_nodes();
    assert!(!run(&mut world, REMOVE, limited).1);
    world.objects.remove(&NODE.named("c"));
    let (said, failed) = run(&mut world, REMOVE, whole);
    assert!(failed && said.contains("[nodes] c: "), "{said}");
    let (said, failed) = run(&mut world, RESTORE, whole);
    assert!(!failed && said.contains("c is left out: "), "{said}");
    assert!(world.machines["b"].pod.is_some());
}

#[test]
fn a_node_mends_itself_and_is_rolled_back_once_the_api_server_answers() {
    let mut world = three_nodes();
    let (said, failed) = run(&mut world, REMOVE, |playbook| {
        playbook.play_until(Stage::Conclude).unwrap();
        playbook
            .world
            .machines
            .get_mut("b")
            .unwrap()
            .replacement_works = false;
        playbook.on_the_hosts().unwrap();
        playbook.lose_call();
        playbook.lose_call();
        assert!(playbook.world.machines["b"].answers());
        assert_eq!(playbook.in_doubt, ["b", "c"]);
    });
    assert!(failed && said.contains("[api] no route to host"), "{said}");
    assert!(
        said.contains("b: it runs on kube-proxy's last rules"),
        "{said}"
    );
    assert!(said.contains("Rolled back: b, c."), "{said}");
}

#[test]
fn a_rollback_goes_past_a_sick_api_host_and_a_lease_that_is_gone() {
    let mut world = three_nodes();
    let (said, failed) = run(&mut world, REMOVE, |playbook| {
        playbook.play_until(Stage::Conclude).unwrap();
        playbook
            .world
            .machines
            .get_mut("b")
            .unwrap()
            .replacement_works = false;
        (playbook.world.lease, playbook.faults.has_a_sick_api_host) = (None, true);
    });
    assert!(failed && said.contains("Stopped at b, c."), "{said}");
    assert!(world.machines.values().all(|it| it.pod.is_some()));
}

#[test]
fn a_run_whose_lease_was_taken_over_begins_no_further_batch() {
    let mut world = three_nodes();
    let (said, failed) = run(&mut world, REMOVE, |playbook| {
        playbook.play_until(Stage::Begin).unwrap();
        let mut none = Faults::default();
        let mut second = Playbook::new(playbook.world, &mut none, RESTORE);
        let variables = &mut second.hosts.get_mut("a").unwrap().settings.variables;
        variables.insert("unproxy_take_over".into(), true.into());
        second.play().unwrap();
        assert!(!second.run.outcome.failed);
    });
    assert!(
        failed && said.contains("was deleted or taken over"),
        "{said}"
    );
    assert!(world.machines.values().all(|it| it.pod.is_some()));
}

#[test]
fn a_run_that_the_lease_refuses_names_the_half_done_nodes() {
    let (mut world, mut none) = (three_nodes(), Faults::default());
    let mut first = Playbook::new(&mut world, &mut none, REMOVE);
    first.play_until(Stage::Conclude).unwrap();
    let (said, _) = run(&mut world, RESTORE, whole);
    assert!(said.starts_with("[interrupted] b, c MAY HAVE"), "{said}");
    assert!(said.contains("unproxy_take_over"), "{said}");
    assert!(said.contains("may be its current batch"), "{said}");
}

#[test]
fn a_reverted_batch_fails_the_run_and_alarms_no_later_one() {
    for (keeps_annotations, stage) in [
        (true, Stage::Begin),
        (false, Stage::Begin),
        (true, Stage::Finish),
    ] {
        let mut world = three_nodes();
        let (said, failed) = run(&mut world, REMOVE, |playbook| {
            playbook.play_until(Stage::Conclude).unwrap();
            playbook.play_until(stage).unwrap();
            revert(playbook.world, keeps_annotations);
        });
        assert!(failed && said.contains("No longer done: "), "{said}");
        assert!(
            said.contains("DaemonSet was replaced") && !said.contains("MAY HAVE"),
            "{said}"
        );
        assert_eq!(
            world.objects[&kubeadm::daemon_set()]["spec"],
            super::world::daemon_set(world.release)["spec"]
        );
        assert!(!run(&mut world, REMOVE, whole).1);
    }
}

#[test]
fn a_failed_drain_restarts_no_agent() {
    for is_held_up in [true, false] {
        let mut world = three_nodes();
        world.machines.get_mut("c").unwrap().holds_up_a_drain = is_held_up;
        let command = Command {
            controls: true,
            ..REMOVE
        };
        assert_eq!(run(&mut world, command, whole).1, is_held_up);
        assert!(
            world
                .machines
                .values()
                .all(|it| it.has_stale_agent == is_held_up)
        );
    }
}

#[test]
fn a_host_that_is_another_machine_changes_nothing() {
    let mut world = three_nodes();
    world.machines.get_mut("c").unwrap().boot_id = "another".into();
    let before = world.objects.clone();
    let (said, failed) = run(&mut world, REMOVE, whole);
    assert!(failed && said.contains("[machine] c: "), "{said}");
    assert_eq!(world.objects, before);
}

#[test]
fn a_restore_that_reaches_no_host_changes_nothing() {
    let mut world = three_nodes();
    assert!(!run(&mut world, REMOVE, whole).1);
    world
        .machines
        .values_mut()
        .for_each(|it| it.unreachable = true);
    let (said, failed) = run(&mut world, RESTORE, whole);
    assert!(failed && said.contains("[machine] no host"), "{said}");
    assert!(!world.objects.contains_key(&kubeadm::daemon_set()));
}

#[test]
fn a_batch_that_loses_the_lease_in_its_preparation_is_closed() {
    let command = Command {
        controls: true,
        ..REMOVE
    };
    run(&mut three_nodes(), command, |playbook| {
        playbook.play_until(Stage::Prepare).unwrap();
        playbook.world.lease.as_mut().unwrap()["spec"]["holderIdentity"] = "another".into();
        whole(playbook);
        assert!(
            playbook.hosts["b"]
                .notes
                .contains_key(&TaskFiles::AlwaysAfterBatch)
        );
    });
}

#[test]
fn one_hosts_skip_of_gap_is_refused() {
    let switch = Command {
        operation: Operation::Switch,
        ..REMOVE
    };
    for (skipping, is_refused) in [("b", true), ("abc", false)] {
        let (said, failed) = run(&mut three_nodes(), switch, |playbook| {
            for host in playbook
                .hosts
                .values_mut()
                .filter(|it| skipping.contains(&it.name))
            {
                host.settings.variables["unproxy_skip_checks"] = "owner,gap".into();
            }
            playbook.play_until(Stage::Plan).unwrap();
            playbook.on_the_hosts().unwrap();
            let results = &mut playbook.hosts.get_mut("b").unwrap().results;
            let findings = &mut results.get_mut(&NodeTask::Check).unwrap().findings;
            findings.refuse(Check::Gap, "its image", "Another");
            playbook.call().unwrap();
        });
        assert_eq!(failed, is_refused, "{said}");
        assert!(said.contains("cannot be kept in force on b"), "{said}");
    }
}

/// `tests/cluster/test_stages.py` finds the same in the real playbooks.
#[test]
fn the_stages_come_in_the_order_of_the_real_playbooks() {
    let wanted = crate::yaml::parse(include_str!("../../../../tests/fixtures/stages.yml")).unwrap();
    let switch = Command {
        operation: Operation::Switch,
        ..REMOVE
    };
    let controlled = Command {
        controls: true,
        ..REMOVE
    };
    for (name, command, is_broken) in [("switch", switch, false), ("rollback", controlled, true)] {
        let (mut world, mut none) = (three_nodes(), Faults::default());
        world.machines.get_mut("a").unwrap().replacement_works = !is_broken;
        let mut playbook = Playbook::new(&mut world, &mut none, command);
        playbook.play().unwrap();
        let wanted = Vec::from_iter(wanted.words(&format!("/{name}")));
        assert_eq!(playbook.trace.join(", "), wanted.join(", "));
    }
}

#[test]
fn a_rollback_without_a_probe_claims_no_answer() {
    let (said, failed) = run(&mut three_nodes(), REMOVE, |playbook| {
        for host in playbook.hosts.values_mut() {
            let variables = &mut host.settings.variables;
            variables["unproxy_probe"] = "".into();
            variables["unproxy_probe_node_port"] = 0.into();
            variables["unproxy_skip_checks"] = "replacement,owner,probe".into();
        }
        playbook.play_until(Stage::Conclude).unwrap();
        playbook.on_the_hosts().unwrap();
        playbook
            .hosts
            .get_mut("b")
            .unwrap()
            .results
            .remove(&NodeTask::After);
        playbook.call().unwrap();
    });
    assert!(
        failed && said.contains("Rolled back: b, c. NOT VERIFIED"),
        "{said}"
    );
}
