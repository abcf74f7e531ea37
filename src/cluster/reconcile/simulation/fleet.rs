//! What the calls carry in a large fleet with `unproxy_probe_services=all`.

use std::net::SocketAddr;

use super::cases::REMOVE;
use super::faults::Faults;
use super::playbook::Playbook;
use super::world::{Replacement, World};
use crate::rollout::probe::{AddressKind, Protocol, Target};
use crate::rollout::protocol::Stage;

fn fleet(hosts: usize) -> World {
    let mut world = World::new();
    for number in 0..hosts {
        world.join(&format!("node{number:03}"), Replacement::Works);
    }
    world
}

/// The Services get their ports once the checks are in, which keep only one answer of each node.
fn plan_with_ports(playbook: &mut Playbook, ports: u16) {
    playbook.play_until(Stage::Plan).unwrap();
    playbook.on_the_hosts().unwrap();
    let target = |port| Target {
        address: SocketAddr::from(([10, 96, 100, 100], port)),
        protocol: Protocol::Tcp,
        kind: AddressKind::Cluster,
        service: Some(format!("a-namespace/a-service-{port}")),
        local: false,
        required: false,
    };
    playbook.run.samples[0].targets = (1..=ports).map(target).collect();
    playbook.call().unwrap();
}

fn size_of_next_call(playbook: &Playbook) -> usize {
    serde_json::to_vec(&playbook.next_call(0)).unwrap().len()
}

/// The sizes of the batches, and the bytes of the largest call and of the last.
fn remove(hosts: usize, ports: u16) -> (Vec<usize>, usize, usize) {
    let (mut world, mut none) = (fleet(hosts), Faults::default());
    let mut playbook = Playbook::new(&mut world, &mut none, REMOVE);
    plan_with_ports(&mut playbook, ports);
    let (mut batches, mut largest) = (Vec::new(), 0);
    while playbook.next.stage != Stage::Finish {
        playbook.play_until(Stage::Conclude).unwrap();
        assert!(!playbook.run.outcome.failed, "{:?}", playbook.run.outcome);
        playbook.on_the_hosts().unwrap();
        batches.push(playbook.batch.len());
        largest = largest.max(size_of_next_call(&playbook));
        playbook.call().unwrap();
    }
    let last = size_of_next_call(&playbook);
    playbook.play().unwrap();
    assert!(!playbook.run.outcome.failed && playbook.run.hosts_done == hosts);
    println!("{hosts} hosts, {ports} ports: {batches:?}, at most {largest} B, at last {last} B");
    (batches, largest, last)
}

#[test]
fn the_last_call_does_not_grow_with_hosts_times_ports() {
    let growth = |hosts| remove(hosts, 100).2 - remove(hosts, 1).2;
    assert_eq!(growth(20), growth(2));
}

#[test]
#[ignore = "make bench runs it, on an optimised build"]
fn three_hundred_hosts_with_a_thousand_ports() {
    let (batches, largest, last) = remove(300, 1000);
    assert!(batches.len() > 1 && largest < 256 << 20 && last < 2 << 20);
}

#[test]
fn a_batch_with_too_many_probes_is_cut_or_else_not_begun() {
    let (mut world, mut none) = (fleet(4), Faults::default());
    let mut playbook = Playbook::new(&mut world, &mut none, REMOVE);
    plan_with_ports(&mut playbook, 30_000);
    assert_eq!(playbook.batch.len(), 3);

    playbook.batch = playbook.hosts.keys().cloned().collect();
    playbook.play().unwrap();
    let said = playbook.run.outcome.messages.concat();
    assert!(said.contains("serial to 3 or less"), "{said}");
    assert!(world.machines.values().all(|it| it.pod.is_some()));
}
