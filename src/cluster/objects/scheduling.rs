//! Which nodes a selector, or a DaemonSet, picks.

use serde_json::Value;

use super::{Object, pod};

/// A LabelSelector. An empty one picks all, a missing one none.
pub fn selects(selector: &Value, object: &Value) -> bool {
    let mut expressions = selector.items("/matchExpressions").iter();
    selector.is_object()
        && has_labels(&selector["matchLabels"], object)
        && expressions.all(|it| holds(it, object.label(it.text("/key"))))
}

/// The labels that a LabelSelector goes by.
pub fn label_keys(selector: &Value) -> impl Iterator<Item = &str> {
    let exact = selector.entries("/matchLabels").map(|(key, _)| &**key);
    let expressions = selector.items("/matchExpressions").iter();
    exact.chain(expressions.map(|it| it.text("/key")))
}

/// Whether the DaemonSet wants a pod on the node.
pub fn runs_on(daemon_set: &Value, node: &Value) -> bool {
    let spec = pod::spec(daemon_set);
    let terms = spec.items(
        "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms",
    );
    let mut taints = node.items("/spec/taints").iter();
    has_labels(&spec["nodeSelector"], node)
        && (terms.is_empty() || terms.iter().any(|term| term_picks(term, node)))
        && taints.all(|taint| tolerates(spec, taint))
}

/// Whether no taint keeps the DaemonSet off a node, as with kubeadm's.
pub fn tolerates_all(daemon_set: &Value) -> bool {
    let mut all = pod::spec(daemon_set).items("/tolerations").iter();
    all.any(|it| it["operator"] == "Exists" && it["key"].is_null() && it["effect"].is_null())
}

pub fn is_empty_term(term: &Value) -> bool {
    term.items("/matchExpressions").is_empty() && term.items("/matchFields").is_empty()
}

fn term_picks(term: &Value, node: &Value) -> bool {
    let mut fields = term.items("/matchFields").iter();
    !is_empty_term(term) && selects(term, node) && fields.all(|it| holds(it, Some(node.name())))
}

fn has_labels(wanted: &Value, object: &Value) -> bool {
    wanted
        .entries("")
        .all(|(key, value)| object.label(key) == value.as_str())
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

fn tolerates(spec: &Value, taint: &Value) -> bool {
    let covers = |toleration: &Value| {
        let agrees = |field| ["", taint.text(field)].contains(&toleration.text(field));
        agrees("/key")
            && agrees("/effect")
            && (toleration["operator"] == "Exists"
                || toleration.text("/value") == taint.text("/value"))
    };
    // The DaemonSet controller adds tolerations for the taints that mirror a node's conditions.
    taint.text("/key").starts_with("node.kubernetes.io/")
        || taint["effect"] == "PreferNoSchedule"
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
