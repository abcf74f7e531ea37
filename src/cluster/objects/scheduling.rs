//! Which nodes a selector, or a DaemonSet, picks.

use k8s_openapi::api::core::v1::Taint;
use serde_json::Value;

use super::{Labels, Node, Object, pod_spec};

/// A LabelSelector. An empty one picks all, a missing one none.
pub fn selects(selector: &Value, labels: &Labels) -> bool {
    let mut expressions = selector.items("/matchExpressions").iter();
    selector.is_object()
        && has_labels(&selector["matchLabels"], labels)
        && expressions.all(|it| holds(it, labels.get(it.text("/key")).map(String::as_str)))
}

/// The labels that a LabelSelector goes by.
pub fn label_keys(selector: &Value) -> impl Iterator<Item = &str> {
    let exact = selector.entries("/matchLabels").map(|(key, _)| &**key);
    let expressions = selector.items("/matchExpressions").iter();
    exact.chain(expressions.map(|it| it.text("/key")))
}

/// Whether the DaemonSet wants a pod on the node.
pub fn runs_on(daemon_set: &Value, node: &Node) -> bool {
    fits(pod_spec::template(daemon_set), node)
}

/// Whether a DaemonSet's pod with this spec may run on the node.
pub fn fits(spec: &Value, node: &Node) -> bool {
    let terms = required_terms(spec);
    has_labels(&spec["nodeSelector"], &node.metadata.labels)
        && (terms.is_empty() || terms.iter().any(|term| term_picks(term, node)))
        && node.taints().iter().all(|taint| tolerates(spec, taint))
}

/// The alternatives of a pod spec's node affinity.
pub fn required_terms(spec: &Value) -> &[Value] {
    spec.items(
        "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms",
    )
}

/// Whether no taint keeps the DaemonSet off a node, as with kubeadm's.
pub fn tolerates_all(daemon_set: &Value) -> bool {
    let mut all = pod_spec::template(daemon_set).items("/tolerations").iter();
    all.any(|it| it["operator"] == "Exists" && it["key"].is_null() && it["effect"].is_null())
}

pub fn is_empty_term(term: &Value) -> bool {
    term.items("/matchExpressions").is_empty() && term.items("/matchFields").is_empty()
}

fn term_picks(term: &Value, node: &Node) -> bool {
    let mut fields = term.items("/matchFields").iter();
    !is_empty_term(term)
        && selects(term, &node.metadata.labels)
        && fields.all(|it| holds(it, Some(node.name())))
}

pub fn has_labels(wanted: &Value, labels: &Labels) -> bool {
    wanted
        .entries("")
        .all(|(key, value)| labels.get(key).map(String::as_str) == value.as_str())
}

fn holds(requirement: &Value, value: Option<&str>) -> bool {
    let is_listed = requirement.words("/values").any(|it| Some(it) == value);
    let number = |text: &str| text.parse::<i64>().ok();
    let numbers = value
        .and_then(number)
        .zip(number(requirement.text("/values/0")));
    match requirement.text("/operator") {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

fn tolerates(spec: &Value, taint: &Taint) -> bool {
    let covers = |toleration: &Value| {
        ["", &taint.key].contains(&toleration.text("/key"))
            && ["", &taint.effect].contains(&toleration.text("/effect"))
            && (toleration["operator"] == "Exists"
                || toleration.text("/value") == taint.value.as_deref().unwrap_or_default())
    };
    // The DaemonSet controller adds tolerations for the taints that mirror a node's conditions.
    taint.key.starts_with("node.kubernetes.io/")
        || taint.effect == "PreferNoSchedule"
        || spec.items("/tolerations").iter().any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_daemon_set_follows_selector_affinity_and_taints() {
        let node = json!({
            "metadata": {"name": "a", "labels": {"os": "linux", "rack": "7"}},
            "spec": {"taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]},
        });
        let node: Node = serde_json::from_value(node).unwrap();
        let all = json!([{"operator": "Exists"}]);
        let term = |term| {
            json!({"tolerations": all, "affinity": {"nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}})
        };
        let rule =
            |key, operator, value| json!([{"key": key, "operator": operator, "values": [value]}]);
        for (spec, wanted) in [
            (json!({}), false),
            (
                json!({"tolerations": [{"key": "gpu", "value": "no"}]}),
                false,
            ),
            (
                json!({"tolerations": [{"key": "gpu", "value": "yes"}]}),
                true,
            ),
            (
                json!({"tolerations": all, "nodeSelector": {"os": "linux"}}),
                true,
            ),
            (
                json!({"tolerations": all, "nodeSelector": {"non-calico": "true"}}),
                false,
            ),
            (term(json!({})), false),
            (
                term(json!({"matchExpressions": rule("rack", "Gt", "6")})),
                true,
            ),
            (
                term(json!({"matchExpressions": rule("os", "NotIn", "linux")})),
                false,
            ),
            (
                term(json!({"matchFields": rule("metadata.name", "In", "b")})),
                false,
            ),
        ] {
            let daemon_set = json!({"spec": {"template": {"spec": spec}}});
            assert_eq!(runs_on(&daemon_set, &node), wanted, "{spec}");
        }
    }
}
