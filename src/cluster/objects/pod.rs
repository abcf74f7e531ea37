//! Reading pods, and the pod templates of workloads.

use serde_json::Value;

use super::{KUBE_PROXY, Object};

/// On a DaemonSet: how often its pod template has changed.
pub const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

/// The pod spec of a pod or of a workload.
pub fn spec(object: &Value) -> &Value {
    object
        .pointer("/spec/template/spec")
        .unwrap_or(&object["spec"])
}

pub fn node(pod: &Value) -> &str {
    pod.text("/spec/nodeName")
}

pub fn controller(pod: &Value) -> Option<&Value> {
    let mut owners = pod.items("/metadata/ownerReferences").iter();
    owners.find(|owner| owner["controller"] == true)
}

/// By owner, not by label: other DaemonSets' pods carry kube-proxy's label too.
pub fn belongs_to(pod: &Value, daemon_set: &str) -> bool {
    controller(pod).is_some_and(|owner| owner["kind"] == "DaemonSet" && owner["name"] == daemon_set)
}

pub fn is_serving(pod: &Value) -> bool {
    pod.is_ready() && pod.at("/metadata/deletionTimestamp").is_null()
}

pub fn has_ended(pod: &Value) -> bool {
    matches!(pod.text("/status/phase"), "Succeeded" | "Failed")
}

pub fn container<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let mut containers = spec(object).items("/containers").iter();
    containers.find(|container| container["name"] == name)
}

/// The position of the container that runs kube-proxy.
pub fn proxy_container(object: &Value) -> Option<usize> {
    let is_proxy = |path: &str| {
        let file = path.rsplit('/').next().unwrap_or_default();
        file.split([':', '@']).next() == Some(KUBE_PROXY)
    };
    let mut containers = spec(object).items("/containers").iter();
    containers.position(|container| match container.text("/command/0") {
        _ if container["name"] == KUBE_PROXY => true,
        "" => is_proxy(container.text("/image")),
        program => is_proxy(program),
    })
}

/// The JSON pointer to kube-proxy's image in its DaemonSet.
pub fn image_pointer(daemon_set: &Value) -> String {
    let position = proxy_container(daemon_set).unwrap_or_default();
    format!("/spec/template/spec/containers/{position}/image")
}

pub fn image_release(image: &str) -> Option<(u32, u32)> {
    let file = image.split('@').next()?.rsplit('/').next()?;
    crate::model::release(file.split_once(':')?.1)
}

/// As `kubectl drain` has it: what a DaemonSet or kubelet would only start again stays.
pub fn is_to_evict(pod: &Value) -> bool {
    let stays = controller(pod).is_some_and(|it| it["kind"] == "DaemonSet" || it["kind"] == "Node");
    !stays && !has_ended(pod) && pod.annotation("kubernetes.io/config.mirror").is_none()
}

/// The names of the ConfigMaps that it mounts or takes variables from.
pub fn config_maps(object: &Value) -> Vec<&str> {
    let spec = spec(object);
    let mut names = Vec::new();
    for volume in spec.items("/volumes") {
        let sources = volume.items("/projected/sources").iter().chain([volume]);
        names.extend(sources.map(|source| source.text("/configMap/name")));
    }
    for container in [spec.items("/initContainers"), spec.items("/containers")]
        .into_iter()
        .flatten()
    {
        let whole = container.items("/envFrom").iter();
        names.extend(whole.map(|source| source.text("/configMapRef/name")));
        let single = container.items("/env").iter();
        names.extend(single.map(|variable| variable.text("/valueFrom/configMapKeyRef/name")));
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Why a pod is not Ready, in kubelet's word.
pub fn trouble(pod: &Value) -> &str {
    let statuses = [
        pod.items("/status/initContainerStatuses"),
        pod.items("/status/containerStatuses"),
    ];
    let mut waiting = statuses
        .into_iter()
        .flatten()
        .filter_map(|status| status.at("/state/waiting/reason").as_str());
    waiting.next().unwrap_or("not Ready")
}
