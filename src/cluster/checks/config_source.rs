//! Does kube-proxy run on the config that a switch edits?

use std::path::Path;

use serde_json::Value;

use super::program::Program;
use super::{Check, Findings};
use crate::cluster::objects::{KUBE_PROXY, Object, PodSpec, kubeadm, pod_spec};
use crate::cluster::snapshot::Snapshot;
use crate::proxy_config::KEY;

pub const REMEDY: &str = "Change the mode where this kube-proxy takes its configuration from";

/// False, with a refusal, where a change to the ConfigMap would change nothing.
pub fn check(cluster: &Snapshot, daemon_set: &Value, findings: &mut Findings) -> bool {
    let (name, config_map) = (kubeadm::daemon_set(), kubeadm::config_map());
    let proxy = program(cluster, daemon_set);
    let how = match proxy.flag("config") {
        None => "runs on flags, with no --config".into(),
        Some(file) => match volume_of(proxy, &file) {
            Some((volume, inner)) if holds_the_config(volume, &inner) => return true,
            Some((volume, _)) if is_filled_from_the_config(daemon_set, volume) => {
                findings.warn(format!(
                    "an init container writes kube-proxy's {file}. The switch works only if it \
                     makes that file from {KEY} in {config_map}"
                ));
                return true;
            }
            _ => format!("runs on the file {file}"),
        },
    };
    let problem = format!("{name} does not use {KEY} in {config_map}: it {how}");
    let remedy = format!("{REMEDY}, or mount that ConfigMap and name its {KEY} in --config");
    findings.refuse(Check::Rollout, problem, remedy);
    false
}

/// The ranges that a kube-proxy without a config file shares with another balancer, or did.
pub fn ranges_on_flags(cluster: &Snapshot) -> Vec<String> {
    let daemon_set = cluster.own_daemon_set();
    let proxy = daemon_set.as_ref().map(|it| program(cluster, it));
    let on_flags = proxy.filter(|it| it.flag("config").is_none());
    on_flags.map_or(Vec::new(), |it| it.list("ipvs-exclude-cidrs"))
}

fn program<'a>(cluster: &'a Snapshot, daemon_set: &'a Value) -> Program<'a> {
    let container = daemon_set.at(&pod_spec::proxy_pointer(daemon_set));
    Program::of(cluster, PodSpec::of_daemon_set(daemon_set), container)
}

/// The volume that holds a file of the container, and the file's path inside it.
fn volume_of<'a>(proxy: Program<'a>, file: &str) -> Option<(&'a Value, String)> {
    let mounts = proxy.container.items("/volumeMounts").iter();
    let holders = mounts.filter_map(|mount| {
        let rest = Path::new(file).strip_prefix(mount.text("/mountPath"));
        Some((mount, rest.ok()?))
    });
    let (mount, rest) = holders.min_by_key(|it| it.1.components().count())?;
    let mut volumes = proxy.pod.fields.items("/volumes").iter();
    let volume = volumes.find(|it| it["name"] == mount["name"])?;
    let inner = Path::new(mount.text("/subPath")).join(rest);
    Some((volume, inner.to_str()?.trim_end_matches('/').into()))
}

fn holds_the_config(volume: &Value, file: &str) -> bool {
    let is_there = match volume.items("/configMap/items") {
        [] => file == KEY,
        items => items
            .iter()
            .any(|it| it["key"] == KEY && it["path"] == file),
    };
    volume.text("/configMap/name") == KUBE_PROXY && is_there
}

fn is_filled_from_the_config(daemon_set: &Value, volume: &Value) -> bool {
    let spec = pod_spec::template(daemon_set);
    let volumes = spec.items("/volumes").iter();
    let mut sources = volumes.filter(|it| it.text("/configMap/name") == KUBE_PROXY);
    let mounts = |container: &Value, volume: &Value| {
        let mut mounts = container.items("/volumeMounts").iter();
        mounts.any(|mount| mount["name"] == volume["name"])
    };
    let copies = |source| {
        let mut containers = spec.items("/initContainers").iter();
        containers.any(|container| mounts(container, source) && mounts(container, volume))
    };
    volume["emptyDir"].is_object() && sources.any(copies)
}
