//! The spec of a pod, or of a workload's pod template. It is whole, since some are edited.

use serde_json::Value;

use super::{ApiKind, DAEMON_SET, KUBE_PROXY, Object, ObjectRef};

/// On a DaemonSet: how often its pod template has changed.
pub const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

/// With the object that holds it.
#[derive(Clone, Copy)]
pub struct PodSpec<'a> {
    pub kind: ApiKind,
    pub namespace: &'a str,
    pub name: &'a str,
    pub fields: &'a Value,
}

/// Which of kube-proxy's objects a pod uses.
#[derive(Clone, Copy, Default)]
pub struct Borrowed {
    pub config_map: bool,
    pub account: bool,
}

impl Borrowed {
    pub fn by(spec: &Value) -> Self {
        Self {
            config_map: config_maps(spec).contains(&KUBE_PROXY),
            account: spec["serviceAccountName"] == KUBE_PROXY,
        }
    }
}

impl<'a> PodSpec<'a> {
    pub fn of(kind: ApiKind, workload: &'a Value) -> Self {
        Self {
            kind,
            namespace: workload.namespace(),
            name: workload.name(),
            fields: template(workload),
        }
    }

    pub fn of_daemon_set(daemon_set: &'a Value) -> Self {
        Self::of(DAEMON_SET, daemon_set)
    }

    pub fn holder(self) -> ObjectRef {
        self.kind.at(self.namespace, self.name)
    }
}

/// The pod spec of a workload.
pub fn template(workload: &Value) -> &Value {
    workload.at("/spec/template/spec")
}

/// The init containers first.
pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    (spec.items("/initContainers").iter()).chain(spec.items("/containers"))
}

/// Init containers do not count.
pub fn has_container(spec: &Value, name: &str) -> bool {
    (spec.items("/containers").iter()).any(|container| container["name"] == name)
}

/// The position of the container that runs kube-proxy.
pub fn proxy_container(spec: &Value) -> Option<usize> {
    spec.items("/containers").iter().position(|container| {
        let program = container["command"][0].as_str();
        let path = program.unwrap_or(container.text("/image"));
        let file = path.rsplit('/').next().unwrap_or_default();
        container["name"] == KUBE_PROXY || file.split([':', '@']).next() == Some(KUBE_PROXY)
    })
}

/// The JSON pointer to kube-proxy's container in its DaemonSet.
pub fn proxy_pointer(daemon_set: &Value) -> String {
    let position = proxy_container(template(daemon_set)).unwrap_or_default();
    format!("/spec/template/spec/containers/{position}")
}

pub fn image_pointer(daemon_set: &Value) -> String {
    proxy_pointer(daemon_set) + "/image"
}

pub fn image_release(image: &str) -> Option<(u32, u32)> {
    crate::model::release(image_tag(image)?)
}

pub fn image_tag(image: &str) -> Option<&str> {
    let file = image.split('@').next()?.rsplit('/').next()?;
    Some(file.split_once(':')?.1)
}

/// The names of the ConfigMaps that it mounts or takes variables from.
pub fn config_maps(spec: &Value) -> Vec<&str> {
    let mut names = Vec::new();
    for volume in spec.items("/volumes") {
        let sources = volume.items("/projected/sources").iter().chain([volume]);
        names.extend(sources.map(|source| &source["configMap"]["name"]));
    }
    for container in containers(spec) {
        let whole = container.items("/envFrom").iter();
        names.extend(whole.map(|source| &source["configMapRef"]["name"]));
        let single = container.items("/env").iter();
        names.extend(single.map(|variable| &variable["valueFrom"]["configMapKeyRef"]["name"]));
    }
    names.into_iter().filter_map(Value::as_str).collect()
}
