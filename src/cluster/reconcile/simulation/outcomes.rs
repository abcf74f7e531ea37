//! A run succeeds only if all is done that it was asked for, and touches nothing else.

use serde_json::json;

use super::cases::{REMOVE, run, three_nodes, whole};
use super::executor::only;
use super::playbook::{Command, Playbook};
use super::world::{Kubelet, Replacement};
use crate::cluster::objects::rollout::INTERIM;
use crate::cluster::objects::{KUBE_PROXY, kubeadm};
use crate::rollout::operation::Operation::{self, Rehearse, Remove, Restore, Switch, Verify};

fn command(operation: Operation) -> Command {
    Command {
        operation,
        ..REMOVE
    }
}

#[test]
fn a_run_does_what_it_can_and_then_fails_for_a_node_that_it_left_out() {
    type Fault = fn(&mut Playbook);
    let faults: [(&str, Fault); 3] = [
        ("could not be reached: c.", |playbook| {
            playbook.world.machines.get_mut("c").unwrap().unreachable = true;
        }),
        ("is not Ready: c.", |playbook| {
            playbook.world.set_kubelet("c", Kubelet::Down);
        }),
        ("is not in the inventory: c.", |playbook| {
            playbook.hosts.remove("c");
        }),
    ];
    for operation in [Remove, Switch, Restore, Verify, Rehearse] {
        for (cause, fault) in faults {
            let (mut world, command) = (three_nodes(), command(operation));
            if operation == Restore {
                assert!(!run(&mut world, REMOVE, whole).1);
            }
            let before = world.machines["b"].pod;
            for check_mode in [true, false] {
                let (said, failed) = run(
                    &mut world,
                    Command {
                        check_mode,
                        ..command
                    },
                    fault,
                );
                assert!(failed && said.contains(cause), "{operation:?}: {said}");
            }
            assert_eq!(world.machines["b"].pod == before, operation.only_looks());

            world.machines.get_mut("c").unwrap().unreachable = false;
            world.set_kubelet("c", Kubelet::Ready);
            let (said, _) = run(&mut world, command, whole);
            assert!(!said.contains("NOT DONE"), "{operation:?}: {said}");
        }
    }
}

#[test]
fn a_limit_and_a_windows_node_are_no_failure() {
    for operation in [Remove, Switch, Verify] {
        let mut world = three_nodes();
        let linux = json!({"kubernetes.io/os": "linux"});
        for name in ["a", "b", "c"] {
            world.patch(name, &json!({"metadata": {"labels": linux}}));
        }
        let daemon_set = world.objects.get_mut(&kubeadm::daemon_set()).unwrap();
        daemon_set["spec"]["template"]["spec"]["nodeSelector"] = linux;
        world.join("windows", Replacement::Works);
        let (said, failed) = run(&mut world, command(operation), only("b"));
        assert!(!failed, "{said}");
        let (said, failed) = run(&mut world, command(operation), |playbook| {
            playbook.hosts.remove("windows");
        });
        assert!(!failed, "{said}");
    }
}

#[test]
fn the_last_part_of_a_switch_stays_within_the_limit() {
    let mut world = three_nodes();
    for host in ["a", "b", "c"] {
        let (said, failed) = run(&mut world, command(Switch), only(host));
        assert!(!failed && said.contains("not in this run"), "{said}");
    }
    let owners = ["a", "b", "c"].map(|it| world.machines[it].pod.unwrap().daemon_set);
    assert_eq!(owners, [INTERIM, INTERIM, KUBE_PROXY]);
    assert!(!run(&mut world, command(Switch), whole).1);
    assert_eq!(world.mode_in(INTERIM), None);
}
