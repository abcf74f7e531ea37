//! Kubespray writes kube-proxy's whole config anew at each upgrade, from its inventory.

use serde_json::Value;

use super::{Inventory, Lacking};
use crate::proxy_config::Overrides;
use crate::rollout::listed;

/// The settings that decide what is served, each with Kubespray's variable and its default.
const VARIABLES: [(&str, &str, &str); 8] = [
    (
        "conntrack.maxPerCore",
        "kube_proxy_conntrack_max_per_core",
        "32768",
    ),
    ("conntrack.min", "kube_proxy_conntrack_min", "131072"),
    (
        "iptables.masqueradeAll",
        "kube_proxy_masquerade_all",
        "false",
    ),
    ("iptables.masqueradeBit", "kube_proxy_masquerade_bit", "14"),
    ("ipvs.excludeCIDRs", "kube_proxy_exclude_cidrs", "[]"),
    ("ipvs.scheduler", "kube_proxy_scheduler", "rr"),
    ("ipvs.strictARP", "kube_proxy_strict_arp", "false"),
    ("nodePortAddresses", "kube_proxy_nodeport_addresses", "[]"),
];
const GATES: &str = "kube_proxy_feature_gates";

impl Inventory {
    pub fn check_overrides(&self, overrides: &Overrides, lacking: &mut Lacking) {
        let (mut gates, mut unchecked) = (Vec::new(), Vec::new());
        let undoes = |name: &str| {
            format!(
                "Kubespray's next upgrade writes kube-proxy's config from its inventory, and would undo {name}"
            )
        };
        for (path, value) in overrides.settings() {
            let name = path.join(".");
            match (VARIABLES.iter().find(|it| it.0 == name), &path[..]) {
                (Some((_, variable, default)), _) => {
                    let wanted = if value.is_null() {
                        parse(default)
                    } else {
                        value.clone()
                    };
                    if self.value(variable).unwrap_or_else(|| parse(default)) != wanted {
                        lacking.refuse(undoes(&name), variable, &wanted.to_string());
                    }
                }
                (None, ["featureGates", gate]) if !value.is_null() => {
                    if self.feature_gate(gate).as_ref() != Some(value) {
                        gates.push((*gate, value));
                    }
                }
                _ => unchecked.push(name),
            }
        }
        if let Some(names) = listed(gates.iter().map(|it| format!("featureGates.{}", it.0))) {
            let mut all = self.feature_gates();
            all.retain(|own| {
                !gates
                    .iter()
                    .any(|it| own.starts_with(&format!("{}=", it.0)))
            });
            all.extend(gates.iter().map(|(gate, value)| format!("{gate}={value}")));
            lacking.refuse(undoes(&names), GATES, &Value::from(all).to_string());
        }
        if let Some(names) = listed(unchecked) {
            lacking.findings.warn(format!(
                "Kubespray's next upgrade writes kube-proxy's config from its inventory, which may \
                 undo {names}. Set the same there. Where it has no variable, run this again after each upgrade"
            ));
        }
    }

    /// As Kubespray's template has it: a text is pasted into YAML.
    fn value(&self, variable: &str) -> Option<Value> {
        self.word(variable)?;
        let given = &self.0[variable];
        Some(given.as_str().map_or(given.clone(), parse))
    }

    fn feature_gates(&self) -> Vec<String> {
        let lists = [GATES, "kube_feature_gates"].map(|it| self.value(it));
        let mut lists = lists.iter().flatten().filter_map(Value::as_array);
        let gates = lists.find(|it| !it.is_empty()).into_iter().flatten();
        gates.filter_map(Value::as_str).map(Into::into).collect()
    }

    fn feature_gate(&self, gate: &str) -> Option<Value> {
        let gates = self.feature_gates();
        let mut pairs = gates.iter().filter_map(|it| it.split_once('='));
        pairs.rfind(|it| it.0 == gate).map(|it| parse(it.1))
    }
}

/// Python writes a boolean with a capital.
fn parse(text: &str) -> Value {
    let boolean = text.trim().to_ascii_lowercase().parse().map(Value::Bool);
    boolean.unwrap_or_else(|_| {
        let found = crate::yaml::documents(text).unwrap_or_default();
        found.into_iter().next().unwrap_or_default()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::kubespray::tests::inventory;

    #[test]
    fn the_inventory_must_have_each_override_that_decides_what_is_served() {
        let strict = "ipvs: {strictARP: true}";
        let (ranges, gate) = (
            "nodePortAddresses: [10.0.0.0/8]",
            "featureGates: {New: true}",
        );
        for (overrides, variables, remedy) in [
            (strict, json!({}), Some("kube_proxy_strict_arp: true")),
            (strict, json!({"kube_proxy_strict_arp": "True"}), None),
            ("ipvs: {scheduler: rr, strictARP: null}", json!({}), None),
            (
                "ipvs: {scheduler: null}",
                json!({"kube_proxy_scheduler": "sh"}),
                Some("kube_proxy_scheduler: \"rr\""),
            ),
            (
                ranges,
                json!({"kube_proxy_nodeport_addresses": "[10.0.0.0/8]"}),
                None,
            ),
            (
                ranges,
                json!({"kube_proxy_nodeport_addresses": []}),
                Some("kube_proxy_nodeport_addresses: [\"10.0.0.0/8\"]"),
            ),
            (
                gate,
                json!({GATES: [], "kube_feature_gates": ["New=True"]}),
                None,
            ),
            (
                gate,
                json!({GATES: ["Old=true"], "kube_feature_gates": ["New=true"]}),
                Some(r#"kube_proxy_feature_gates: ["Old=true","New=true"]"#),
            ),
        ] {
            let mut lacking = Lacking::default();
            inventory(variables)
                .check_overrides(&Overrides::new(overrides.into()).unwrap(), &mut lacking);
            let found = (
                lacking.lines.first().map(String::as_str),
                lacking.findings.warnings.len(),
            );
            assert_eq!(found, (remedy, 0), "{overrides}");
        }
    }

    #[test]
    fn any_other_override_is_named() {
        let overrides = Overrides::new("conntrack: {tcpBeLiberal: true}".into()).unwrap();
        let mut lacking = Lacking::default();
        Inventory::default().check_overrides(&overrides, &mut lacking);
        assert!(
            lacking.lines.is_empty()
                && lacking.findings.warnings[0].contains("conntrack.tcpBeLiberal")
        );
    }
}
