//! Putting kube-proxy back.

use super::*;
use crate::cluster::checks::replacement::tests::objects::{mounting, workload};
use crate::cluster::objects::{DAEMON_SET, backup, pod_spec};
use Mode::{Iptables, Nftables};

const IN_NFTABLES_MODE: Choice = Choice {
    image: None,
    mode: Some(Nftables),
    overrides: None,
};

fn restored(cluster: Snapshot, choice: Choice) -> Snapshot {
    let plan = restoral(&cluster, choice);
    cluster.after(plan)
}

#[test]
fn after_an_upgrade_the_image_gets_the_clusters_release() {
    for (saved, version, wanted) in [
        (
            "mirror:5000/kube-proxy:v1.29.4@sha256:ab",
            "v1.34.3",
            "mirror:5000/kube-proxy:v1.34.3",
        ),
        (
            "kube-proxy:v1.33.1",
            "v1.34.3+vendor.1",
            "kube-proxy:v1.34.3",
        ),
        ("kube-proxy:v1.34.1", "v1.34.3", "kube-proxy:v1.34.1"),
        (
            "mirror:5000/kube-proxy",
            "v1.34.3",
            "mirror:5000/kube-proxy",
        ),
    ] {
        let mut cluster = removed(stock().with_container(json!({"image": saved})));
        cluster.version = version.into();
        let warnings = restoral(&cluster, Choice::default()).findings.warnings;
        assert_eq!(
            warnings.iter().any(|it| it.contains("comes back as")),
            saved != wanted
        );
        let cluster = restored(cluster, Choice::default());
        let daemon_set = cluster.daemon_set().unwrap();
        assert_eq!(
            daemon_set.text(&pod_spec::image_pointer(daemon_set)),
            wanted
        );
    }
    let too_old = Choice {
        image: Some("kube-proxy:v1.29.4"),
        ..Choice::default()
    };
    said(&restoral(&removed(stock()), too_old)).refuses("not supported on a cluster at v1.34");
}

#[test]
fn another_mode_is_written_with_the_old_ones_settings_also_into_a_config_map_that_stayed() {
    let masquerading = goal(Iptables, json!({"iptables": {"masqueradeAll": true}}));
    let cluster = switched(stock(), None, masquerading);
    let user = workload(DAEMON_SET, "kube-router", json!({}), mounting("kube-proxy"));
    for cluster in [cluster.clone(), cluster.with(DAEMON_SET, user)] {
        let cluster = removed(cluster);
        assert_eq!(
            crate::cluster::plans::restore::mode(&cluster, Some(Nftables)).unwrap(),
            Some(Nftables)
        );
        let cluster = restored(cluster, IN_NFTABLES_MODE);
        let config = cluster.config(kubeadm::config_map());
        assert_eq!(config.named_mode, Some(Nftables));
        assert_eq!(config.setting("/nftables/masqueradeAll"), true);
        let again = restoral(&cluster, IN_NFTABLES_MODE);
        assert_eq!(
            (diff(&again), again.findings),
            (Vec::new(), Findings::default())
        );
    }
}

fn with_settings(overrides: &Overrides) -> Choice<'_> {
    Choice {
        overrides: Some(overrides),
        ..Choice::default()
    }
}

#[test]
fn other_settings_are_written_unless_kube_proxy_would_not_take_them() {
    let gone = removed(stock());
    for (settings, words) in [
        (
            json!({"clusterCidr": "10.0.0.0/8"}),
            "the nearest is clusterCIDR",
        ),
        (
            json!({"clusterCIDR": "10.0.0.0"}),
            "would not start, since clusterCIDR",
        ),
    ] {
        let goal = goal(Nftables, settings);
        said(&restoral(&gone, with_settings(&goal.overrides))).refuses(words);
        said(&switch(&stock(), goal)).refuses(words);
    }
    let sound = Overrides::new(json!({"nodePortAddresses": ["primary"]})).unwrap();
    assert_eq!(restoral(&stock(), with_settings(&sound)).unmet.len(), 1);
    let cluster = restored(gone, with_settings(&sound));
    assert!(sound.are_in(&cluster.config(kubeadm::config_map())));
    let again = restoral(&cluster, with_settings(&sound));
    assert_eq!((diff(&again).len(), again.unmet.len()), (0, 0));
}

#[test]
fn a_daemon_set_that_still_exists_keeps_its_mode() {
    let partly = crate::cluster::plans::remove::plan(&stock(), &request(Some(&["node1"]), &[]));
    let cluster = stock().after(partly.unwrap());
    assert_eq!(
        crate::cluster::plans::restore::mode(&cluster, Some(Nftables)).unwrap(),
        Some(Iptables)
    );
    assert!(restoral(&cluster, IN_NFTABLES_MODE).unmet[0].contains("comes back in iptables mode"));
    let cluster = restored(cluster, IN_NFTABLES_MODE);
    assert_eq!(
        cluster.config(kubeadm::config_map()).named_mode,
        Some(Iptables)
    );
}

#[test]
fn a_daemon_set_that_selects_no_node_is_not_called_restored() {
    let parked = stock().with_pod_spec(json!({"nodeSelector": {"non-calico": "true"}}));
    let plan = restoral(&removed(parked), Choice::default());
    said(&plan).passes().warns("non-calico=true");
    assert!(plan.outcome.contains("selects none of node1, node2, node3"));
    assert_eq!(plan.unmet.len(), 1);
}

#[test]
fn without_a_backup_it_says_what_to_do() {
    let cluster = removed(stock()).without(backup::target());
    said(&restoral(&cluster, Choice::default())).refuses("kubeadm init phase addon kube-proxy");
}
