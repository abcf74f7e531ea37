//! All that a plan or a check may look at, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde_json::Value;

use super::objects::backup::{self, Backup};
use super::objects::rollout::Rollout;
use super::objects::{
    ApiKind, CONFIG_MAP, NAMESPACE, NODE, Node, Object, ObjectRef, POD, Pod, PodSpec, SERVICE,
    Service, kubeadm, pod_spec, scheduling,
};
use crate::model::release;
use crate::ownership::Mode;
use crate::proxy_config::ProxyConfig;
use crate::rollout::progress::Progress;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub version: String,
    /// What the kubeconfig's user may not list, of the kinds that only some checks read.
    pub forbidden: BTreeSet<ApiKind>,
    /// The only nodes of which it has the status and the pods. `None` where it has those of all.
    pub batch: Option<BTreeSet<String>>,
    /// The paths of the lists that were read into it.
    pub listed: BTreeSet<String>,
    /// As `Run::node_config`.
    pub node_config: Option<(ProxyConfig, Option<u32>)>,
    nodes: BTreeMap<String, Node>,
    pods: BTreeMap<ObjectRef, Pod>,
    services: BTreeMap<ObjectRef, Service>,
    /// Those of all other kinds.
    objects: BTreeMap<ObjectRef, Value>,
}

impl Snapshot {
    pub fn new(version: String) -> Self {
        Self {
            version,
            ..Self::default()
        }
    }

    pub fn insert(&mut self, target: ObjectRef, object: Value) {
        debug_assert!(is_untyped(target.kind));
        self.objects.insert(target, object);
    }

    pub fn add_nodes(&mut self, nodes: impl IntoIterator<Item = Node>) {
        (self.nodes).extend(nodes.into_iter().map(|it| (it.name().into(), it)));
    }

    pub fn add_pods(&mut self, pods: impl IntoIterator<Item = Pod>) {
        (self.pods).extend(pods.into_iter().map(|it| (it.target(), it)));
    }

    pub fn add_services(&mut self, services: impl IntoIterator<Item = Service>) {
        (self.services).extend(services.into_iter().map(|it| (it.target(), it)));
    }

    pub fn get(&self, target: &ObjectRef) -> Option<&Value> {
        debug_assert!(is_untyped(target.kind));
        self.objects.get(target)
    }

    /// Sorted by namespace and name.
    pub fn all(&self, kind: ApiKind) -> impl Iterator<Item = &Value> {
        debug_assert!(is_untyped(kind));
        let from_first = self.objects.range(kind.named("")..);
        from_first.map_while(move |(target, object)| (target.kind == kind).then_some(object))
    }

    pub fn all_in<'a>(
        &'a self,
        kind: ApiKind,
        namespace: &'a str,
    ) -> impl Iterator<Item = &'a Value> {
        self.all(kind).filter(move |it| it.namespace() == namespace)
    }

    /// Those of all workloads of a kind.
    pub fn templates(&self, kind: ApiKind) -> impl Iterator<Item = PodSpec<'_>> {
        self.all(kind).map(move |it| PodSpec::of(kind, it))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    /// Of kube-system, and of the network plugins' namespaces if those were asked for.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    pub fn pods_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        (self.pods()).filter(move |it| it.metadata.namespace == namespace)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    /// The Services that kube-proxy serves.
    pub fn proxied(&self) -> impl Iterator<Item = &Service> {
        self.services().filter(|it| it.is_proxied())
    }

    pub fn config_map(&self, namespace: &str, name: &str) -> Option<&Value> {
        self.get(&CONFIG_MAP.at(namespace, name))
    }

    pub fn daemon_set(&self) -> Option<&Value> {
        self.get(&kubeadm::daemon_set())
    }

    /// By its DaemonSet, or as the nodes start it.
    pub fn has_kube_proxy(&self) -> bool {
        self.daemon_set().is_some() || self.node_config.is_some()
    }

    /// The live one or the saved one, without a rollout's edits.
    pub fn own_daemon_set(&self) -> Option<Value> {
        let saved = self.backup().unwrap_or_default();
        let found = self.daemon_set().or(saved.get(&kubeadm::daemon_set()));
        found.map(super::checks::scheduling::without_our_edits)
    }

    pub fn backup(&self) -> Result<Backup> {
        Backup::read(self.get(&backup::target()))
    }

    /// That of a kube-proxy that has not been removed, if it can be read.
    pub fn config_in_force(&self) -> Option<ProxyConfig> {
        self.daemon_set()
            .and(self.proxy_config().unwrap_or_default())
    }

    /// The configuration that kube-proxy has, or had before it was removed.
    pub fn proxy_config(&self) -> Result<Option<ProxyConfig>> {
        if let Some((config, _)) = &self.node_config {
            return Ok(Some(config.clone()));
        }
        match self.get(&kubeadm::config_map()) {
            Some(live) => ProxyConfig::in_config_map(live).map(Some),
            None => {
                let backup = self.backup()?;
                let saved = backup.get(&kubeadm::config_map());
                saved.map(ProxyConfig::in_config_map).transpose()
            }
        }
    }

    pub fn api_address(&self) -> Result<SocketAddr> {
        let found = self.services.get(&api_service());
        let address = found.and_then(|service| {
            let port = service.spec.ports.first()?.port;
            Some(SocketAddr::new(service.cluster_addresses().next()?, port))
        });
        address.with_context(|| format!("the cluster has no {}", api_service()))
    }

    /// How far the rollout is on a node.
    pub fn progress(&self, rollout: Rollout, node: &Node) -> Progress {
        rollout.progress(node, self.daemon_set())
    }

    /// kube-proxy's release, or where its image does not tell, the API server's.
    pub fn proxy_minor(&self) -> u32 {
        let own = self.node_config.as_ref().and_then(|it| it.1);
        own.unwrap_or_else(|| self.minor_of(self.daemon_set()))
    }

    pub fn minor_of(&self, daemon_set: Option<&Value>) -> u32 {
        let image = daemon_set.map(|it| it.text(&pod_spec::image_pointer(it)));
        let own = image.and_then(pod_spec::image_release);
        own.or(release(&self.version)).map_or(0, |it| it.1)
    }

    pub fn mode_of(&self, config: &ProxyConfig) -> Mode {
        config.mode_in(self.proxy_minor())
    }

    pub fn pods_of<'a>(&'a self, daemon_set: &'a str) -> impl Iterator<Item = &'a Pod> {
        (self.pods_in(NAMESPACE)).filter(move |it| it.belongs_to(daemon_set))
    }

    /// The nodes on which a DaemonSet wants a pod.
    pub fn nodes_of<'a>(&'a self, daemon_set: &'a Value) -> impl Iterator<Item = &'a Node> {
        (self.nodes()).filter(move |node| scheduling::runs_on(daemon_set, node))
    }
}

fn is_untyped(kind: ApiKind) -> bool {
    ![NODE, POD, SERVICE].contains(&kind)
}

pub fn api_service() -> ObjectRef {
    SERVICE.at("default", "kubernetes")
}

#[cfg(test)]
impl Snapshot {
    /// As if the API server had sent it.
    pub fn put(&mut self, kind: ApiKind, object: &Value) {
        use serde::Deserialize;
        match kind {
            NODE => self.add_nodes([Node::deserialize(object).unwrap()]),
            POD => self.add_pods([Pod::deserialize(object).unwrap().slimmed()]),
            SERVICE => self.add_services([Service::deserialize(object).unwrap()]),
            _ => self.insert(kind.of(object), object.clone()),
        }
    }

    pub fn remove(&mut self, target: &ObjectRef) {
        self.objects.remove(target);
    }
}
