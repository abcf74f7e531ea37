//! The settings that an operator asks to have merged into a KubeProxyConfiguration.

use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{ProxyConfig, keys};
use crate::yaml;

/// Mappings are merged key by key, and any other value replaces the old one. Null gives a setting
/// its default again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Overrides(Map<String, Value>);

impl Overrides {
    /// From a mapping, or from its YAML or JSON, which is what `-e NAME=VALUE` gives.
    pub fn new(given: Value) -> Result<Self> {
        match given {
            Value::Null => Ok(Self::default()),
            Value::Object(settings) => Ok(Self(settings)),
            Value::String(text) if text.trim().is_empty() => Ok(Self::default()),
            Value::String(text) => Self::new(yaml::parse(&text)?),
            _ => bail!("it is not a mapping"),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.settings().is_empty()
    }

    /// Each value, with the keys that lead to it.
    pub fn settings(&self) -> Vec<(Vec<&str>, &Value)> {
        fn of(map: &Map<String, Value>) -> Vec<(Vec<&str>, &Value)> {
            let mut found = Vec::new();
            for (key, value) in map {
                let inner = value.as_object().map_or(vec![(Vec::new(), value)], of);
                let with_key = |(path, value): (Vec<_>, _)| ([vec![&**key], path].concat(), value);
                found.extend(inner.into_iter().map(with_key));
            }
            found
        }
        of(&self.0)
    }

    pub fn sets(&self, section: &str, key: &str) -> bool {
        self.0.get(section).is_some_and(|it| it.get(key).is_some())
    }

    pub fn are_in(&self, config: &ProxyConfig) -> bool {
        let mut settings = self.settings().into_iter();
        settings.all(|(path, value)| at(&config.document, &path) == value)
    }

    /// Those that would give `config` its present values back, once these have changed it.
    pub fn undoing(&self, config: &ProxyConfig) -> Self {
        let mut former = json!({});
        for (path, value) in self.settings() {
            let present = at(&config.document, &path);
            if present != value {
                *path
                    .iter()
                    .fold(&mut former, |parent, key| &mut parent[*key]) = present.clone();
            }
        }
        Self::new(former).expect("it is a mapping")
    }

    pub fn merge_into(&self, document: &mut Value) {
        for (path, value) in self.settings() {
            if at(document, &path) == value {
                continue;
            }
            let (key, sections) = path.split_last().expect("a setting has a key");
            let mut section = &mut *document;
            for name in sections {
                section = &mut section[name];
                if !section.is_object() {
                    *section = json!({});
                }
            }
            match section.as_object_mut() {
                // kube-proxy reads a feature gate that is null as one that is off.
                Some(gates) if value.is_null() && sections == ["featureGates"] => {
                    gates.remove(*key);
                }
                _ => section[key] = value.clone(),
            }
        }
    }

    /// What kube-proxy 1.`minor` would ignore or fail on. kubeadm writes every key of its release,
    /// so one that `config` has is known, even if it is newer than this program.
    pub fn problems(&self, config: &ProxyConfig, minor: u32) -> Vec<String> {
        let problem = |(path, value): (Vec<&str>, &Value)| {
            let found = path
                .iter()
                .try_fold(&config.document, |it, key| it.get(key));
            keys::problem(&path, value, found, minor)
        };
        self.settings().into_iter().filter_map(problem).collect()
    }
}

fn at<'a>(document: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(document, |parent, key| &parent[key])
}

impl fmt::Display for Overrides {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let settings = self.settings().into_iter();
        let lines = settings.map(|(path, value)| format!("{}: {value}", path.join(".")));
        out.write_str(&lines.collect::<Vec<_>>().join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config() -> ProxyConfig {
        let text = "kind: KubeProxyConfiguration
ipvs: {strictARP: false, excludeCIDRs: [192.0.2.0/24], scheduler: sh}
featureGates: {Old: true}
nodePortAddresses: null
future: {knob: 0}";
        ProxyConfig::parse(text).unwrap()
    }

    fn overrides(text: &str) -> Overrides {
        Overrides::new(text.into()).unwrap()
    }

    #[test]
    fn mappings_are_merged_and_other_values_replaced() {
        let asked = overrides(
            "ipvs: {excludeCIDRs: [10.0.0.0/8], scheduler: null}
conntrack: {tcpBeLiberal: true}
nftables: {masqueradeBit: null}
featureGates: {Old: null, New: true}",
        );
        assert!(!asked.are_in(&config()));
        let mut document = config().document;
        asked.merge_into(&mut document);
        let wanted = json!({
            "kind": "KubeProxyConfiguration",
            "ipvs": {"strictARP": false, "excludeCIDRs": ["10.0.0.0/8"], "scheduler": null},
            "conntrack": {"tcpBeLiberal": true},
            "featureGates": {"New": true},
            "nodePortAddresses": null,
            "future": {"knob": 0},
        });
        assert_eq!(document, wanted);
        assert!(asked.are_in(&document.try_into().unwrap()));
    }

    #[test]
    fn the_table_of_keys_takes_what_kubeadm_writes() {
        let backup =
            yaml::parse(include_str!("../../tests/fixtures/cluster/backup-1.yml")).unwrap();
        let objects = yaml::parse(backup["data"]["objects.json"].as_str().unwrap()).unwrap();
        let written = ProxyConfig::in_config_map(&objects["items"][2]).unwrap();
        let mut problems = Overrides::new(written.document)
            .unwrap()
            .problems(&config(), 34);
        // These are known only from a cluster's own config.
        problems.retain(|it| !it.contains("\"winkernel.") && !it.contains("\"logging.options."));
        assert_eq!(
            problems.len(),
            ["apiVersion", "kind", "mode"].len(),
            "{problems:?}"
        );
    }

    #[test]
    fn what_kube_proxy_would_ignore_or_fail_on_is_named() {
        for (text, minor, words) in [
            (
                "ipvs: {strictArp: true}",
                34,
                "the nearest is ipvs.strictARP",
            ),
            ("ipvs.strictARP: true", 34, "as nested mappings"),
            ("ipvs: true", 34, "ipvs must be a mapping"),
            ("ipvs: {strictARP: 'true'}", 34, "must be true or false"),
            ("ipvs: {strictARP: {a: 1}}", 34, "has no setting"),
            (
                "conntrack: {tcpBeLiberal: true}",
                28,
                "came with kube-proxy 1.29",
            ),
            ("conntrack: {min: 1.5}", 34, "must be a whole number"),
            ("iptables: {syncPeriod: 30}", 34, "such as 30s"),
            ("iptables: {syncPeriod: 1 day}", 34, "such as 30s"),
            ("nodePortAddresses: 10.0.0.0/8", 34, "must be a list"),
            (
                "ipvs: {excludeCIDRs: [10.0.0.1]}",
                34,
                "must be a list of ranges",
            ),
            ("featureGates: {New: 1}", 34, "must be true or false"),
            ("mode: ipvs", 34, "unproxy_mode"),
            ("kind: Other", 34, "cannot be changed"),
        ] {
            let found = overrides(text).problems(&config(), minor);
            assert!(
                found.len() == 1 && found[0].contains(words),
                "{text}: {found:?}"
            );
        }
        let good = "conntrack: {tcpBeLiberal: true, tcpEstablishedTimeout: 1h30.5m, min: null}
nodePortAddresses: [primary, 'fd00::/8']
logging: {verbosity: 4}
featureGates: {New: false}
future: {knob: 3}";
        assert_eq!(overrides(good).problems(&config(), 34), [""; 0]);
        assert!(Overrides::new(json!(["a"])).is_err());
    }
}
