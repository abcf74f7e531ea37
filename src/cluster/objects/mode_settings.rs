//! Each mode reads its own section of kube-proxy's config, so a switch must bring the settings along.

use anyhow::Result;
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{Object, yaml};
use crate::ownership::Mode;
use crate::proxy_config::{KEY, Overrides, ProxyConfig, validation};
use crate::rollout::check::{Check, Findings};

const SETTINGS: [&str; 4] = [
    "masqueradeAll",
    "masqueradeBit",
    "syncPeriod",
    "minSyncPeriod",
];

/// A value that the operator set for the old mode, where the new mode has its default.
#[derive(Clone, Debug, PartialEq)]
pub struct Carried {
    pub section: &'static str,
    key: &'static str,
    value: Value,
}

impl std::fmt::Display for Carried {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let text = self
            .value
            .as_str()
            .map_or(self.value.to_string(), Into::into);
        write!(out, "{}.{}: {text}", self.section, self.key)
    }
}

fn section(mode: Mode, key: &str) -> &'static str {
    match mode {
        Mode::Ipvs if key.starts_with("masquerade") => "iptables",
        _ => mode.name(),
    }
}

/// In a form that compares. `None` for the default, which kubeadm writes as null or `0s`.
fn chosen(key: &str, value: &Value) -> Option<Value> {
    let duration = value
        .as_str()
        .and_then(|it| it.parse::<SignedDuration>().ok());
    let value = duration.map_or(value.clone(), |it| json!(it.as_millis() as i64));
    let defaults = match key {
        "masqueradeAll" => [json!(false), Value::Null],
        "masqueradeBit" => [json!(14), Value::Null],
        "syncPeriod" => [json!(0), json!(30_000)],
        _ => [json!(0), json!(1000)],
    };
    (!value.is_null() && !defaults.contains(&value)).then_some(value)
}

/// `config` has the overrides in it. What they set for the new mode is the last word.
pub fn carry(
    config: &ProxyConfig,
    from: Mode,
    to: Mode,
    overrides: &Overrides,
    findings: &mut Findings,
) -> Vec<Carried> {
    let mut carried = Vec::new();
    for key in SETTINGS {
        let [old, new] = [from, to].map(|mode| Carried {
            section: section(mode, key),
            key,
            value: config
                .setting(&format!("/{}/{key}", section(mode, key)))
                .clone(),
        });
        match (chosen(key, &old.value), chosen(key, &new.value)) {
            (before, after) if before == after || overrides.sets(new.section, key) => {}
            (Some(_), None) => carried.push(Carried { value: old.value, ..new }),
            (Some(_), Some(_)) => findings.refuse(
                Check::ModeSettings,
                format!("kube-proxy's ConfigMap has {old} but {new}, and {to} mode reads only the second"),
                format!("Set {}.{key} in unproxy_proxy_config to the value that you want", new.section),
            ),
            // Pods would see other source addresses, and their NetworkPolicies go by those.
            (None, _) if key.starts_with("masquerade") => findings.refuse(
                Check::ModeSettings,
                format!("{new} in kube-proxy's ConfigMap would take effect in {to} mode; {from} mode has the default"),
                format!("Set {}.{key} in unproxy_proxy_config to the value that you want", new.section),
            ),
            (None, _) => findings.warn(format!(
                "{new} in kube-proxy's ConfigMap takes effect in {to} mode; {from} mode has the default"
            )),
        }
    }
    check_scheduler(config, from, to, findings);
    carried
}

/// The other modes pick an endpoint at random, which round robin is much like.
fn check_scheduler(config: &ProxyConfig, from: Mode, to: Mode, findings: &mut Findings) {
    match (config.setting("/ipvs/scheduler").text(""), from, to) {
        _ if from == to => {}
        ("" | "rr", ..) => {}
        (name @ ("sh" | "mh"), Mode::Ipvs, _) => findings.refuse(
            Check::ModeSettings,
            format!("ipvs.scheduler is {name}, which keeps each client on one endpoint, but {to} mode picks one at random"),
            "Give the Services that rely on that sessionAffinity: ClientIP. Then set ipvs.scheduler \
             to rr in unproxy_proxy_config",
        ),
        (name, Mode::Ipvs, _) => findings.warn(format!(
            "ipvs.scheduler is {name}, but {to} mode picks an endpoint at random"
        )),
        (name, _, Mode::Ipvs) => findings.warn(format!(
            "ipvs.scheduler: {name} in kube-proxy's ConfigMap takes effect in ipvs mode; {from} \
             mode picks an endpoint at random"
        )),
        _ => {}
    }
}

/// From `Overrides::problems`. Whether there were any.
pub fn refuse_overrides(problems: Vec<String>, findings: &mut Findings) -> bool {
    if !problems.is_empty() {
        let problem = format!("unproxy_proxy_config: {}", problems.join("; "));
        findings.refuse(Check::Settings, problem, "Correct it");
    }
    !problems.is_empty()
}

pub fn check_values(
    present: &ProxyConfig,
    wanted: &ProxyConfig,
    minor: u32,
    findings: &mut Findings,
) {
    for problem in validation::new_problems(present, wanted, minor) {
        let problem = format!("kube-proxy would not start, since {problem}");
        findings.refuse(
            Check::Settings,
            problem,
            "Correct it in unproxy_proxy_config",
        );
    }
}

/// What `write` writes, for `--diff`.
pub fn describe(mode: Mode, carried: &[Carried], overrides: &Overrides) -> String {
    let mut lines = vec![format!("mode: {mode}")];
    lines.extend(carried.iter().map(ToString::to_string));
    lines.extend((!overrides.is_empty()).then(|| overrides.to_string()));
    lines.join("; ")
}

/// Only the top-level keys that change are written anew.
pub fn write(
    config_map: &mut Value,
    mode: Mode,
    carried: &[Carried],
    overrides: &Overrides,
) -> Result<()> {
    let mut text = config_map["data"][KEY].text("").to_owned();
    let before = crate::yaml::parse(&text)?;
    let mut after = before.clone();
    after["mode"] = mode.name().into();
    overrides.merge_into(&mut after);
    for setting in carried {
        let nested = json!({setting.section: {setting.key: setting.value}});
        Overrides::new(nested)?.merge_into(&mut after);
    }
    for (key, value) in after
        .entries("")
        .filter(|(key, value)| before[key] != **value)
    {
        text = yaml::set(&text, key, value.clone())?;
    }
    config_map["data"][KEY] = text.into();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Mode::{Iptables, Ipvs, Nftables};

    #[test]
    fn what_the_operator_set_comes_along_unless_it_conflicts() {
        for (from, to, sections, wanted, refusals, warnings) in [
            (
                Iptables,
                Nftables,
                "iptables: {syncPeriod: 0s, masqueradeBit: null}\nnftables: {syncPeriod: 30s, masqueradeBit: 14}",
                "",
                0,
                0,
            ),
            (
                Iptables,
                Nftables,
                "iptables: {masqueradeAll: true, masqueradeBit: 0}",
                "nftables.masqueradeAll: true, nftables.masqueradeBit: 0",
                0,
                0,
            ),
            (
                Ipvs,
                Nftables,
                "iptables: {masqueradeBit: 3, syncPeriod: 9s}\nipvs: {syncPeriod: 1m}",
                "nftables.masqueradeBit: 3, nftables.syncPeriod: 1m",
                0,
                0,
            ),
            (
                Nftables,
                Ipvs,
                "nftables: {masqueradeAll: true, minSyncPeriod: 500ms}",
                "iptables.masqueradeAll: true, ipvs.minSyncPeriod: 500ms",
                0,
                0,
            ),
            (
                Iptables,
                Ipvs,
                "iptables: {masqueradeAll: true, syncPeriod: 60s}\nipvs: {syncPeriod: 1m0s}",
                "",
                0,
                0,
            ),
            (
                Iptables,
                Nftables,
                "iptables: {masqueradeBit: 3}\nnftables: {masqueradeBit: 4}",
                "",
                1,
                0,
            ),
            (
                Iptables,
                Nftables,
                "nftables: {masqueradeAll: true}",
                "",
                1,
                0,
            ),
            (Iptables, Nftables, "nftables: {syncPeriod: 1m}", "", 0, 1),
            (Ipvs, Nftables, "ipvs: {scheduler: sh}", "", 1, 0),
            (Ipvs, Nftables, "ipvs: {scheduler: lc}", "", 0, 1),
            (Ipvs, Nftables, "ipvs: {scheduler: rr}", "", 0, 0),
            (Iptables, Ipvs, "ipvs: {scheduler: lc}", "", 0, 1),
            (Iptables, Nftables, "ipvs: {scheduler: lc}", "", 0, 0),
        ] {
            let text = format!("kind: KubeProxyConfiguration\n{sections}\n");
            let mut config_map = json!({"data": {KEY: text}});
            let mut findings = Findings::default();
            let none = Overrides::default();
            let carried = carry(
                &ProxyConfig::parse(&text).unwrap(),
                from,
                to,
                &none,
                &mut findings,
            );
            assert_eq!(crate::rollout::some_of(&carried), wanted);
            assert_eq!(
                (findings.refusals.len(), findings.warnings.len()),
                (refusals, warnings),
                "{sections}"
            );

            write(&mut config_map, to, &carried, &none).unwrap();
            let written = ProxyConfig::in_config_map(&config_map).unwrap();
            assert_eq!(written.named_mode, Some(to));
            assert_eq!(carry(&written, from, to, &none, &mut findings), []);
        }
    }
}
