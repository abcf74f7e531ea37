//! A step that fails stops the steps that rely on it, and no others.

use std::time::Duration;

use super::api::Api;
use super::cases::{REMOVE, run, three_nodes, whole};
use super::faults::revert;
use super::playbook::{Command, Playbook};
use super::world::{AGENT, Kubelet, World};
use crate::ansible::Report;
use crate::cluster::apply::{Applied, Executor};
use crate::cluster::checks::replacement::StalePod;
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::objects::{KUBE_PROXY, NAMESPACE};
use crate::cluster::plans::{Pods, Step};
use crate::cluster::server::Server;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Progress;

pub fn only(host: &str) -> impl FnOnce(&mut Playbook) {
    move |playbook| {
        playbook.whole_fleet = false;
        playbook.hosts.retain(|name, _| name == host);
    }
}

fn execute(world: &mut World, steps: Vec<Step>) -> Applied {
    let server = Api::of(world);
    let executor = Executor {
        server: &server,
        check_mode: false,
        awaits_deletions: true,
        wait_timeout: Duration::from_secs(300),
        claim: None,
        renewed: server.instant().into(),
    };
    executor.run(&steps.into(), &mut Report::default()).unwrap()
}

fn mark(node: &str) -> Step {
    Step::Mark {
        node: node.into(),
        rollout: REMOVAL,
        progress: Progress::Unverified,
    }
}

#[test]
fn a_label_that_cannot_be_cleared_keeps_the_affinity_out() {
    let mut world = three_nodes();
    assert!(!run(&mut world, REMOVE, only("c")).1);
    let keeps_annotations = false;
    revert(&mut world, keeps_annotations);
    world.guarded = Some("c".into());
    let (said, failed) = run(&mut world, REMOVE, only("b"));
    assert_eq!(world.violation, None);
    assert!(failed && said.contains("cannot label Node c"), "{said}");
    assert!(world.machines.values().all(|it| it.pod.is_some()));
}

#[test]
fn a_node_that_refuses_patches_keeps_no_other_from_its_restore() {
    let mut world = three_nodes();
    assert!(!run(&mut world, REMOVE, whole).1);
    world.guarded = Some("a".into());
    let restore = Command {
        operation: Operation::Restore,
        serial: "",
        ..REMOVE
    };
    assert!(run(&mut world, restore, whole).1);
    assert!(world.machines.values().all(|it| it.pod.is_some()));
}

#[test]
fn no_agent_restarts_once_a_node_of_the_batch_has_failed() {
    let mut world = three_nodes();
    world.set_kubelet("c", Kubelet::Down);
    let gone = Step::Await {
        daemon_set: KUBE_PROXY,
        nodes: ["c".into()].into(),
        until: Pods::Gone,
    };
    let agent = |node: &str| StalePod {
        node: node.into(),
        namespace: NAMESPACE.into(),
        pod: format!("{AGENT}.{node}"),
        daemon_set: AGENT.into(),
    };
    let start = world.now;
    let applied = execute(
        &mut world,
        vec![gone, Step::Restart(vec![agent("b"), agent("c")])],
    );
    assert_eq!(applied.reasons(), "Node c is not Ready");
    assert!(world.machines.values().all(|it| it.has_stale_agent));
    assert!(applied.is_cut_short && world.now - start < 60);
}

#[test]
fn a_failure_holds_up_the_next_batch_and_no_node_of_its_own() {
    let mut world = three_nodes();
    world.guarded = Some("a".into());
    execute(
        &mut world,
        vec![mark("a"), mark("b"), Step::NextBatch, mark("c")],
    );
    let marked = ["a", "b", "c"].map(|it| world.is_half_done(it));
    assert_eq!(marked, [false, true, false]);
}
