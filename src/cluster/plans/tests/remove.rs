//! Taking kube-proxy out.

use super::*;
use crate::cluster::objects::backup;
use crate::cluster::plans::{remove, restore};

fn cluster_configuration(cluster: &Snapshot) -> &str {
    let settings = cluster.get(&kubeadm::settings()).unwrap();
    settings.text("/data/ClusterConfiguration")
}

#[test]
fn kubeadm_config_loses_nothing() {
    let cluster = stock().with_kubeadm("# by hand\nfutureField:\n  port: '0755'\n");
    let wanted = cluster_configuration(&cluster).replace("proxy: {}", "proxy:\n  disabled: true");
    assert_eq!(cluster_configuration(&removed(cluster)), wanted);
}

#[test]
fn a_configuration_that_cannot_record_it_gets_a_warning() {
    let text = "apiVersion: kubeadm.k8s.io/v1beta3\n";
    let cluster = stock().patched(
        kubeadm::settings(),
        json!({"data": {"ClusterConfiguration": text}}),
    );
    said(&removal(&cluster)).warns("v1beta3");
    assert_eq!(cluster_configuration(&removed(cluster)), text);
}

#[test]
fn a_backup_that_cannot_be_read_is_neither_used_nor_replaced() {
    for (data, phrase) in [
        (json!({"format": "2"}), r#"its format is "2""#),
        (json!({"format": "1", "objects.json": "{"}), "is damaged"),
        (
            json!({"format": "1", "objects.json": r#"{"items": [{"kind": "Secret"}]}"#}),
            "holds Secret",
        ),
    ] {
        let fails = |plan: anyhow::Result<Plan>| {
            let error = format!("{:#}", plan.err().unwrap());
            assert!(error.contains(phrase), "{error}");
        };
        let cluster = stock().with(backup::target().kind, config_map("kube-proxy-backup", data));
        let (mut all, mut first) = (request(None, &[]), request(Some(&["node1"]), &[]));
        fails(remove::plan(&cluster, &all));
        (all.backup, first.backup) = (false, false);

        let partly = cluster
            .clone()
            .after(remove::plan(&cluster, &first).unwrap());
        assert_eq!(restoral(&partly, Choice::default()).awaited().len(), 3);
        let gone = cluster.clone().after(remove::plan(&cluster, &all).unwrap());
        fails(restore::plan(&gone, &all, &Choice::default(), Names::new()));
    }
}

#[test]
fn a_half_removed_cluster_does_not_spoil_the_backup() {
    let partly = remove::plan(&stock(), &request(Some(&["node1"]), &[])).unwrap();
    let note = json!({"data": {"note": "newer"}});
    let cluster = stock().after(partly).without(kubeadm::daemon_set());
    let cluster = removed(cluster.patched(kubeadm::config_map(), note.clone()));
    let plan = restoral(&cluster, Choice::default());
    let (cluster, wanted) = (
        cluster.after(plan),
        stock().patched(kubeadm::config_map(), note),
    );
    for target in kubeadm::addon().chain([kubeadm::settings()]) {
        assert_eq!(cluster.get(&target), wanted.get(&target));
    }
}
