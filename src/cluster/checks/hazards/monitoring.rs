//! Monitoring that scrapes kube-proxy, and takes its absence for an outage.

use serde_json::Value;

use crate::cluster::checks::{Findings, some_of, warn_if_forbidden};
use crate::cluster::objects::scheduling::{label_keys, selects};
use crate::cluster::objects::{KUBE_PROXY, Kind, NAMESPACE, Object, SERVICE};
use crate::cluster::snapshot::Snapshot;

pub const POD_MONITOR: Kind = Kind::new("PodMonitor", "monitoring.coreos.com/v1", "podmonitors");
/// kube-prometheus-stack sets it also where it lists the nodes' addresses and has no selector.
const JOB_LABEL: &str = "jobLabel";

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    let pod = cluster
        .daemon_set()
        .unwrap_or(&Value::Null)
        .at("/spec/template");
    let picks = |selector: &Value| label_keys(selector).next().is_some() && selects(selector, pod);
    let services = cluster.all_in(SERVICE, NAMESPACE).filter(|it| {
        picks(&serde_json::json!({"matchLabels": it.at("/spec/selector")}))
            || it.label(JOB_LABEL) == Some(KUBE_PROXY)
    });
    let monitors = cluster.all(POD_MONITOR);
    let monitors = monitors.filter(|it| looks_in_system(it) && picks(it.at("/spec/selector")));
    let services = services.map(|it| SERVICE.in_system(it.name()));
    let found =
        some_of(services.chain(monitors.map(|it| POD_MONITOR.at(it.namespace(), it.name()))));
    if !found.is_empty() {
        findings.warn(format!(
            "monitoring selects kube-proxy, and will alert (KubeProxyDown) once it is gone: \
             {found}. Turn that off first; in kube-prometheus-stack, with kubeProxy.enabled=false."
        ));
    }
    warn_if_forbidden(
        cluster,
        POD_MONITOR,
        "whether one selects kube-proxy",
        findings,
    );
}

fn looks_in_system(monitor: &Value) -> bool {
    let namespaces = monitor.at("/spec/namespaceSelector");
    let named: Vec<_> = namespaces.words("/matchNames").collect();
    namespaces["any"] == true
        || named.contains(&NAMESPACE)
        || named.is_empty() && monitor.namespace() == NAMESPACE
}
