//! From IPVS to nftables mode before 1.33.

use super::faults::Faults;
use super::playbook::{Command, Playbook};
use super::world::{Replacement, World};
use super::{repair, undisturbed_run};
use crate::ownership::Mode;
use crate::rollout::operation::Operation;
use crate::rollout::protocol::Stage;

const COMMAND: Command = Command {
    operation: Operation::Switch,
    mode: Mode::Nftables,
    serial: "",
    rehearses: false,
    controls: false,
    check_mode: false,
};

fn old_cluster() -> World {
    let mut world = World::running("v1.32.3", Mode::Ipvs);
    for name in ["a", "b"] {
        world.join(name, Replacement::Broken);
    }
    world
}

#[test]
fn one_run_does_both_parts_and_one_that_is_killed_at_any_stage_resumes() {
    for stages in 0.. {
        let (mut world, mut none) = (old_cluster(), Faults::default());
        let mut playbook = Playbook::new(&mut world, &mut none, COMMAND);
        for _ in 0..stages {
            playbook.on_the_hosts().unwrap();
            playbook.call().unwrap();
            let mut rules = playbook.world.machines.values().map(|it| &it.rules);
            assert!(!rules.any(|it| it.contains(&Mode::Ipvs) && it.contains(&Mode::Nftables)));
        }
        let has_ended = playbook.next.stage == Stage::Report;
        if has_ended {
            assert_eq!(
                playbook.run.outcome.messages[0],
                "kube-proxy is now in nftables mode. Before, it was in ipvs mode."
            );
        }
        world.now += 3600;
        undisturbed_run(&mut world, COMMAND);
        assert_eq!(world.violation, None, "after {stages} stages");
        if has_ended {
            break;
        }
    }
}

#[test]
fn one_more_run_finishes_after_any_faults() {
    for seed in 0..100 {
        let mut world = old_cluster();
        super::disturbed_run(&mut world, COMMAND, Faults::seeded(seed));
        world.now += 3600;
        repair(&mut world, COMMAND);
        undisturbed_run(&mut world, COMMAND);
        assert_eq!(world.violation, None, "seed {seed}");
    }
}
