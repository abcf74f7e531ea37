//! Kubernetes objects. Nodes, pods and Services come in thousands, so they are structs of the fields
//! that are read. The others stay whole, so that no edit or backup loses a field of another release.

pub mod backup;
pub mod felix;
pub mod gapless;
pub mod kubeadm;
pub mod lease;
pub mod mode_settings;
pub mod network_policy;
mod node;
mod pod;
pub mod pod_spec;
pub mod rollout;
pub mod scheduling;
pub mod service;
pub mod yaml;

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde_json::Value;

pub use node::Node;
pub use pod::Pod;
pub use pod_spec::PodSpec;
pub use service::Service;

pub const NAMESPACE: &str = "kube-system";
pub const KUBE_PROXY: &str = "kube-proxy";
/// The name of the DaemonSet and ConfigMap that run the new mode during a switch.
pub const INTERIM: &str = "kube-proxy-switch";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ApiKind {
    pub name: &'static str,
    pub api_version: &'static str,
    pub plural: &'static str,
}

const RBAC: &str = "rbac.authorization.k8s.io/v1";
pub const CLUSTER_ROLE_BINDING: ApiKind =
    ApiKind::new("ClusterRoleBinding", RBAC, "clusterrolebindings");
pub const CONFIG_MAP: ApiKind = ApiKind::new("ConfigMap", "v1", "configmaps");
pub const CONTROLLER_REVISION: ApiKind =
    ApiKind::new("ControllerRevision", "apps/v1", "controllerrevisions");
pub const DAEMON_SET: ApiKind = ApiKind::new("DaemonSet", "apps/v1", "daemonsets");
pub const DEPLOYMENT: ApiKind = ApiKind::new("Deployment", "apps/v1", "deployments");
pub const EVICTION: ApiKind = ApiKind::new("Eviction", "v1", "pods/eviction");
pub const NODE: ApiKind = ApiKind::new("Node", "v1", "nodes");
pub const POD: ApiKind = ApiKind::new("Pod", "v1", "pods");
pub const ROLE: ApiKind = ApiKind::new("Role", RBAC, "roles");
pub const ROLE_BINDING: ApiKind = ApiKind::new("RoleBinding", RBAC, "rolebindings");
pub const SERVICE: ApiKind = ApiKind::new("Service", "v1", "services");
pub const SERVICE_ACCOUNT: ApiKind = ApiKind::new("ServiceAccount", "v1", "serviceaccounts");
pub const STATEFUL_SET: ApiKind = ApiKind::new("StatefulSet", "apps/v1", "statefulsets");

impl ApiKind {
    pub const fn new(name: &'static str, api_version: &'static str, plural: &'static str) -> Self {
        Self {
            name,
            api_version,
            plural,
        }
    }

    pub fn group(self) -> &'static str {
        self.api_version.split_once('/').map_or("", |parts| parts.0)
    }

    /// The path of all such objects in a namespace, or in the cluster.
    pub fn collection(self, namespace: Option<&str>) -> String {
        let is_core = !self.api_version.contains('/');
        let root = if is_core { "api" } else { "apis" };
        let within = namespace.map_or(String::new(), |it| format!("/namespaces/{it}"));
        format!("/{root}/{}{within}/{}", self.api_version, self.plural)
    }

    pub fn at(self, namespace: &str, name: &str) -> ObjectRef {
        debug_assert!(!namespace.is_empty(), "{} {name} needs `named`", self.name);
        ObjectRef {
            namespace: Some(namespace.to_owned()),
            ..self.named(name)
        }
    }

    /// For a kind that has no namespaces.
    pub fn named(self, name: &str) -> ObjectRef {
        ObjectRef {
            kind: self,
            namespace: None,
            name: name.to_owned(),
        }
    }

    /// The address of an object that the server has sent.
    pub fn of(self, object: &Value) -> ObjectRef {
        match object.namespace() {
            "" => self.named(object.name()),
            namespace => self.at(namespace, object.name()),
        }
    }

    pub fn in_system(self, name: &str) -> ObjectRef {
        self.at(NAMESPACE, name)
    }
}

/// The address of one object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectRef {
    pub kind: ApiKind,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectRef {
    pub fn collection(&self) -> String {
        self.kind.collection(self.namespace.as_deref())
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.name)
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.namespace {
            None => write!(out, "{} {}", self.kind.name, self.name),
            Some(namespace) => write!(out, "{} {namespace}/{}", self.kind.name, self.name),
        }
    }
}

/// Reading an object, where what is missing is empty.
pub trait Object {
    fn at(&self, pointer: &str) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn words(&self, pointer: &str) -> impl Iterator<Item = &str> {
        self.items(pointer).iter().filter_map(Value::as_str)
    }

    fn entries(&self, pointer: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.at(pointer).as_object().into_iter().flatten()
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.at("/metadata/labels")[key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.at("/metadata/annotations")[key].as_str()
    }
}

impl Object for Value {
    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

/// Takes `key` out of the map at `pointer`, if both exist.
pub fn take(object: &mut Value, pointer: &str, key: &str) -> Option<Value> {
    object.pointer_mut(pointer)?.as_object_mut()?.remove(key)
}

/// The object as one would create it: without what the API server adds.
pub fn as_manifest(object: &Value) -> Value {
    let mut manifest = object.clone();
    take(&mut manifest, "", "status");
    for key in [
        "creationTimestamp",
        "deletionGracePeriodSeconds",
        "deletionTimestamp",
        "generation",
        "managedFields",
        "resourceVersion",
        "selfLink",
        "uid",
    ] {
        take(&mut manifest, "/metadata", key);
    }
    let annotations = "/metadata/annotations";
    take(&mut manifest, annotations, pod_spec::TEMPLATE_GENERATION);
    if manifest.entries(annotations).next().is_none() {
        take(&mut manifest, "/metadata", "annotations");
    }
    manifest
}

/// Or annotations.
pub type Labels = BTreeMap<String, String>;

/// Whether the conditions of a Node or a pod say that it is Ready.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Vec<Value>")]
struct Readiness(bool);

impl From<Vec<Value>> for Readiness {
    fn from(conditions: Vec<Value>) -> Self {
        Self((conditions.iter()).any(|it| it["type"] == "Ready" && it["status"] == "True"))
    }
}
