//! A switch of mode, of settings, or of both.

use super::*;
use crate::cluster::objects::rollout::interim_config_map;
use crate::cluster::plans::switch::Phase;
use Mode::{Iptables, Ipvs, Nftables};

const LIBERAL: &str = "/conntrack/tcpBeLiberal";
const FIRST: Option<&[&str]> = Some(&["node1"]);

fn liberal(mode: Mode) -> Goal {
    goal(mode, json!({"conntrack": {"tcpBeLiberal": true}}))
}

fn phase(cluster: &Snapshot, goal: impl Into<Goal>) -> Phase {
    let switch = Switch::to(goal, cluster, &mut Findings::default());
    switch.unwrap().unwrap().phase
}

fn own_text(cluster: &Snapshot) -> &str {
    cluster
        .get(&kubeadm::config_map())
        .unwrap()
        .text("/data/config.conf")
}

#[test]
fn overrides_reach_only_the_batch_until_the_end_with_or_without_a_new_mode() {
    for mode in [Nftables, Iptables] {
        let line = format!(
            "+ ConfigMap kube-system/kube-proxy: mode: {mode}; conntrack.tcpBeLiberal: true"
        );
        assert!(diff(&switch(&stock(), liberal(mode))).contains(&line));

        let begun = switched(stock(), FIRST, liberal(mode));
        assert_eq!(begun.config(interim_config_map()).setting(LIBERAL), true);
        assert_eq!(own_text(&begun), own_text(&stock()));
        assert_eq!(diff(&switch_of(&begun, FIRST, liberal(mode))), [""; 0]);

        let done = switched(begun, None, liberal(mode));
        let wanted = own_text(&stock())
            .replace("mode: iptables", &format!("mode: {mode}"))
            .replace("tcpBeLiberal: false", "tcpBeLiberal: true");
        assert_eq!(own_text(&done), wanted);
        assert_eq!(done.get(&interim_config_map()), None);
        assert!(switch(&done, liberal(mode)).steps.is_empty());
    }
}

#[test]
fn the_old_mode_takes_the_overrides_back_too() {
    for (mode, back) in [
        (Nftables, Iptables.into()),
        (Nftables, liberal(Iptables)),
        (Iptables, Iptables.into()),
    ] {
        let begun = switched(stock(), FIRST, liberal(mode));
        let is_told = switch(&begun, back.clone()).findings.warnings.len();
        assert_eq!(is_told, usize::from(!back.overrides.is_empty()));
        let undone = switched(begun, None, back);
        assert_eq!(own_text(&undone), own_text(&stock()));
        assert_eq!(undone.get(&interim_config_map()), None);
        assert_eq!(
            undone.daemon_set().unwrap()["spec"],
            stock().daemon_set().unwrap()["spec"]
        );
    }
}

#[test]
fn overrides_stored_in_format_1_outlast_a_run_that_does_not_repeat_them() {
    let stored = include_str!("../../../../tests/fixtures/cluster/switch-overrides-1.json");
    let data: Value = serde_json::from_str(stored).unwrap();
    let begun =
        switched(stock(), FIRST, Nftables).patched(interim_config_map(), json!({"data": data}));
    let done = switched(begun, None, Nftables);
    assert_eq!(done.config(kubeadm::config_map()).setting(LIBERAL), true);
}

#[test]
fn a_switch_killed_after_it_wrote_kubeadms_config_map_goes_on_to_the_hand_over() {
    for mode in [Nftables, Iptables] {
        let mut plan = switch(&stock(), liberal(mode));
        let writes_it = |step: &Step| {
            step.permission()
                .is_some_and(|it| it.1 == kubeadm::config_map())
        };
        plan.steps
            .truncate(plan.steps.iter().position(writes_it).unwrap() + 1);
        let killed = stock().after(plan);
        assert_eq!(phase(&killed, liberal(mode)), Phase::HandOver);
        assert_eq!(phase(&killed, mode), Phase::HandOver);
    }
}

#[test]
fn a_bad_override_is_refused_and_plans_nothing() {
    let plan = switch(
        &stock(),
        goal(
            Ipvs,
            json!({"ipvs": {"strictArp": true, "excludeCIDRs": 5}}),
        ),
    );
    said(&plan)
        .refuses("the nearest is ipvs.strictARP")
        .refuses("excludeCIDRs must be a list");
    assert!(plan.steps.is_empty());
}

#[test]
fn an_override_settles_a_conflict_between_the_modes_sections() {
    let bits = json!({"iptables": {"masqueradeBit": 3}, "nftables": {"masqueradeBit": 4}});
    let cluster = switched(stock(), None, goal(Iptables, bits));
    said(&switch(&cluster, Nftables)).refuses("Set nftables.masqueradeBit in unproxy_proxy_config");
    let done = switched(
        cluster,
        None,
        goal(Nftables, json!({"nftables": {"masqueradeBit": 14}})),
    );
    assert_eq!(
        done.config(kubeadm::config_map())
            .setting("/nftables/masqueradeBit"),
        14
    );
}

#[test]
fn a_release_or_a_kernel_without_the_mode_is_refused() {
    let at = |tag| stock().with_container(json!({"image": format!("kube-proxy:{tag}")}));
    said(&switch(&at("v1.28.9"), Nftables)).refuses("has no nftables mode");
    said(&switch(&at("v1.30.2"), Nftables)).refuses("NFTablesProxyMode");
    let gate = json!({"featureGates": {"NFTablesProxyMode": true}});
    said(&switch(&at("v1.30.2"), goal(Nftables, gate))).passes();
    let old = node(
        "node3",
        json!({"status": {"nodeInfo": {"kernelVersion": "5.4.0-216-generic"}}}),
    );
    said(&switch(&stock().with(NODE, old), Nftables))
        .refuses("needs Linux 5.13, newer than on node3");
}

#[test]
fn a_config_map_that_cannot_be_written_at_the_end_is_refused_at_the_start() {
    let cluster = stock().patched(kubeadm::config_map(), json!({"immutable": true}));
    said(&switch(&cluster, Nftables)).refuses("is immutable");
}

#[test]
fn one_rollout_at_a_time() {
    let begun = switched(stock(), FIRST, Nftables);
    said(&switch(&begun, Ipvs)).refuses("a switch to nftables is under way");
    said(&removal(&begun)).refuses("a switch of mode is under way");
    said(&restoral(&begun, Choice::default())).refuses("a switch of mode is under way");
    let partly = crate::cluster::plans::remove::plan(&stock(), &request(FIRST, &[])).unwrap();
    for cluster in [stock().after(partly), removed(stock())] {
        said(&switch(&cluster, Nftables)).refuses("Run restore first");
    }
    let never_saved = stock().without(kubeadm::daemon_set());
    said(&switch(&never_saved, Nftables))
        .refuses("the cluster has no DaemonSet")
        .omits("restore");
}
