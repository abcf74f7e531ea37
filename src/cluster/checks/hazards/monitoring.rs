//! Monitoring that scrapes kube-proxy, and takes its absence for an outage.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::checks::{Findings, some_of, warn_if_forbidden};
use crate::cluster::objects::scheduling::{label_keys, selects};
use crate::cluster::objects::{ApiKind, KUBE_PROXY, Labels, NAMESPACE, Object};
use crate::cluster::snapshot::Snapshot;

pub const POD_MONITOR: ApiKind =
    ApiKind::new("PodMonitor", "monitoring.coreos.com/v1", "podmonitors");
/// kube-prometheus-stack sets it also where it lists the nodes' addresses and has no selector.
const JOB_LABEL: &str = "jobLabel";

pub fn check(cluster: &Snapshot, findings: &mut Findings) {
    let labels = cluster
        .daemon_set()
        .map(|it| it.at("/spec/template/metadata/labels"));
    let labels = labels
        .and_then(|it| Labels::deserialize(it).ok())
        .unwrap_or_default();
    let picks =
        |selector: &Value| label_keys(selector).next().is_some() && selects(selector, &labels);
    let services = cluster.services().filter(|service| {
        service.metadata.namespace == NAMESPACE
            && (picks(&json!({"matchLabels": service.spec.selector}))
                || service.metadata.label(JOB_LABEL) == Some(KUBE_PROXY))
    });
    let monitors = cluster.all(POD_MONITOR);
    let monitors = monitors.filter(|it| looks_in_system(it) && picks(it.at("/spec/selector")));
    let services = services.map(|it| it.target());
    let found = some_of(services.chain(monitors.map(|it| POD_MONITOR.of(it))));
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
