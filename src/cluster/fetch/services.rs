//! A cluster may have tens of thousands of Services, and the checks read few of their fields.

use serde_json::{Map, Value, json};

use crate::cluster::checks::hazards::monitoring::JOB_LABEL;
use crate::cluster::checks::replacement::{calico, kube_router};
use crate::cluster::checks::service::NOT_KUBE_PROXYS;
use crate::cluster::objects::{NAMESPACE, Object};

pub fn slim_service(service: &mut Value) {
    let mut metadata = only(&service["metadata"], &["name", "namespace"]);
    let labels = [&NOT_KUBE_PROXYS[..], &[JOB_LABEL]].concat();
    metadata["labels"] = only(service.at("/metadata/labels"), &labels);
    let annotations = [calico::EXCLUDES_SERVICE, kube_router::SKIPS_BALANCER];
    metadata["annotations"] = only(service.at("/metadata/annotations"), &annotations);

    let addresses = [
        "clusterIP",
        "clusterIPs",
        "externalIPs",
        "healthCheckNodePort",
    ];
    let mut spec = only(&service["spec"], &addresses);
    let ports = service.items("/spec/ports").iter();
    spec["ports"] = ports
        .filter(|it| it["protocol"] == "SCTP" || it["nodePort"].is_number())
        .map(|it| only(it, &["protocol", "port", "targetPort", "nodePort"]))
        .collect();
    if service.namespace() == NAMESPACE {
        spec["selector"] = service["spec"]["selector"].take();
    }
    let balancers = service.items("/status/loadBalancer/ingress").iter();
    let balancers: Vec<_> = balancers.map(|it| only(it, &["ip", "ipMode"])).collect();
    *service = json!({"metadata": metadata, "spec": spec});
    if !balancers.is_empty() {
        service["status"]["loadBalancer"]["ingress"] = balancers.into();
    }
}

fn only(object: &Value, keys: &[&str]) -> Value {
    let found = object.entries("");
    let kept = found.filter(|(key, _)| keys.contains(&key.as_str()));
    let kept = kept.map(|(key, value)| (key.clone(), value.clone()));
    kept.collect::<Map<_, _>>().into()
}
