//! The values with which kube-proxy does not start, although each has the right type.
//!
//! `tests/fixtures/proxy-config-values.yml` holds these rules to what the real program does.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use jiff::SignedDuration;

use super::ProxyConfig;
use crate::ownership::Mode;

/// Those that Linux has. kube-proxy tries its own when it starts.
const SCHEDULERS: [&str; 14] = [
    "rr", "wrr", "lc", "wlc", "lblc", "lblcr", "dh", "sh", "sed", "nq", "fo", "ovf", "mh", "twos",
];

/// What would keep kube-proxy 1.`minor` from starting with `wanted`. It has started with `present`,
/// so whatever seems wrong with that is not.
pub fn new_problems(present: &ProxyConfig, wanted: &ProxyConfig, minor: u32) -> Vec<String> {
    let harmless = problems(present, minor);
    let mut found = problems(wanted, minor);
    found.retain(|it| !harmless.contains(it));
    found
}

fn problems(config: &ProxyConfig, minor: u32) -> Vec<String> {
    let mut rules = Rules {
        config,
        problems: Vec::new(),
    };
    let mode = config.mode_in(minor);
    rules.numbers(mode);
    rules.sync_periods(mode);
    rules.addresses();
    rules.node_port_addresses(minor);
    rules.local_traffic(minor);
    rules.one_of("logging.format", &["text", "json"]);
    if mode == Mode::Ipvs {
        rules.one_of("ipvs.scheduler", &SCHEDULERS);
    }
    if minor > 0 {
        rules.one_of(
            "showHiddenMetricsForVersion",
            &[&format!("1.{}", minor - 1)],
        );
    }
    rules.problems
}

struct Rules<'a> {
    config: &'a ProxyConfig,
    problems: Vec<String>,
}

impl<'a> Rules<'a> {
    fn numbers(&mut self, mode: Mode) {
        self.within("iptables.masqueradeBit", 0..=31);
        if mode == Mode::Nftables {
            self.within("nftables.masqueradeBit", 0..=31);
        }
        self.within("oomScoreAdj", -1000..=1000);
        for name in [
            "clientConnection.burst",
            "conntrack.maxPerCore",
            "conntrack.min",
            "logging.verbosity",
        ] {
            self.within(name, 0..=i32::MAX.into());
        }
    }

    fn sync_periods(&mut self, mode: Mode) {
        let (least, most) = (
            format!("{mode}.minSyncPeriod"),
            format!("{mode}.syncPeriod"),
        );
        let period = |name: &str, default_seconds| {
            let given = self.text(name).and_then(|text| text.parse().ok());
            let given = given.filter(|period: &SignedDuration| !period.is_zero());
            given.unwrap_or(SignedDuration::from_secs(default_seconds))
        };
        let (shortest, longest) = (period(&least, 1), period(&most, 30));
        if shortest > longest {
            self.problems.push(format!(
                "{least} ({shortest:#}) must not be longer than {most} ({longest:#})"
            ));
        }
    }

    fn addresses(&mut self) {
        self.text_fits("bindAddress", "an IP address", |text| {
            text.parse::<IpAddr>().is_ok()
        });
        for name in ["healthzBindAddress", "metricsBindAddress"] {
            self.text_fits(name, "an IP address and port", |text| {
                let with_port = text.parse::<SocketAddr>();
                with_port.is_ok_and(|address| address.port() != 0) || text.parse::<IpAddr>().is_ok()
            });
        }
    }

    fn node_port_addresses(&mut self, minor: u32) {
        let listed = self.config.node_port_addresses();
        let mut seen = BTreeSet::new();
        for word in listed.iter().filter(|it| it.parse::<IpNet>().is_err()) {
            let since = if *word == "primary" { 31 } else { 37 };
            let problem = if minor < since {
                format!("came with kube-proxy 1.{since}, so give ranges such as 0.0.0.0/0")
            } else if minor < 37 && listed.len() > 1 {
                "must stand alone before kube-proxy 1.37".into()
            } else if !seen.insert(word) {
                "is there twice".into()
            } else {
                continue;
            };
            self.problems
                .push(format!("{word} in nodePortAddresses {problem}"));
        }
    }

    fn local_traffic(&mut self, minor: u32) {
        let one_of_each = "a range, or one of each IP family with a comma between them";
        self.text_fits("clusterCIDR", one_of_each, |text| {
            let ranges: Result<Vec<IpNet>, _> = text.split(',').map(str::parse).collect();
            match ranges.as_deref() {
                Ok([_]) => true,
                Ok([first, second]) => first.addr().is_ipv4() != second.addr().is_ipv4(),
                _ => false,
            }
        });
        let modes = [
            "ClusterCIDR",
            "NodeCIDR",
            "BridgeInterface",
            "InterfaceNamePrefix",
        ];
        self.one_of("detectLocalMode", &modes[..if minor < 24 { 2 } else { 4 }]);
        let needed = match self.text("detectLocalMode") {
            Some("BridgeInterface") => "detectLocal.bridgeInterface",
            Some("InterfaceNamePrefix") => "detectLocal.interfaceNamePrefix",
            _ => return,
        };
        if self.text(needed).is_none() {
            self.problems
                .push(format!("{needed} must be set for this detectLocalMode"));
        }
    }

    fn within(&mut self, name: &str, range: RangeInclusive<i64>) {
        let number = self.config.setting(&pointer(name)).as_i64();
        if let Some(number) = number.filter(|it| !range.contains(it)) {
            let (least, most) = range.into_inner();
            self.problems.push(format!(
                "{name} must be from {least} to {most}, not {number}"
            ));
        }
    }

    fn one_of(&mut self, name: &str, choices: &[&str]) {
        self.text_fits(name, &choices.join(" or "), |it| choices.contains(&it));
    }

    fn text_fits(&mut self, name: &str, wanted: &str, fits: impl Fn(&str) -> bool) {
        if let Some(text) = self.text(name).filter(|it| !fits(it)) {
            self.problems
                .push(format!("{name} must be {wanted}, not {text:?}"));
        }
    }

    /// `None` for the default, which kubeadm writes as empty text.
    fn text(&self, name: &str) -> Option<&'a str> {
        let text = self.config.setting(&pointer(name)).as_str();
        text.filter(|it| !it.is_empty())
    }
}

fn pointer(name: &str) -> String {
    format!("/{}", name.replace('.', "/"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn config(settings: &Value) -> ProxyConfig {
        settings.clone().try_into().unwrap()
    }

    #[test]
    fn a_value_is_refused_exactly_if_kube_proxy_does_not_start_with_it() {
        let cases = include_str!("../../tests/fixtures/proxy-config-values.yml");
        let cases = crate::yaml::parse(cases).unwrap();
        for (verdict, count) in [("accepted", 0), ("rejected", 1)] {
            for settings in cases[verdict].as_array().unwrap() {
                let found = problems(&config(settings), 34);
                assert_eq!(found.len(), count, "{settings}: {found:?}");
            }
        }
    }

    #[test]
    fn the_words_for_node_ports_depend_on_the_release() {
        for (words, minor, count) in [
            (json!(["primary"]), 30, 1),
            (json!(["primary", "localhost", "10.0.0.0/8"]), 37, 0),
            (json!(["all", "all"]), 37, 1),
        ] {
            let found = problems(&config(&json!({"nodePortAddresses": words})), minor);
            assert_eq!(found.len(), count, "{words}: {found:?}");
        }
    }

    #[test]
    fn only_what_the_change_brings_into_force_counts() {
        let present = config(&json!({"bindAddress": "010.0.0.1", "ipvs": {"scheduler": "best"}}));
        let switched = |mode| new_problems(&present, &present.clone().with_mode(mode), 34);
        assert_eq!(switched(Mode::Nftables), [""; 0]);
        assert!(matches!(&switched(Mode::Ipvs)[..], [it] if it.starts_with("ipvs.scheduler must")));
    }
}
