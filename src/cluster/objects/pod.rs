//! What is read of a pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ContainerState;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde::Deserialize;
use serde_json::Value;

use super::pod_spec::{self, PodSpec};
use super::{DAEMON_SET, Object, ObjectRef, POD, Readiness, felix, gapless};
use crate::network_plugins::felix::Backend;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    status: Status,
}

/// Of a pod, or of one of a DaemonSet's revisions.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub labels: Labels,
    annotations: Annotations,
    deletion_timestamp: Option<Time>,
    owner_references: Vec<OwnerReference>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Labels {
    pub controller_revision_hash: Option<String>,
    pub pod_template_generation: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

/// What a pod may have otherwise than its DaemonSet's template has now.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Value")]
pub struct Spec {
    pub node: Option<String>,
    pub borrowed: pod_spec::Borrowed,
    pub hides_programs: bool,
    pub felix_backend: Option<Backend>,
    whole: Option<Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Readiness,
    start_time: Option<Time>,
    init_container_statuses: Box<[ContainerStatus]>,
    container_statuses: Box<[ContainerStatus]>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    state: ContainerState,
}

impl From<Value> for Spec {
    fn from(spec: Value) -> Self {
        Self {
            node: spec["nodeName"].as_str().map(Into::into),
            borrowed: pod_spec::Borrowed::by(&spec),
            hides_programs: spec.items("/volumes").iter().any(gapless::is_ours),
            felix_backend: felix::variable_in(&spec).and_then(Backend::set_by),
            whole: Some(spec),
        }
    }
}

impl Metadata {
    pub fn controller(&self) -> Option<&OwnerReference> {
        let mut owners = self.owner_references.iter();
        owners.find(|owner| owner.controller == Some(true))
    }

    /// By owner, not by label: other DaemonSets' pods carry kube-proxy's label too.
    pub fn daemon_set(&self) -> Option<&str> {
        let owner = self.controller()?;
        (owner.kind == DAEMON_SET.name).then_some(&owner.name)
    }
}

impl Pod {
    /// A DaemonSet has a pod on each node, so its template stands for their specs.
    pub fn slimmed(mut self) -> Self {
        (self.spec.whole).take_if(|_| self.metadata.daemon_set().is_some());
        self
    }

    /// `None` where a DaemonSet made it.
    pub fn own_spec(&self) -> Option<PodSpec<'_>> {
        Some(PodSpec {
            kind: POD,
            namespace: &self.metadata.namespace,
            name: self.name(),
            fields: self.spec.whole.as_ref()?,
        })
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn target(&self) -> ObjectRef {
        POD.at(&self.metadata.namespace, self.name())
    }

    pub fn node(&self) -> Option<&str> {
        self.spec.node.as_deref()
    }

    pub fn belongs_to(&self, daemon_set: &str) -> bool {
        self.metadata.daemon_set() == Some(daemon_set)
    }

    pub fn is_serving(&self) -> bool {
        self.status.conditions.0 && !self.is_ending()
    }

    pub fn is_ending(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn has_ended(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn is_static(&self) -> bool {
        let owner = self.metadata.controller();
        owner.is_some_and(|it| it.kind == "Node") || self.metadata.annotations.mirror.is_some()
    }

    /// As `kubectl drain` has it: what a DaemonSet or kubelet would only start again stays.
    pub fn is_to_evict(&self) -> bool {
        !(self.metadata.daemon_set().is_some() || self.is_static() || self.has_ended())
    }

    /// When the first of these containers that has run did start, or else the pod.
    pub fn started<'a>(&self, containers: impl IntoIterator<Item = &'a str>) -> Option<Timestamp> {
        let own = containers.into_iter().find_map(|name| {
            let state = &self.containers().find(|own| own.name == name)?.state;
            let running = state
                .running
                .as_ref()
                .and_then(|run| run.started_at.as_ref());
            running.or_else(|| state.terminated.as_ref()?.started_at.as_ref())
        });
        Some(own.or(self.status.start_time.as_ref())?.0)
    }

    /// Why it is not Ready, in kubelet's word.
    pub fn trouble(&self) -> &str {
        let mut waiting = self.containers().flat_map(|it| &it.state.waiting);
        (waiting.find_map(|it| it.reason.as_deref())).unwrap_or("not Ready")
    }

    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        let first = self.status.init_container_statuses.iter();
        first.chain(&self.status.container_statuses)
    }
}
