//! Is this kube-proxy kubeadm's? Any other owner would put it back, or is the one to ask.

mod known;

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Check, Findings, some_of};
use crate::cluster::objects::rollout::INTERIM;
use crate::cluster::objects::{
    DAEMON_SET, KUBE_PROXY, NAMESPACE, Node, Object, ObjectRef, kubeadm, pod_spec, scheduling,
};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;
use known::Remedy;

const CHECK: Check = Check::Owner;

/// Argo CD 2 goes by it, but so do many templates.
const INSTANCE: &str = "app.kubernetes.io/instance";
/// On a Node of k3s: its command line, as a JSON list.
const K3S_ARGUMENTS: &str = "k3s.io/node-args";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// Of whatever runs kube-proxy. `to` is the new mode, or `None` for a removal.
pub fn check(cluster: &Snapshot, to: Option<Mode>, findings: &mut Findings) {
    check_daemon_sets(cluster, to, findings);
    let mut refuse = |problem: String, remedy: Remedy| {
        findings.refuse(CHECK, problem, remedy.for_change(to));
    };
    for ((how, remedy), pods) in loose_pods(cluster) {
        refuse(format!("kube-proxy runs {how}: {}", some_of(pods)), remedy);
    }
    if k3s_runs_it(cluster) {
        let problem = "this is k3s, whose kube-proxy runs inside the k3s process";
        refuse(problem.into(), known::K3S);
    }
    let is_unclaimed = |it: &&Value| installer(cluster, it).is_none();
    if let Some(daemon_set) = cluster.daemon_set().filter(is_unclaimed)
        && daemon_set.label(INSTANCE).is_some()
    {
        findings.warn(format!(
            "{} has the label {INSTANCE}. If that is from Argo CD 2, change it in the source of \
             its application too, or Argo CD will undo this.",
            kubeadm::daemon_set()
        ));
    }
}

/// For a kube-proxy that the nodes start, and that the run knows how to stop.
pub fn check_beside_nodes(cluster: &Snapshot, to: Option<Mode>, findings: &mut Findings) {
    match to.is_none() && (k3s_runs_it(cluster) || cluster.nodes().any(is_rke2)) {
        // There it is turned off for the whole cluster at once.
        true => check(cluster, to, findings),
        false => check_daemon_sets(cluster, to, findings),
    }
}

fn check_daemon_sets(cluster: &Snapshot, to: Option<Mode>, findings: &mut Findings) {
    for daemon_set in cluster.all_in(DAEMON_SET, NAMESPACE) {
        let spec = pod_spec::template(daemon_set);
        let is_proxy = daemon_set.name() == KUBE_PROXY || pod_spec::proxy_container(spec).is_some();
        if is_proxy
            && daemon_set.name() != INTERIM
            && !is_for_windows(cluster, spec)
            && let Some((why, remedy)) = installer(cluster, daemon_set)
        {
            let problem = format!("{} is not kubeadm's: {why}", DAEMON_SET.of(daemon_set));
            findings.refuse(CHECK, problem, remedy.for_change(to));
        }
    }
}

/// Of the other objects that the change writes or deletes. Where kube-proxy as a whole is
/// another's, `check` has said all.
pub fn check_objects(
    cluster: &Snapshot,
    targets: impl IntoIterator<Item = ObjectRef>,
    to: Option<Mode>,
    findings: &mut Findings,
) {
    if cluster
        .daemon_set()
        .is_none_or(|it| installer(cluster, it).is_some())
    {
        return;
    }
    for target in targets {
        if let Some((why, remedy)) = cluster.get(&target).and_then(manager) {
            let problem = format!("{target} is not kubeadm's alone: {why}");
            findings.refuse(CHECK, problem, remedy.for_change(to));
        }
    }
}

/// Why the object is someone else's, if it is.
pub fn claim_on(object: &Value) -> Option<String> {
    manager(object).map(|it| it.0)
}

fn manager(object: &Value) -> Option<(String, Remedy)> {
    let is_foreign = |it: &&str| !["", "kubeadm", "kubespray"].contains(&&*it.to_lowercase());
    if let Some((owner, sign)) = known::owner_of(object) {
        Some((
            format!("it belongs to {} ({sign})", owner.name),
            owner.remedy,
        ))
    } else if let Some(kind) = object.at("/metadata/ownerReferences/0/kind").as_str() {
        let remedy = Remedy::Pause("Pause that controller");
        Some((format!("it is managed by {kind}"), remedy))
    } else {
        let claimed = object.label(MANAGED_BY).filter(is_foreign)?;
        let why = format!("its label {MANAGED_BY} says that it is managed by {claimed}");
        Some((
            why,
            Remedy::Pause("If that label is wrong, take it off. Otherwise pause that tool"),
        ))
    }
}

fn installer(cluster: &Snapshot, daemon_set: &Value) -> Option<(String, Remedy)> {
    let has_kubeadm = cluster.get(&kubeadm::settings()).is_some();
    // Talos leaves no mark of its own on the DaemonSet.
    let is_talos = |node: &Node| node.info().os_image.starts_with("Talos");
    manager(daemon_set).or_else(|| {
        Some(if !has_kubeadm && cluster.nodes().any(is_talos) {
            ("it belongs to Talos".into(), known::TALOS)
        } else if daemon_set.name() != KUBE_PROXY {
            (
                "it runs kube-proxy under another name".into(),
                known::INSTALLER,
            )
        } else if !has_kubeadm {
            (
                format!("the cluster has no {}", kubeadm::settings()),
                known::INSTALLER,
            )
        } else {
            return None;
        })
    })
}

fn is_rke2(node: &Node) -> bool {
    node.info().kubelet_version.contains("+rke2")
}

/// Pods that deleting the DaemonSet would not end.
fn loose_pods(cluster: &Snapshot) -> BTreeMap<(&'static str, Remedy), Vec<&str>> {
    let is_kops = |node: &Node| node.label("kops.k8s.io/instancegroup").is_some();
    let static_pods = if cluster.nodes().any(is_rke2) {
        ("under RKE2, as a static pod", known::RKE2)
    } else if cluster.nodes().any(is_kops) {
        ("under kOps, as a static pod", known::KOPS)
    } else {
        ("as a static pod", known::STATIC_POD)
    };
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pod in cluster.pods_in(NAMESPACE).filter(|it| !it.has_ended()) {
        let Some(spec) = pod.own_spec().map(|it| it.fields) else {
            continue;
        };
        if pod_spec::proxy_container(spec).is_none() || is_for_windows(cluster, spec) {
            continue;
        }
        let group = if pod.is_static() {
            static_pods
        } else {
            let remedy = Remedy::Configure(
                "delete those pods, or what makes them",
                "change what makes those pods",
            );
            ("in pods that no DaemonSet owns", remedy)
        };
        groups.entry(group).or_default().push(pod.name());
    }
    groups
}

/// The servers decide for the agents too. Each Node lists its arguments, the config file's included.
fn k3s_runs_it(cluster: &Snapshot) -> bool {
    let runs_it = |node: &Node| {
        let listed = node.metadata.annotations.get(K3S_ARGUMENTS);
        let words = listed.and_then(|text| serde_json::from_str(text).ok());
        let words: Vec<String> = words.unwrap_or_default();
        let flag = words
            .iter()
            .rposition(|word| word == "--disable-kube-proxy");
        let is_off = flag.is_some_and(|at| words.get(at + 1).is_none_or(|word| word != "false"));
        !is_off && words.first().is_none_or(|word| word != "agent")
    };
    let nodes = cluster.nodes();
    nodes
        .filter(|it| it.info().kubelet_version.contains("+k3s"))
        .any(runs_it)
}

/// Windows nodes have a kube-proxy of their own, which stays.
fn is_for_windows(cluster: &Snapshot, spec: &Value) -> bool {
    const OS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
    let is_windows = |node: &Node| OS.iter().any(|key| node.label(key) == Some("windows"));
    if let Some(node) = spec["nodeName"].as_str().and_then(|it| cluster.node(it)) {
        return is_windows(node);
    }
    let rules_out_linux = |rule: &Value| {
        let lists_linux = rule.words("/values").any(|os| os == "linux");
        OS.contains(&rule.text("/key"))
            && rule["operator"] == if lists_linux { "NotIn" } else { "In" }
    };
    let terms = scheduling::required_terms(spec);
    let is_off_linux = |term: &Value| term.items("/matchExpressions").iter().any(rules_out_linux);
    let chosen: Vec<_> = cluster
        .nodes()
        .filter(|it| scheduling::fits(spec, it))
        .collect();
    OS.iter().any(|it| spec["nodeSelector"][it] == "windows")
        || spec["os"]["name"] == "windows"
        || spec["securityContext"]["windowsOptions"]["hostProcess"] == true
        || !terms.is_empty() && terms.iter().all(is_off_linux)
        || !chosen.is_empty() && chosen.into_iter().all(is_windows)
}
