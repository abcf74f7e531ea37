//! A kube-proxy that comes back in nftables mode must leave kube-router's IPVS services alone.

use super::*;
use crate::cluster::checks::replacement::tests::objects::kube_router;
use crate::cluster::objects::{DAEMON_SET, gapless};
use crate::cluster::plans::{remove, restore};
use Mode::{Iptables, Nftables};

fn beside_kube_router(mode: Mode, flags: &[&str]) -> Snapshot {
    switched(stock(), None, mode).with(DAEMON_SET, kube_router("latest", flags).remove(0))
}

fn first_batch(cluster: &Snapshot) -> Plan {
    let mut plan = remove::plan(cluster, &request(Some(&["node1"]), &[])).unwrap();
    let dependants = Dependants {
        may_roll_back: true,
        ..Dependants::default()
    };
    preflight::removal(cluster, &dependants, &["replacement"], &mut plan);
    plan
}

fn hides(cluster: &Snapshot) -> bool {
    gapless::is_in(cluster.daemon_set().unwrap())
}

#[test]
fn a_removal_hides_modprobe_only_where_a_rollback_would_flush() {
    for (mode, flags, is_needed) in [
        (Nftables, &[][..], true),
        (Nftables, &["--run-service-proxy=false"], false),
        (Iptables, &[], false),
    ] {
        let cluster = beside_kube_router(mode, flags);
        let plan = first_batch(&cluster);
        assert_eq!(hides(&cluster.after(plan)), is_needed, "{mode} {flags:?}");
    }
}

#[test]
fn a_restore_starts_its_pods_with_modprobe_hidden_and_ends_with_kubeadms_daemon_set() {
    let before = beside_kube_router(Nftables, &[]);
    for cluster in [
        removed(before.clone()),
        before.clone().after(first_batch(&before)),
    ] {
        let mut until_the_pods = restoral(&cluster, Choice::default());
        let mut steps = until_the_pods.steps.iter();
        let wait = steps.position(|it| matches!(it, Step::Await { .. }));
        until_the_pods.steps.truncate(wait.unwrap());
        assert!(hides(&cluster.clone().after(until_the_pods)));

        let plan = restoral(&cluster, Choice::default());
        let cluster = cluster.after(plan);
        assert_eq!(
            cluster.daemon_set().unwrap()["spec"],
            before.daemon_set().unwrap()["spec"]
        );
        assert_eq!(diff(&restoral(&cluster, Choice::default())), [""; 0]);
    }
}

#[test]
fn a_release_that_cannot_be_kept_from_it_is_refused() {
    let mut old =
        beside_kube_router(Nftables, &[]).with_container(json!({"image": "kube-proxy:v1.33.4"}));
    old.version = "v1.33.4".into();
    said(&first_batch(&old)).refuses("a rollback would start kube-proxy in nftables mode");
    let gone = removed(old);
    said(&restoral(&gone, Choice::default())).refuses("its release is before 1.34");
    let choice = Choice {
        mode: Some(Iptables),
        ..Choice::default()
    };
    let plan = restore::plan(&gone, &request(None, &[]), &choice, Names::new());
    said(&plan.unwrap()).passes();
}
