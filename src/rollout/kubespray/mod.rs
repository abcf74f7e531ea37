//! Would Kubespray's next run undo the change, or anything else that the cluster relies on?

mod plugins;
mod settings;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::check::{Check, Findings};
use super::plugin::Traits;
use crate::network_plugins::felix::Backend;
use crate::ownership::Mode;

/// Kubespray's variables that a host has. Those that are missing have its role defaults.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory(pub Map<String, Value>);

/// What a change needs of an inventory.
#[derive(Default)]
pub struct Lacking {
    pub findings: Findings,
    /// To paste into `group_vars`.
    pub lines: BTreeSet<String>,
}

impl Lacking {
    /// A dot in a name stands for an item of a mapping, and a line would replace the other items.
    fn refuse(&mut self, problem: impl Into<String>, variable: &str, value: &str) {
        let remedy = match variable.contains('.') {
            true => format!("Set {variable}: {value} in group_vars/k8s_cluster"),
            false => {
                self.lines.insert(format!("{variable}: {value}"));
                format!("Set {variable} as below")
            }
        };
        self.findings.refuse(Check::Inventory, problem, remedy);
    }
}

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
        let replacement = self.main_plugin().and_then(|it| self.flag(it.switch));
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

    fn mode(&self) -> String {
        self.word("kube_proxy_mode").unwrap_or("ipvs".into())
    }

    /// `plugin` is the replacement on the host's node. This and the other checks are for a cluster
    /// that Kubespray manages.
    pub fn check_removal(&self, plugin: &Traits, lacking: &mut Lacking) {
        let product = plugin.name();
        let turned_off = self.next_run(product).filter(|it| !it.is_on);
        if let Some(next) = &turned_off {
            lacking.refuse(format!("Kubespray's inventory has {product}'s replacement for kube-proxy off, so after its next run no Service would work"),
                next.variable, "true",
            );
        }
        // That remedy has Kubespray leave kube-proxy out too.
        let is_remedied = turned_off
            .zip(self.main_plugin())
            .is_some_and(|(next, main)| next.variable == main.switch);
        let problem = "Kubespray's inventory still deploys kube-proxy, so the next upgrade would install it again";
        match self.word("kubeadm_init_phases_skip") {
            _ if !self.deploys_kube_proxy() => {}
            Some(_) => lacking.findings.refuse(
                Check::Inventory,
                problem,
                "Add addon/kube-proxy to kubeadm_init_phases_skip, which overrides kube_proxy_remove",
            ),
            None if is_remedied => {}
            None => lacking.refuse(problem, "kube_proxy_remove", "true"),
        }
    }

    pub fn check_switch(&self, mode: Mode, lacking: &mut Lacking) {
        let recorded = self.mode();
        if recorded != mode.name() {
            let problem = format!(
                "Kubespray's inventory says {recorded} mode, so the next upgrade would switch to that"
            );
            lacking.refuse(problem, "kube_proxy_mode", mode.name());
        }
    }

    /// For a Felix that has its backend from the variable in Kubespray's DaemonSet.
    pub fn check_felix(&self, backend: Backend, lacking: &mut Lacking) {
        const OVERRIDING: &str = "calico_node_extra_envs.FELIX_NFTABLESMODE";
        let variable = self
            .word(OVERRIDING)
            .map_or("calico_nftable_mode", |_| OVERRIDING);
        let recorded = self
            .word(variable)
            .unwrap_or(Backend::Iptables.value().into());
        if Backend::set_by(&recorded).is_some_and(|it| it != backend) {
            let problem = format!(
                "Felix is to move to {} with kube-proxy, unless unproxy_move_felix is false, and \
                 Kubespray's next run would move it back",
                backend.name()
            );
            lacking.refuse(problem, variable, backend.value());
        }
    }

    /// What Kubespray's next run would change in a cluster whose kube-proxy has that `mode`, or is gone.
    pub fn disagreements(&self, mode: Option<Mode>, plugin: &Traits) -> Vec<String> {
        let (product, deploys, recorded) = (plugin.name(), self.deploys_kube_proxy(), self.mode());
        let of_kube_proxy = match mode {
            None if deploys => Some("still deploys kube-proxy, so the next upgrade would install it again. Set kube_proxy_remove: true".into()),
            Some(_) if !deploys => Some("says that kube-proxy is removed, but the cluster has it, so it will not be upgraded".into()),
            Some(mode) if recorded != mode.name() => Some(format!(
                "says {recorded} mode, so the next upgrade would switch to that. Set kube_proxy_mode: {mode}"
            )),
            _ => None,
        };
        let next = self.next_run(product);
        let of_replacement = next
            .filter(|it| plugin.is_on == Some(!it.is_on))
            .map(|next| {
                let consequence = match (next.is_on, mode) {
                    (true, _) => {
                        "on, so its next run would turn that on, on all nodes at once".into()
                    }
                    (false, Some(_)) => format!(
                        "off, so its next run would turn that off. Set {}: true",
                        next.variable
                    ),
                    (false, None) => format!(
                        "off, so after its next run NO SERVICE WOULD WORK. Set {}: true",
                        next.variable
                    ),
                };
                format!("has {product}'s replacement for kube-proxy {consequence}")
            });
        let lines = of_replacement.into_iter().chain(of_kube_proxy);
        lines
            .map(|it| format!("Kubespray's inventory {it}."))
            .collect()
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    pub fn inventory(variables: Value) -> Inventory {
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

    fn plugin(product: &str, is_on: Option<bool>) -> Traits {
        Traits {
            product: Some(product.into()),
            is_on,
            ..Traits::default()
        }
    }

    #[test]
    fn a_removal_needs_an_inventory_that_keeps_the_replacement_on() {
        let (main, removed) = ("kube_network_plugin", "kube_proxy_remove");
        let (cilium, values) = (
            "cilium_kube_proxy_replacement",
            "cilium_extra_values.kubeProxyReplacement",
        );
        for (product, variables, to_set) in [
            ("Calico", json!({}), "calico_bpf_enabled"),
            ("Calico", json!({removed: true}), "calico_bpf_enabled"),
            ("Calico", json!({"calico_bpf_enabled": "yes"}), ""),
            (
                "Calico",
                json!({removed: true, "calico_node_extra_envs.FELIX_BPFENABLED": "true"}),
                "",
            ),
            (
                "Cilium",
                json!({main: "cilium", removed: true, cilium: "partial"}),
                cilium,
            ),
            ("Cilium", json!({main: "cilium", cilium: "strict"}), ""),
            (
                "Cilium",
                json!({main: "cilium", cilium: true, values: false}),
                values,
            ),
            ("Cilium", json!({main: "cilium", values: true}), removed),
            ("Cilium", json!({main: "custom_cni", removed: true}), ""),
            (
                "Cilium",
                json!({"cilium_deploy_additionally": true, removed: true}),
                cilium,
            ),
            (
                "kube-router",
                json!({main: "kube-router", removed: true}),
                "kube_router_run_service_proxy",
            ),
            ("Antrea", json!({main: "cni"}), removed),
        ] {
            let mut lacking = Lacking::default();
            inventory(variables.clone()).check_removal(&plugin(product, Some(true)), &mut lacking);
            let named = lacking
                .findings
                .refusals
                .iter()
                .filter_map(|it| it.remedy.split([' ', ':']).nth(1));
            assert_eq!(
                crate::rollout::some_of(named),
                to_set,
                "{product} {variables}"
            );
        }
    }

    #[test]
    fn each_disagreement_with_the_cluster_has_a_line() {
        let (on, removed) = (
            json!({"calico_bpf_enabled": true}),
            json!({"kube_proxy_remove": true}),
        );
        for (variables, mode, is_on, words) in [
            (json!({}), Some(Mode::Ipvs), Some(false), &[][..]),
            (on.clone(), None, Some(true), &[]),
            (removed.clone(), None, None, &[]),
            (
                removed,
                None,
                Some(true),
                &["NO SERVICE WOULD WORK. Set calico_bpf_enabled: true"],
            ),
            (json!({}), None, Some(false), &["install it again"]),
            (
                json!({}),
                Some(Mode::Nftables),
                Some(true),
                &["turn that off", "kube_proxy_mode: nftables"],
            ),
            (
                on,
                Some(Mode::Ipvs),
                Some(false),
                &["turn that on", "will not be upgraded"],
            ),
        ] {
            let lines = inventory(variables).disagreements(mode, &plugin("Calico", is_on));
            assert_eq!(lines.len(), words.len(), "{lines:?}");
            assert!(
                lines
                    .iter()
                    .zip(words)
                    .all(|(line, words)| line.contains(words)),
                "{lines:?}"
            );
        }
    }

    #[test]
    fn the_remedy_names_the_list_that_overrides_the_setting() {
        for removes in [true, false] {
            let own = json!({"kubeadm_init_phases_skip": ["addon/coredns"], "kube_proxy_remove": removes});
            let mut lacking = Lacking::default();
            inventory(own).check_removal(&Traits::default(), &mut lacking);
            assert!(
                lacking.findings.refusals[0]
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
    fn a_lean_inventory_means_ipvs() {
        let lean = inventory(json!({"kube_proxy_mode": null, "kube_config_dir": ""}));
        assert!(!lean.shows_kubespray());
        for (mode, refusals) in [(Mode::Ipvs, 0), (Mode::Nftables, 1)] {
            let mut lacking = Lacking::default();
            lean.check_switch(mode, &mut lacking);
            assert_eq!(lacking.findings.refusals.len(), refusals);
        }
    }

    #[test]
    fn the_inventory_must_keep_felix_where_it_is_moved_to() {
        let (own, extra) = (
            "calico_nftable_mode",
            "calico_node_extra_envs.FELIX_NFTABLESMODE",
        );
        for (variables, refusals, lines) in [
            (json!({}), 1, "calico_nftable_mode: Enabled"),
            (json!({own: "enabled"}), 0, ""),
            (json!({own: "Auto"}), 0, ""),
            (json!({own: "Enabled", extra: "Disabled"}), 1, ""),
        ] {
            let mut lacking = Lacking::default();
            inventory(variables).check_felix(Backend::Nftables, &mut lacking);
            let found = (
                lacking.findings.refusals.len(),
                crate::rollout::some_of(lacking.lines),
            );
            assert_eq!(found, (refusals, lines.into()));
        }
    }
}
