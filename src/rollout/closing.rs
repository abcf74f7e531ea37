//! What the cluster had before a run, and the command that goes back to it.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::operation::Operation;
use crate::ownership::Mode;
use crate::proxy_config::Overrides;

const PLAYBOOK: &str = "ansible-playbook unproxy.kube.";

/// kube-proxy as the run found it. This is a part of the report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Before {
    /// The mode that it was set to, or that its backup has.
    pub mode: Option<Mode>,
    pub removed: Removed,
    /// The new mode of a switch that was under way.
    pub switching_to: Option<Mode>,
    /// The former values of the settings that the run changes.
    pub proxy_config: Overrides,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Removed {
    #[default]
    Nowhere,
    Partly,
    Everywhere,
}

/// How a run that has changed something leaves the cluster.
pub struct After<'a> {
    pub operation: Operation,
    pub mode: Option<Mode>,
    /// kube-proxy's objects, or a backup of them, are there.
    pub can_restore: bool,
    /// Kubespray's inventory must then go back too.
    pub has_kubespray: bool,
    /// Those of the run's hosts that kube-proxy was off.
    pub hosts_without: Vec<&'a str>,
}

pub struct Retrospect {
    /// To follow "kube-proxy was".
    pub former: String,
    pub way_back: String,
}

/// `None` where the run has not changed what kube-proxy is, as when it only purged.
pub fn retrospect(before: &Before, after: &After) -> Option<Retrospect> {
    let (former, way_back) = match (after.operation, before.removed) {
        (Operation::Switch, _) => return of_a_switch(before, after),
        (Operation::Remove, Removed::Nowhere | Removed::Partly) => {
            let mode = before
                .mode
                .map_or("running".into(), |it| format!("in {it} mode"));
            let former = match before.removed {
                Removed::Partly => format!("{mode} on some of the nodes"),
                _ => mode,
            };
            let way_back = match after.can_restore {
                true => format!("To go back: {PLAYBOOK}restore"),
                false => "There is no backup. To go back, install it anew: \
                          kubeadm init phase addon kube-proxy --config YOUR_KUBEADM_CONFIG"
                    .into(),
            };
            (former, way_back)
        }
        (Operation::Restore, Removed::Everywhere) => (
            "out of the cluster".into(),
            format!("To go back: {PLAYBOOK}remove"),
        ),
        (Operation::Restore, Removed::Partly) if !after.hosts_without.is_empty() => (
            "removed from some of the nodes".into(),
            format!(
                "To go back: {PLAYBOOK}remove --limit {}",
                after.hosts_without.join(",")
            ),
        ),
        _ => return None,
    };
    Some(Retrospect { former, way_back })
}

fn of_a_switch(before: &Before, after: &After) -> Option<Retrospect> {
    let (old, has_settings) = (before.mode?, !before.proxy_config.is_empty());
    let (former, mode) = match before.switching_to.filter(|it| *it != old) {
        _ if has_settings => (format!("in {old} mode, with {}", before.proxy_config), old),
        Some(new) if after.mode == Some(old) => (format!("on its way to {new} mode"), new),
        _ if after.mode != Some(old) => (format!("in {old} mode"), old),
        _ => return None,
    };
    let mut command = format!("{PLAYBOOK}switch_mode -e unproxy_mode={mode}");
    if has_settings {
        let settings = json!({"unproxy_proxy_config": before.proxy_config}).to_string();
        command += &format!(" -e '{}'", settings.replace('\'', r"'\''"));
    }
    let way_back = match after.has_kubespray {
        true if has_settings => {
            format!("To go back, undo the inventory's changes, and run: {command}")
        }
        true => {
            format!("To go back, set kube_proxy_mode: {mode} in the inventory, and run: {command}")
        }
        false => format!("To go back: {command}"),
    };
    Some(Retrospect { former, way_back })
}

#[cfg(test)]
mod tests {
    use super::*;
    use Mode::{Iptables, Ipvs, Nftables};

    fn was(mode: Mode, removed: Removed) -> Before {
        Before {
            mode: Some(mode),
            removed,
            ..Before::default()
        }
    }

    fn after(operation: Operation, mode: Option<Mode>) -> After<'static> {
        After {
            operation,
            mode,
            can_restore: true,
            has_kubespray: false,
            hosts_without: vec!["a", "b"],
        }
    }

    fn said(before: &Before, after: &After) -> Option<String> {
        retrospect(before, after).map(|it| format!("{}. {}", it.former, it.way_back))
    }

    #[test]
    fn a_switch_goes_back_to_the_mode_that_it_left() {
        let (mut before, mut now) = (
            was(Ipvs, Removed::Nowhere),
            after(Operation::Switch, Some(Nftables)),
        );
        assert_eq!(
            said(&before, &now).unwrap(),
            "in ipvs mode. To go back: ansible-playbook unproxy.kube.switch_mode -e unproxy_mode=ipvs"
        );
        now.has_kubespray = true;
        assert!(
            said(&before, &now)
                .unwrap()
                .contains("set kube_proxy_mode: ipvs in the inventory")
        );
        now.mode = Some(Ipvs);
        assert_eq!(said(&before, &now), None);
        before.switching_to = Some(Nftables);
        assert!(
            said(&before, &now)
                .unwrap()
                .ends_with("unproxy_mode=nftables")
        );
    }

    #[test]
    fn former_settings_are_one_word_for_the_shell() {
        let mut before = was(Iptables, Removed::Nowhere);
        before.proxy_config = Overrides::new(json!({"a": {"b": null, "c": "it's"}})).unwrap();
        let line = said(&before, &after(Operation::Switch, Some(Iptables))).unwrap();
        let word = r#"'{"unproxy_proxy_config":{"a":{"b":null,"c":"it'\''s"}}}'"#;
        assert!(line.ends_with(word), "{line}");
    }

    #[test]
    fn no_restore_is_offered_without_a_backup() {
        let (before, mut now) = (was(Ipvs, Removed::Nowhere), after(Operation::Remove, None));
        assert!(
            said(&before, &now)
                .unwrap()
                .ends_with("unproxy.kube.restore")
        );
        now.can_restore = false;
        assert!(!said(&before, &now).unwrap().contains("restore"));
        assert_eq!(said(&was(Ipvs, Removed::Everywhere), &now), None);
    }

    #[test]
    fn a_restore_is_undone_only_where_kube_proxy_was_off() {
        let way_back = |removed| said(&was(Ipvs, removed), &after(Operation::Restore, Some(Ipvs)));
        assert!(way_back(Removed::Everywhere).unwrap().ends_with(".remove"));
        assert!(
            way_back(Removed::Partly)
                .unwrap()
                .ends_with(".remove --limit a,b")
        );
        assert_eq!(way_back(Removed::Nowhere), None);
    }
}
