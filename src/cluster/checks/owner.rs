//! Is this kube-proxy kubeadm's? Any other owner would put it back, or is the one to ask.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Check, Findings, some_of};
use crate::cluster::objects::rollout::INTERIM;
use crate::cluster::objects::{
    DAEMON_SET, KUBE_PROXY, KUBELET_VERSION, NAMESPACE, NODE, Object, POD, kubeadm, pod,
};
use crate::cluster::snapshot::Snapshot;

const CHECK: Check = Check::Owner;

struct Owner {
    name: &'static str,
    /// A label or annotation in the owner's own domain. Anyone might set one like `tier`.
    mark: &'static str,
    remedy: &'static str,
}

/// The first that matches counts: distributions also carry the marks of the general tools.
const OWNERS: &[Owner] = &[
    Owner {
        name: "EKS",
        mark: "eks.amazonaws.com/component",
        remedy: "Change or delete the cluster's kube-proxy add-on in EKS",
    },
    Owner {
        name: "AKS",
        mark: "kubernetes.azure.com/managedby",
        remedy: "Change the cluster's kube-proxy configuration in AKS",
    },
    Owner {
        name: "k0s",
        mark: "k0s.k0sproject.io/stack",
        remedy: "Set spec.network.kubeProxy.disabled (or .mode) in the k0s configuration",
    },
    Owner {
        name: "Gardener",
        mark: "resources.gardener.cloud/origin",
        remedy: "Set spec.kubernetes.kubeProxy.enabled (or .mode) in the Shoot",
    },
    Owner {
        name: "Argo CD",
        mark: "argocd.argoproj.io/tracking-id",
        remedy: "Change it in the source of its Argo CD application",
    },
    Owner {
        name: "Argo CD",
        mark: "argocd.argoproj.io/instance",
        remedy: "Change it in the source of its Argo CD application",
    },
    Owner {
        name: "Flux",
        mark: "kustomize.toolkit.fluxcd.io/name",
        remedy: "Change it in the source of its Flux Kustomization",
    },
    Owner {
        name: "Helm",
        mark: "meta.helm.sh/release-name",
        remedy: "Change or uninstall its Helm release",
    },
    Owner {
        name: "addon-manager",
        mark: "addonmanager.kubernetes.io/mode",
        remedy: "Change its manifest in /etc/kubernetes/addons, or the provider's setting",
    },
];

/// Argo CD 2 goes by it, but so do many templates.
const INSTANCE: &str = "app.kubernetes.io/instance";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    for daemon_set in cluster.all_in(DAEMON_SET, NAMESPACE) {
        let is_proxy =
            daemon_set.name() == KUBE_PROXY || pod::proxy_container(daemon_set).is_some();
        if is_proxy && daemon_set.name() != INTERIM && !is_for_windows(cluster, daemon_set) {
            check_daemon_set(cluster, daemon_set, findings);
        }
    }
    check_loose_pods(cluster, findings);
    let is_k3s = |node: &Value| node.text(KUBELET_VERSION).contains("+k3s");
    if cluster.all(NODE).any(is_k3s) {
        findings.refuse(
            CHECK,
            "this is k3s, whose kube-proxy runs inside the k3s process",
            "Set disable-kube-proxy in the k3s configuration",
        );
    }
}

fn check_daemon_set(cluster: &Snapshot, daemon_set: &Value, findings: &mut Findings) {
    let name = DAEMON_SET.in_system(daemon_set.name());
    let is_marked = |owner: &&Owner| {
        daemon_set.label(owner.mark).is_some() || daemon_set.annotation(owner.mark).is_some()
    };
    // Talos leaves no mark of its own on the DaemonSet.
    let is_talos = |node: &Value| node.text("/status/nodeInfo/osImage").starts_with("Talos");
    let manager = daemon_set.at("/metadata/ownerReferences/0/kind").as_str();
    let is_foreign = |it: &&str| !["", "kubeadm", "kubespray"].contains(&&*it.to_lowercase());
    let (why, remedy) = if let Some(owner) = OWNERS.iter().find(is_marked) {
        (format!("it belongs to {}", owner.name), owner.remedy)
    } else if cluster.get(&kubeadm::settings()).is_none() && cluster.all(NODE).any(is_talos) {
        (
            "it belongs to Talos".into(),
            "Set cluster.proxy.disabled (or .mode) in the Talos machine configuration",
        )
    } else if let Some(manager) = manager {
        (format!("it is managed by {manager}"), "Change it there")
    } else if let Some(claimed) = daemon_set.label(MANAGED_BY).filter(is_foreign) {
        let why = format!("its label {MANAGED_BY} says that it is managed by {claimed}");
        (why, "Change it there. If that label is wrong, take it off")
    } else if daemon_set.name() != KUBE_PROXY {
        let why = "it runs kube-proxy under another name";
        (why.into(), "Change it with the tool that installed it")
    } else if cluster.get(&kubeadm::settings()).is_none() {
        let why = format!("the cluster has no {}", kubeadm::settings());
        (why, "Change it with the tool that installed it")
    } else {
        if daemon_set.label(INSTANCE).is_some() {
            findings.warn(format!(
                "{name} has the label {INSTANCE}. If that is from Argo CD 2, change it in the \
                 source of its application too, or Argo CD will undo this."
            ));
        }
        return;
    };
    findings.refuse(CHECK, format!("{name} is not kubeadm's: {why}"), remedy);
}

/// Pods that deleting the DaemonSet would not end.
fn check_loose_pods(cluster: &Snapshot, findings: &mut Findings) {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for it in cluster.all_in(POD, NAMESPACE) {
        let owner = pod::controller(it).map_or("", |owner| owner.text("/kind"));
        let is_live_proxy = pod::proxy_container(it).is_some() && !pod::has_ended(it);
        if !is_live_proxy || owner == "DaemonSet" || is_for_windows(cluster, it) {
            continue;
        }
        let group = if owner == "Node" || it.annotation("kubernetes.io/config.mirror").is_some() {
            (
                "as a static pod",
                "Take its manifest out of kubelet's manifest folder (RKE2: set disable-kube-proxy)",
            )
        } else {
            (
                "in pods that no DaemonSet owns",
                "Delete those pods, or what makes them",
            )
        };
        groups.entry(group).or_default().push(it.name());
    }
    for ((how, remedy), pods) in groups {
        let problem = format!("kube-proxy runs {how}: {}", some_of(pods));
        findings.refuse(CHECK, problem, remedy);
    }
}

/// Windows nodes have a kube-proxy of their own, which stays.
fn is_for_windows(cluster: &Snapshot, object: &Value) -> bool {
    const OS: &str = "kubernetes.io/os";
    let node = cluster.node(pod::node(object));
    pod::spec(object)["nodeSelector"][OS] == "windows"
        || node.is_some_and(|node| node.label(OS) == Some("windows"))
}
