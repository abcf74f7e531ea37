//! What a rollout must know of the network plugin on a node.

use serde::{Deserialize, Serialize};

use super::probe::{AddressKind, Target};

/// Where kube-proxy tells load balancers that its node is healthy.
pub const HEALTHZ_PORT: u16 = 10256;

/// When the agent answers on a port that kube-proxy held as the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Takeover {
    /// Within seconds of kube-proxy's end.
    ByItself,
    AfterRestart,
    #[default]
    Never,
}

/// The default is for a plugin of which nothing is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traits {
    pub product: Option<String>,
    /// Whether it is set to replace kube-proxy. `None` where that cannot be read.
    pub is_on: Option<bool>,
    /// The restart that turns the replacement on breaks open connections to Services.
    pub restart_breaks_connections: bool,
    /// Of port 10256.
    pub healthz: Takeover,
    pub health_check_node_ports: Takeover,
}

impl Traits {
    pub fn name(&self) -> &str {
        self.product.as_deref().unwrap_or("the replacement")
    }

    pub fn takes_over_by_itself(&self, target: &Target) -> bool {
        let takeover = match target.address.port() {
            HEALTHZ_PORT => self.healthz,
            _ => self.health_check_node_ports,
        };
        target.kind == AddressKind::HealthCheck && takeover == Takeover::ByItself
    }

    /// See `cluster::plans::ipvs_guard`.
    pub fn serves_through_ipvs(&self) -> bool {
        self.name() == crate::network_plugins::KUBE_ROUTER.name && self.is_on == Some(true)
    }

    /// Whether the agent answers there only if it starts after kube-proxy has ended.
    pub fn needs_a_restart_for(&self, target: &Target) -> bool {
        target.kind == AddressKind::HealthCheck
            && (target.address.port() != HEALTHZ_PORT || self.healthz == Takeover::AfterRestart)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::operation::Operation;
    use crate::rollout::probe::choice;
    use crate::rollout::probe::{Origin, Outcome, Probe};
    use crate::rollout::run::{NodeSpec, Run};
    use crate::rollout::settings::{Given, Settings};
    use crate::rollout::verdict::{self, tests::alone, tests::result};

    fn health_probes(healthz: Takeover, node_port: u16) -> Vec<Probe> {
        let variables = json!({
            "unproxy_node_name": "node1",
            "unproxy_probe": [],
            "unproxy_probe_node_port": node_port,
        });
        let given = Given {
            variables: serde_json::from_value(variables).unwrap(),
            ..Given::default()
        };
        let run = Run {
            operation: Operation::Remove,
            ..Run::default()
        };
        let spec = NodeSpec {
            addresses: vec!["192.0.2.1".parse().unwrap()],
            plugin: Traits {
                healthz,
                ..Traits::default()
            },
            ..NodeSpec::default()
        };
        let probes = choice::all(&run, &spec, &Settings::read(&given, run.operation).unwrap());
        assert!(
            probes
                .iter()
                .all(|it| it.origin == Origin::Host && !it.tries_the_rules())
        );
        let restarts = probes
            .iter()
            .any(|it| spec.plugin.needs_a_restart_for(&it.target));
        assert_eq!(restarts, healthz == Takeover::AfterRestart);
        probes
    }

    #[test]
    fn a_silent_port_10256_fails_a_node_only_if_the_operator_asks() {
        for (healthz, node_port, told, fails) in [
            (Takeover::Never, 0, 0, 0),
            (Takeover::ByItself, 0, 1, 0),
            (Takeover::AfterRestart, 0, 1, 0),
            (Takeover::ByItself, HEALTHZ_PORT, 0, 1),
            (Takeover::Never, HEALTHZ_PORT, 0, 1),
        ] {
            let mut after = result("web", "");
            let silent = health_probes(healthz, node_port).into_iter();
            let error = || Some("refused".to_owned());
            after.probed.outcomes.extend(silent.map(|probe| Outcome {
                probe,
                error: error(),
            }));
            let found = verdict::judge(&[], alone(&after), verdict::Answer::Needed, |_| false);
            assert_eq!(
                (found.not_verified.len(), found.problems.len()),
                (told, fails),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_health_check_alone_verifies_no_node() {
        let mut after = result("", "");
        let answering = health_probes(Takeover::ByItself, 0).into_iter();
        after
            .probed
            .outcomes
            .extend(answering.map(|probe| Outcome { probe, error: None }));
        let found = verdict::judge(&[], alone(&after), verdict::Answer::Needed, |_| false);
        assert_eq!(found.problems, ["no probe verifies it"]);
    }
}
