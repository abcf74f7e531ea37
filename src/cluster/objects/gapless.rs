//! The volume that hides the other mode's programs from a starting kube-proxy. See `rollout::gapless`.

use serde_json::{Value, json};

use super::{INTERIM, KUBE_PROXY, Object, pod_spec};
use crate::proxy_config;
pub use crate::rollout::gapless::{FOLDER, flushes_ipvs_regardless, programs_to_hide, refuse};

const VOLUME: &str = "unproxy-hidden-programs";
/// In the temporary ConfigMap. Without a `#!` line it cannot be run.
pub const KEY: &str = "not-a-program";
pub const CONTENT: &str = "This keeps kube-proxy from deleting the other mode's rules too early.\n";

/// For a volume, or its mount.
pub fn is_ours(volume: &Value) -> bool {
    volume["name"] == VOLUME
}

pub fn is_in(daemon_set: &Value) -> bool {
    let volumes = pod_spec::template(daemon_set).items("/volumes");
    volumes.iter().any(is_ours)
}

pub fn folder_is_taken(daemon_set: &Value) -> bool {
    let mut mounts = daemon_set.items(&mounts_pointer(daemon_set)).iter();
    mounts.any(|it| !is_ours(it) && it.text("/mountPath").starts_with(FOLDER))
}

/// Hides these and no others. With none, the DaemonSet is as it was before.
pub fn set(daemon_set: &mut Value, programs: &[&str]) {
    mount(daemon_set, programs, (INTERIM, KEY));
}

/// A pod keeps this one for its life, which is harmless since no mode needs it. The file is
/// kube-proxy's own config, so that a rollback needs no further object.
pub fn hide_modprobe(daemon_set: &mut Value) {
    mount(daemon_set, &["modprobe"], (KUBE_PROXY, proxy_config::KEY));
}

fn mount(daemon_set: &mut Value, programs: &[&str], (config_map, key): (&str, &str)) {
    let items = programs.iter().map(|it| json!({"key": key, "path": it}));
    // Optional, since a pod may outlive the ConfigMap.
    let source = json!({"name": config_map, "optional": true, "defaultMode": 0o755, "items": Value::from_iter(items)});
    let volume = json!({"name": VOLUME, "configMap": source});
    let mount = json!({"name": VOLUME, "mountPath": FOLDER, "readOnly": true});
    for (pointer, ours) in [
        ("/spec/template/spec/volumes".into(), volume),
        (mounts_pointer(daemon_set), mount),
    ] {
        if let Some(Value::Array(list)) = daemon_set.pointer_mut(&pointer) {
            list.retain(|it| !is_ours(it));
            list.extend((!programs.is_empty()).then_some(ours));
        }
    }
}

fn mounts_pointer(daemon_set: &Value) -> String {
    pod_spec::proxy_pointer(daemon_set) + "/volumeMounts"
}
