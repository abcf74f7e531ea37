//! Which backend Felix writes its rules with on each node, and where that is set.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{FELIX, INSTALLATION, PRODUCT, felix_kind, local, setting, stored_for, uses_etcd};
use crate::cluster::checks::replacement::{Agent, agents};
use crate::cluster::checks::{Check, Findings, owner, some_of};
use crate::cluster::objects::felix::{self, FIELD, VARIABLE};
use crate::cluster::objects::{DAEMON_SET, NAMESPACE, Node, Object, pod_spec};
use crate::cluster::snapshot::Snapshot;
use crate::network_plugins::felix::{Backend, Place, Signs};
use crate::ownership::Mode;

/// Before it, Calico calls its nftables data plane a preview.
const SUPPORTS_NFTABLES: (u32, u32) = (3, 31);
const FOLLOWS_BY_DEFAULT: (u32, u32) = (3, 32);

pub struct Felix {
    pub choice: Choice,
    /// `None` where other rules come before Felix's, and pass packets that it never sees.
    pub signs: Option<Signs>,
}

impl Felix {
    /// Whether a switch that makes or deletes kube-proxy's nftables table takes it to that backend.
    pub fn moves(&self, to: Backend, may_edit: bool) -> bool {
        match &self.choice {
            Choice::KubeProxys => true,
            Choice::Fixed { backend, place, .. } => may_edit && place.is_ok() && *backend != to,
        }
    }
}

/// For the move of a Felix that has no `signs`.
pub fn refuse_appended_rules(findings: &mut Findings) {
    findings.refuse(
        Check::AcceptRules,
        "Calico's chainInsertMode is Append, so network policies would lapse for a moment as Felix \
         changes its backend, and nftables has no such order of rules",
        "Set it to Insert, or have Felix stay where it is: give nftablesMode a fixed value, and \
         set unproxy_move_felix to false",
    );
}

pub enum Choice {
    /// `Auto`.
    KubeProxys,
    Fixed {
        backend: Backend,
        /// What it had when an unfinished move began there.
        before: Option<Backend>,
        /// The error says how its owner moves it to the other backend.
        place: Result<Place, String>,
    },
}

/// By the Node's name. It lacks the nodes where that cannot be read, and those with eBPF.
pub fn read(cluster: &Snapshot) -> BTreeMap<String, Felix> {
    let mut found = BTreeMap::new();
    for agent in agents(cluster).filter(|agent| agent.is(&PRODUCT)) {
        for node in agent.nodes().filter(|node| !agent.is_on(node)) {
            let signs = signs(&agent, &stored_for(&agent, node));
            let felix = choice(&agent, node).map(|choice| Felix { choice, signs });
            found.extend(felix.map(|felix| (node.name().to_owned(), felix)));
        }
    }
    found
}

/// For a change that makes or deletes kube-proxy's nftables table, on the nodes where no run
/// `sees_to` Felix. `to` is `None` for a removal.
pub fn advise(
    cluster: &Snapshot,
    to: Option<Mode>,
    sees_to: impl Fn(&str, &Felix) -> bool,
    findings: &mut Findings,
) {
    let (wanted, mut nodes_by_advice) = (Backend::of(to), BTreeMap::<_, Vec<_>>::new());
    for (node, felix) in read(cluster) {
        let advice = match &felix.choice {
            _ if sees_to(&node, &felix) => continue,
            Choice::KubeProxys => format!(
                "Auto, so Felix restarts within 15 s of each node's change, and moves its rules \
                 from {} to {}. Network policies can lapse for a moment as it does, unless one \
                 of the playbooks makes the change",
                other(wanted).name(),
                wanted.name()
            ),
            Choice::Fixed { backend, .. } if *backend == wanted || to.is_none() => continue,
            Choice::Fixed { backend, place, .. } => format!(
                "{}, so Felix stays on {}. Calico asks for the same backend as kube-proxy's. {}",
                backend.value(),
                backend.name(),
                place.as_ref().err().map_or(
                    "The playbook switch_mode moves it, unless unproxy_move_felix is false",
                    String::as_str
                )
            ),
        };
        nodes_by_advice.entry(advice).or_default().push(node);
    }
    for (advice, nodes) in nodes_by_advice {
        let nodes = some_of(nodes);
        findings.warn(format!("on {nodes}, Calico's nftablesMode is {advice}."));
    }
}

fn choice(agent: &Agent, node: &Node) -> Option<Choice> {
    let is_local = local(agent, FIELD).ok()?.is_some();
    if !is_local && (agent.cluster.forbidden.contains(&FELIX) || uses_etcd(agent)) {
        return None;
    }
    let stored = stored_for(agent, node);
    let given = setting(agent, &stored, FIELD).ok()?.unwrap_or_default();
    // During a move, a pod may be behind its DaemonSet, or ahead of it.
    let in_pod = agent.any_pod(node).and_then(|pod| pod.spec.felix_backend);
    let backend = match (in_pod.or(Backend::set_by(&given.value)), &*given.value) {
        (Some(backend), _) => backend,
        (None, "") if agent.is_before(FOLLOWS_BY_DEFAULT) => Backend::Iptables,
        (None, _) => return Some(Choice::KubeProxys),
    };
    let own = felix_kind(agent).named(&felix::name_for(node.name()));
    let edited = [Some(agent.daemon_set), agent.cluster.get(&own)];
    let before = edited.into_iter().flatten().find_map(felix::before);
    Some(Choice::Fixed {
        backend,
        before: before.map(|it| it.backend),
        place: place(agent, &stored, other(backend)),
    })
}

fn place(agent: &Agent, stored: &[&Value], to: Backend) -> Result<Place, String> {
    let (daemon_set, value) = (agent.daemon_set, to.value());
    let is_variable =
        felix::variable_in(pod_spec::template(daemon_set)).is_some_and(|it| !it.is_empty());
    let is_annotated = |configuration: &&Value| {
        let mut names = configuration
            .entries("/metadata/annotations")
            .map(|it| it.0);
        names.any(|name| name.eq_ignore_ascii_case("config.projectcalico.org/nftablesMode"))
    };
    let edited = if is_variable { &[daemon_set] } else { stored };
    let claim = edited.iter().find_map(|object| owner::claim_on(object));
    if agent.cluster.get(&INSTALLATION.named("default")).is_some() {
        let plane = if to == Backend::Nftables {
            "Nftables"
        } else {
            "Iptables"
        };
        Err(format!(
            "Tigera's operator owns that setting, so after the switch, run: kubectl patch \
             installation default --type=merge -p \
             '{{\"spec\":{{\"calicoNetwork\":{{\"linuxDataplane\":\"{plane}\"}}}}}}'"
        ))
    } else if to == Backend::Nftables && agent.is_before(SUPPORTS_NFTABLES) {
        Err("Upgrade Calico to 3.31 or later, and run switch_mode again".into())
    } else if let Some(claim) = claim {
        Err(format!(
            "The run leaves that alone, since {claim}. After the switch, set it to {value} there"
        ))
    } else if is_variable && daemon_set.namespace() == NAMESPACE {
        Ok(Place::Variable {
            daemon_set: daemon_set.name().into(),
        })
    } else if local(agent, FIELD).is_ok_and(|it| it.is_some()) {
        Err(format!(
            "After the switch, set {VARIABLE} or NFTablesMode to {value} where {} takes it from",
            DAEMON_SET.of(daemon_set)
        ))
    } else if stored.iter().any(is_annotated) {
        Err(format!(
            "After the switch, set it to {value} in its FelixConfiguration's annotation"
        ))
    } else {
        Ok(Place::Configuration {
            api_version: felix_kind(agent).api_version.into(),
        })
    }
}

fn signs(agent: &Agent, stored: &[&Value]) -> Option<Signs> {
    const DEFAULT_MASK: u32 = 0xffff_0000;
    let read = |key| {
        Some(
            setting(agent, stored, key)
                .ok()??
                .value
                .to_ascii_lowercase(),
        )
    };
    let mask = |key| {
        let number = |text: String| match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        };
        read(key).and_then(number).unwrap_or(DEFAULT_MASK)
    };
    let devices = read("interfacePrefix").unwrap_or("cali".into());
    (read("chainInsertMode").as_deref() != Some("append")).then(|| Signs {
        devices: devices.split(',').map(|it| it.trim().into()).collect(),
        masks: ["iptablesMarkMask", "nftablesMarkMask"].map(mask),
    })
}

fn other(backend: Backend) -> Backend {
    match backend {
        Backend::Iptables => Backend::Nftables,
        Backend::Nftables => Backend::Iptables,
    }
}
