//! The workloads that do not get along with a balancer in the node's sockets. They are known by
//! what installs them, since a list of all pods would cost too much in a large cluster.

use serde_json::Value;

use crate::cluster::checks::some_of;
use crate::cluster::objects::scheduling::{has_labels, runs_on};
use crate::cluster::objects::{ApiKind, DAEMON_SET, Node, Object, Service, pod_spec};
use crate::cluster::snapshot::Snapshot;

pub const RUNTIME_CLASS: ApiKind = ApiKind::new("RuntimeClass", "node.k8s.io/v1", "runtimeclasses");
pub const WEBHOOKS: ApiKind = ApiKind::new(
    "MutatingWebhookConfiguration",
    "admissionregistration.k8s.io/v1",
    "mutatingwebhookconfigurations",
);
pub const KINDS: [ApiKind; 2] = [RUNTIME_CLASS, WEBHOOKS];

/// How the handlers begin whose pods have a network stack of their own.
const SANDBOXES: [&str; 3] = ["kata", "runsc", "gvisor"];
/// How the names end of the webhooks that add a mesh's proxy to a pod.
const INJECTORS: [(&str, &str); 2] = [
    ("sidecar-injector.istio.io", "Istio"),
    ("linkerd-proxy-injector.linkerd.io", "Linkerd"),
];

pub struct Workloads<'a> {
    kube_virt: Vec<&'a Value>,
    sandboxes: Vec<&'a Value>,
    meshes: Vec<&'static str>,
    /// The Services to which a pod of Tailscale's operator forwards packets.
    pub behind_vpn: Vec<String>,
}

impl<'a> Workloads<'a> {
    pub fn find(cluster: &'a Snapshot) -> Self {
        let is_sandbox = |class: &&Value| {
            SANDBOXES
                .iter()
                .any(|name| class.text("/handler").starts_with(name))
        };
        let is_installed = |injector: &str| {
            let mut hooks = cluster.all(WEBHOOKS).flat_map(|all| all.items("/webhooks"));
            hooks.any(|hook| hook.text("/name").ends_with(injector))
        };
        let is_behind_vpn = |service: &&Service| {
            service.spec.load_balancer_class.as_deref() == Some("tailscale")
                || service.annotation("tailscale.com/expose") == Some("true")
        };
        let meshes = INJECTORS.iter().filter(|it| is_installed(it.0));
        Self {
            kube_virt: (cluster.all(DAEMON_SET))
                .filter(|it| pod_spec::has_container(pod_spec::template(it), "virt-handler"))
                .collect(),
            sandboxes: cluster.all(RUNTIME_CLASS).filter(is_sandbox).collect(),
            meshes: meshes.map(|it| it.1).collect(),
            behind_vpn: cluster
                .proxied()
                .filter(is_behind_vpn)
                .map(Service::full_name)
                .collect(),
        }
    }

    /// Names what may run programs on the node that do not use its kernel's sockets.
    pub fn guests_on(&self, node: &Node) -> Vec<String> {
        let machines = self.kube_virt.iter().filter(|it| runs_on(it, node));
        let machines =
            machines.map(|it| format!("KubeVirt (DaemonSet {}/{})", it.namespace(), it.name()));
        let sandboxes = (self.sandboxes.iter())
            .filter(|it| has_labels(it.at("/scheduling/nodeSelector"), &node.metadata.labels));
        let sandboxes = sandboxes.map(|it| format!("RuntimeClass {}", it.name()));
        machines.chain(sandboxes).collect()
    }

    /// The warning for a product that translates in the pods' sockets.
    pub fn bypassed_mesh(&self, product: &str, remedy: &str) -> Option<String> {
        (!self.meshes.is_empty()).then(|| {
            format!(
                "{product} picks a Service's endpoint before the proxies of {} see the \
                 connection, so the mesh's routing does not apply. {remedy}.",
                some_of(&self.meshes)
            )
        })
    }
}
