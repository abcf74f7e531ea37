//! Would Kubespray's next upgrade undo the change?

use serde_json::{Map, Value};

use super::check::{Check, Findings};
use super::operation::Operation;
use crate::ownership::Mode;
use crate::proxy_config::Overrides;

/// The variables for the settings that the remedies name. Kubespray has none for `tcpBeLiberal`.
const VARIABLES: [(&str, &str); 5] = [
    ("featureGates", "kube_proxy_feature_gates"),
    ("ipvs.excludeCIDRs", "kube_proxy_exclude_cidrs"),
    ("ipvs.scheduler", "kube_proxy_scheduler"),
    ("ipvs.strictARP", "kube_proxy_strict_arp"),
    ("nodePortAddresses", "kube_proxy_nodeport_addresses"),
];

/// Kubespray's variables that a host has. Those that are missing have its role defaults.
#[derive(Clone, Debug, Default)]
pub struct Inventory(pub Map<String, Value>);

impl Inventory {
    /// A lean inventory has none, and then only the cluster or a node can tell.
    pub fn shows_kubespray(&self) -> bool {
        self.0.keys().any(|name| self.word(name).is_some())
    }

    fn word(&self, name: &str) -> Option<String> {
        let word = match self.0.get(name)? {
            Value::Null => return None,
            Value::String(text) => text.trim().to_ascii_lowercase(),
            other => other.to_string(),
        };
        (!word.is_empty()).then_some(word)
    }

    fn flag(&self, name: &str) -> Option<bool> {
        let word = self.word(name)?;
        Some(["true", "yes", "on", "1", "strict"].contains(&word.as_str()))
    }

    /// Kubespray goes by the phases that it has kubeadm skip, and the settings only make their
    /// default. `kube_proxy_deployed` is its own conclusion, and exists only in its own plays.
    fn deploys_kube_proxy(&self) -> bool {
        let replacement = match self.word("kube_network_plugin").as_deref() {
            None | Some("calico") => self.flag("calico_bpf_enabled"),
            Some("cilium") => self.flag("cilium_kube_proxy_replacement"),
            Some("kube-router") => self.flag("kube_router_run_service_proxy"),
            Some(_) => None,
        };
        let skips = |name| Some(self.word(name)?.contains("addon/kube-proxy"));
        let removes = skips("kubeadm_init_phases_skip").unwrap_or(
            [
                self.flag("kube_proxy_remove"),
                replacement,
                skips("kubeadm_init_phases_skip_default"),
            ]
            .contains(&Some(true)),
        );
        self.flag("kube_proxy_deployed").unwrap_or(!removes)
    }

    /// For a cluster that Kubespray manages.
    pub fn check(&self, job: Operation, mode: Option<Mode>, findings: &mut Findings) {
        let recorded = self.word("kube_proxy_mode").unwrap_or("ipvs".into());
        match (job, mode) {
            (Operation::Remove, _) if self.deploys_kube_proxy() => findings.refuse(
                Check::Inventory,
                "Kubespray's inventory still deploys kube-proxy, so the next upgrade would install it again",
                match self.word("kubeadm_init_phases_skip") {
                    Some(_) => "Add addon/kube-proxy to kubeadm_init_phases_skip, which overrides kube_proxy_remove",
                    None => "Set kube_proxy_remove: true in group_vars/k8s_cluster",
                },
            ),
            (Operation::Switch, Some(mode)) if recorded != mode.name() => findings.refuse(
                Check::Inventory,
                format!("Kubespray's inventory says {recorded} mode, so the next upgrade would switch to that"),
                format!("Set kube_proxy_mode: {mode} in group_vars/k8s_cluster"),
            ),
            (Operation::Restore, Some(mode)) if self.deploys_kube_proxy() && recorded != mode.name() => {
                findings.warn(format!(
                    "Kubespray's inventory says {recorded} mode, so the next upgrade would switch to \
                     that. Set kube_proxy_mode: {mode}"
                ));
            }
            (Operation::Restore, _) if !self.deploys_kube_proxy() => findings.warn(
                "Kubespray's inventory still says that kube-proxy is removed, so it will not be upgraded",
            ),
            _ => {}
        }
    }

    /// What else Kubespray's templates make of `kube_proxy_mode`, once a switch has it changed.
    pub fn check_side_effects(&self, from: Mode, to: Mode, findings: &mut Findings) {
        let range = self.word("kube_apiserver_node_port_range");
        let range = range.filter(|it| it != "30000-32767");
        match (self.word("kube_network_plugin").as_deref(), range) {
            _ if from == to => {}
            (Some("flannel"), _) if [from, to].contains(&Mode::Nftables) => findings.warn(format!(
                "after 2.31, Kubespray takes Flannel's backend from kube_proxy_mode, so its next run \
                 gives Flannel {} rules. Plan for that as a change of its own",
                if to == Mode::Nftables { "nftables" } else { "iptables" }
            )),
            (None | Some("calico"), Some(range)) if to == Mode::Ipvs => findings.warn(format!(
                "in IPVS mode Calico must know the node ports' range, {range}. Kubespray tells it \
                 only at its next run, so run that with --tags network before the switch"
            )),
            _ => {}
        }
    }

    /// Kubespray writes kube-proxy's whole config anew at each upgrade.
    pub fn check_overrides(&self, overrides: &Overrides, findings: &mut Findings) {
        let describe = |(path, _): (Vec<&str>, _)| {
            let name = path.join(".");
            let variable = VARIABLES.iter().find(|it| name.starts_with(it.0));
            variable.map_or(name.clone(), |it| format!("{name} ({})", it.1))
        };
        if !overrides.is_empty() {
            findings.warn(format!(
                "Kubespray's next upgrade writes kube-proxy's config from its inventory, which may \
                 undo {}. Set the same there. Where it has no variable, run this again after each upgrade",
                super::some_of(overrides.settings().into_iter().map(describe))
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn inventory(variables: Value) -> Inventory {
        Inventory(variables.as_object().unwrap().clone())
    }

    #[test]
    fn each_setting_by_which_kubespray_leaves_kube_proxy_out() {
        let router = "kube_router_run_service_proxy";
        let skip = "kubeadm_init_phases_skip";
        for (variables, deploys) in [
            (json!({}), true),
            (json!({"calico_bpf_enabled": true}), false),
            (
                json!({router: true, "kube_network_plugin": "kube-router"}),
                false,
            ),
            (json!({router: true, "kube_network_plugin": "cilium"}), true),
            (
                json!({"cilium_kube_proxy_replacement": "strict", "kube_network_plugin": "cilium"}),
                false,
            ),
            (
                json!({"kube_proxy_remove": "yes", "kube_network_plugin": "flannel"}),
                false,
            ),
            (
                json!({"kube_proxy_remove": "false", "kube_proxy_deployed": ""}),
                true,
            ),
            (json!({"kube_proxy_deployed": "False"}), false),
            (json!({skip: ["addon/coredns", "addon/kube-proxy"]}), false),
            (json!({skip: [], "kube_proxy_remove": true}), true),
            (json!({skip: "", "kube_proxy_remove": true}), false),
            (
                json!({"kubeadm_init_phases_skip_default": ["addon/kube-proxy"]}),
                false,
            ),
            (
                json!({"kube_proxy_deployed": true, "kube_proxy_remove": true}),
                true,
            ),
        ] {
            assert_eq!(
                inventory(variables.clone()).deploys_kube_proxy(),
                deploys,
                "{variables}"
            );
        }
    }

    #[test]
    fn the_remedy_names_the_list_that_overrides_the_setting() {
        for removes in [true, false] {
            let own = json!({"kubeadm_init_phases_skip": ["addon/coredns"], "kube_proxy_remove": removes});
            let mut findings = Findings::default();
            inventory(own).check(Operation::Remove, None, &mut findings);
            assert!(
                findings.refusals[0]
                    .remedy
                    .contains("to kubeadm_init_phases_skip")
            );
        }
    }

    #[test]
    fn what_else_follows_the_mode_is_told_only_to_those_whom_it_concerns() {
        use Mode::{Iptables, Ipvs, Nftables};
        let flannel = json!({"kube_network_plugin": "flannel"});
        let range = |range| json!({"kube_apiserver_node_port_range": range});
        for (variables, from, to, words) in [
            (
                flannel.clone(),
                Ipvs,
                Nftables,
                Some("Flannel nftables rules"),
            ),
            (
                flannel.clone(),
                Nftables,
                Iptables,
                Some("Flannel iptables rules"),
            ),
            (flannel.clone(), Ipvs, Iptables, None),
            (flannel.clone(), Nftables, Nftables, None),
            (range("20000-22767"), Iptables, Ipvs, Some("20000-22767")),
            (range("30000-32767"), Iptables, Ipvs, None),
            (json!({}), Ipvs, Nftables, None),
        ] {
            let mut findings = Findings::default();
            inventory(variables.clone()).check_side_effects(from, to, &mut findings);
            assert_eq!(
                findings.warnings.len(),
                words.iter().len(),
                "{variables} {to}"
            );
            assert!(words.is_none_or(|it| findings.warnings[0].contains(it)));
        }
    }

    #[test]
    fn an_override_is_named_with_its_variable() {
        let mut findings = Findings::default();
        Inventory::default().check_overrides(&Overrides::default(), &mut findings);
        assert_eq!(findings, Findings::default());
        let overrides = Overrides::new(json!({"ipvs": {"strictARP": true}})).unwrap();
        Inventory::default().check_overrides(&overrides, &mut findings);
        assert!(findings.warnings[0].contains("ipvs.strictARP (kube_proxy_strict_arp)"));
    }

    #[test]
    fn a_lean_inventory_means_ipvs() {
        let lean = inventory(json!({"kube_proxy_mode": null, "kube_config_dir": ""}));
        assert!(!lean.shows_kubespray());
        for (mode, refusals) in [(Mode::Ipvs, 0), (Mode::Nftables, 1)] {
            let mut findings = Findings::default();
            lean.check(Operation::Switch, Some(mode), &mut findings);
            assert_eq!(findings.refusals.len(), refusals);
        }
    }
}
