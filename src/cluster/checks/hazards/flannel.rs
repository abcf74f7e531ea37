//! Flannel has a backend for its own rules too. It reads that only when it starts.

use serde_json::Value;

use crate::cluster::checks::Findings;
use crate::cluster::objects::{CONFIG_MAP, DAEMON_SET, Object, pod_spec};
use crate::cluster::snapshot::Snapshot;
use crate::ownership::Mode;

/// For a switch to or from nftables mode.
pub fn advise(cluster: &Snapshot, to: Mode, findings: &mut Findings) {
    let is_flannel = |it: &&Value| pod_spec::has_container(pod_spec::template(it), "kube-flannel");
    for daemon_set in cluster.all(DAEMON_SET).filter(is_flannel) {
        let (namespace, name) = (daemon_set.namespace(), daemon_set.name());
        let mounted = pod_spec::config_maps(pod_spec::template(daemon_set));
        let config_map = CONFIG_MAP.at(namespace, mounted.first().unwrap_or(&"kube-flannel-cfg"));
        findings.warn(format!(
            "the run leaves Flannel alone. To give it kube-proxy's backend after the switch, set \
             \"EnableNFTables\": {} in net-conf.json of {config_map}, and run: kubectl -n \
             {namespace} rollout restart daemonset {name}",
            to == Mode::Nftables
        ));
    }
}
