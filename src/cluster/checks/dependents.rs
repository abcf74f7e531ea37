//! Who else uses kube-proxy's ConfigMap or ServiceAccount?

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::objects::pod_spec::Borrowed;
use crate::cluster::objects::{
    DAEMON_SET, DEPLOYMENT, KUBE_PROXY, NAMESPACE, Object, ObjectRef, POD, STATEFUL_SET, kubeadm,
};
use crate::cluster::snapshot::Snapshot;

/// The objects that must stay, each with its users.
pub fn find(cluster: &Snapshot) -> BTreeMap<ObjectRef, BTreeSet<String>> {
    let mut users: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    let templates = [DAEMON_SET, DEPLOYMENT, STATEFUL_SET].map(|kind| cluster.templates(kind));
    let workloads = (templates.into_iter().flatten())
        .filter(|it| it.namespace == NAMESPACE)
        .map(|it| ((it.kind.name, it.name), Borrowed::by(it.fields)));
    // A pod goes by the name of what made it.
    let live = cluster.pods_in(NAMESPACE).filter(|it| !it.has_ended());
    let pods = live.map(|pod| match pod.metadata.controller() {
        Some(owner) => ((&*owner.kind, &*owner.name), pod.spec.borrowed),
        None => ((POD.name, pod.name()), pod.spec.borrowed),
    });
    for ((kind, name), borrowed) in workloads.chain(pods) {
        for (target, is_used) in [
            (kubeadm::config_map(), borrowed.config_map),
            (kubeadm::account(), borrowed.account),
            (kubeadm::binding(), borrowed.account),
        ] {
            if is_used && (kind, name) != (DAEMON_SET.name, KUBE_PROXY) {
                let user = format!("{kind} {name}");
                users.entry(target).or_default().insert(user);
            }
        }
    }
    let binding = cluster.get(&kubeadm::binding());
    for subject in binding.map_or(&[][..], |it| it.items("/subjects")) {
        if subject["kind"] != "ServiceAccount" || subject["name"] != KUBE_PROXY {
            let user = format!("{} {}", subject.text("/kind"), subject.text("/name"));
            users.entry(kubeadm::binding()).or_default().insert(user);
        }
    }
    users
}
