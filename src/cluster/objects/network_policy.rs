//! What is read of a NetworkPolicy: whose pods it may close.

use serde::Deserialize;
use serde_json::Value;

use super::scheduling::{label_keys, selects};
use super::service::Metadata;
use super::{ApiKind, Service};

pub const NETWORK_POLICY: ApiKind =
    ApiKind::new("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies");

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    pub metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    pod_selector: serde_json::Map<String, Value>,
    /// The API server fills it in.
    policy_types: Vec<String>,
}

impl NetworkPolicy {
    /// For a Service of its namespace. The pods may have more labels than the Service goes by.
    pub fn may_guard(&self, service: &Service) -> bool {
        let known = &service.spec.selector;
        let selector = Value::Object(self.spec.pod_selector.clone());
        let mut exact = selector["matchLabels"].as_object().into_iter().flatten();
        let is_contradicted =
            exact.any(|(key, value)| known.get(key).is_some_and(|own| value != own));
        let is_decided = label_keys(&selector).all(|key| known.contains_key(key));
        self.spec.policy_types.iter().any(|it| it == "Ingress")
            && !is_contradicted
            && (!is_decided || selects(&selector, known))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_policy_may_guard_the_pods_unless_the_services_selector_rules_that_out() {
        let service: Service = from_value(json!({"spec": {"selector": {"app": "web"}}})).unwrap();
        let not_web = json!([{"key": "app", "operator": "NotIn", "values": ["web"]}]);
        for (selector, direction, guards) in [
            (json!({}), "Ingress", true),
            (json!({}), "Egress", false),
            (json!({"matchLabels": {"app": "web"}}), "Ingress", true),
            (json!({"matchLabels": {"tier": "db"}}), "Ingress", true),
            (
                json!({"matchLabels": {"app": "db", "tier": "db"}}),
                "Ingress",
                false,
            ),
            (json!({"matchExpressions": not_web}), "Ingress", false),
        ] {
            let spec = json!({"podSelector": selector, "policyTypes": [direction]});
            let policy: NetworkPolicy = from_value(json!({"spec": spec})).unwrap();
            assert_eq!(policy.may_guard(&service), guards, "{spec}");
        }
    }
}
