//! Calico's eBPF data plane.

pub mod backend;
mod changes;
mod selector;

use serde_json::Value;

use super::omission::{Affected, ranges};
use super::route::HOST_VARIABLE;
use super::{Agent, Obstacle, Product, Setup, workloads};
use crate::cluster::checks::program::{Setting, Unreadable, items};
use crate::cluster::objects::{ApiKind, Node, Object};
use crate::network_plugins::CALICO;
use crate::rollout::plugin::{HEALTHZ_PORT, Takeover};

pub const FELIX: ApiKind = ApiKind::new(
    "FelixConfiguration",
    "crd.projectcalico.org/v1",
    "felixconfigurations",
);
pub const FELIX_V3: ApiKind = ApiKind {
    api_version: "projectcalico.org/v3",
    ..FELIX
};
pub const INSTALLATION: ApiKind =
    ApiKind::new("Installation", "operator.tigera.io/v1", "installations");
const EXCLUDES_SERVICE: &str = "projectcalico.org/natExcludeService";

pub const PRODUCT: Product = Product {
    plugin: &CALICO,
    helper: Some("calico-typha"),
    settings: &[FELIX, INSTALLATION],
    optional_kinds: |agent| {
        // Only then: elsewhere Calico's own API server answers for that group, and it may be down.
        let v3 = Some(felix_kind(agent)).filter(|kind| *kind == FELIX_V3);
        v3.into_iter().chain(workloads::KINDS).collect()
    },
    config_maps: |_| Vec::new(),
    setup,
    varies_by_node: true,
    check_change: changes::check,
    check_restore: changes::check_start,
    how_to_turn_on: "With kube-proxy in iptables or nftables mode, first set \
                     bpfKubeProxyIptablesCleanupEnabled to false in its FelixConfiguration. Then \
                     set bpfEnabled there, or linuxDataplane: BPF in the operator's Installation",
    how_to_route: "Put the API server's own address in the ConfigMap kubernetes-services-endpoint, \
                   and restart Calico's pods",
};

/// The other init containers only prepare the node.
const API_CLIENTS: [&str; 2] = ["upgrade-ipam", "install-cni"];

/// Where both groups are served, v3 is only a view of the other. calico-node makes the
/// FelixConfiguration `default` when it starts, so the group that it uses is never empty.
fn felix_kind(agent: &Agent) -> ApiKind {
    let is_v3 = match agent.program.text_of("CALICO_API_GROUP").as_str() {
        "" => agent.cluster.all(FELIX).next().is_none(),
        named => named.eq_ignore_ascii_case(FELIX_V3.api_version),
    };
    if is_v3 { FELIX_V3 } else { FELIX }
}

fn setup(agent: &Agent, node: &Node) -> Result<Setup, Unreadable> {
    let stored = stored_for(agent, node);
    let read = |key| setting(agent, &stored, key);
    let enabled = read("bpfEnabled")?;
    if enabled.is_none() && uses_etcd(agent) {
        let problem = "its FelixConfiguration is in etcd, and FELIX_BPFENABLED is not set";
        return Err(Unreadable(problem.into()));
    }
    let mut setup = Setup {
        is_on: match &enabled {
            Some(found) => is_true(found),
            None => installation(agent, "linuxDataplane") == "BPF",
        },
        since: enabled.unwrap_or_default().since,
        ..Setup::default()
    };
    let excluded = read("bpfExcludeCIDRsFromNAT")?.unwrap_or_default();
    let (excluded, remedy) = (
        ranges(items(&excluded.value)),
        "Take those out of its FelixConfiguration",
    );
    setup.omissions.extend([
        Affected::ClusterAddressIn(excluded.clone())
            .since("bpfExcludeCIDRsFromNAT holds their addresses", remedy),
        Affected::ExternalOrBalancerAddressIn(excluded).since(
            "bpfExcludeCIDRsFromNAT holds their external or load balancer addresses",
            remedy,
        ),
        Affected::AnnotatedTrue(EXCLUDES_SERVICE).since(
            "they have the annotation projectcalico.org/natExcludeService",
            "Take it off those Services",
        ),
        Affected::Sctp.since(
            "its eBPF data plane has no SCTP",
            "Keep kube-proxy while those Services are needed",
        ),
    ]);
    setup.omit_if(
        read("ipv6Support")?.is_some_and(|it| !is_true(&it)),
        Affected::Ipv6.since("its ipv6Support is false", "Set FELIX_IPV6SUPPORT to true"),
    );
    if setup.is_on {
        beside_kube_proxy(&mut setup, agent, &stored)?;
    }
    if installation(agent, "bpfNetworkBootstrap") != "Enabled" {
        let first = API_CLIENTS.iter().filter_map(|name| agent.beside(name));
        let own = [agent.program].into_iter().chain(first);
        for program in own.chain(agent.helpers.iter().copied()) {
            setup.need_route(agent, program, agent.routes().by_variable(program));
        }
        // Felix restarts within its container, and so with the variables that it had.
        let host = agent.program.variable(HOST_VARIABLE).unwrap_or_default();
        setup.since = setup.since.max(host.unwrap_or_default().since);
    }
    Ok(setup)
}

/// What the eBPF data plane does to the others on its node.
fn beside_kube_proxy(
    setup: &mut Setup,
    agent: &Agent,
    stored: &[&Value],
) -> Result<(), Unreadable> {
    let read = |key| setting(agent, stored, key);
    let cleans_up = read("bpfKubeProxyIptablesCleanupEnabled")?.is_none_or(|it| is_true(&it));
    setup.against_kube_proxy.extend(cleans_up.then(|| {
        Obstacle {
            problem:
                "Felix keeps deleting kube-proxy's rules, so kube-proxy cannot serve beside it, \
                  nor take a node back"
                    .into(),
            remedy: "Set bpfKubeProxyIptablesCleanupEnabled to false in its FelixConfiguration"
                .into(),
        }
    }));
    let balancing = read("bpfConnectTimeLoadBalancing")?.unwrap_or_default();
    if !balancing.value.eq_ignore_ascii_case("Disabled") {
        let remedy = "Set bpfConnectTimeLoadBalancing to Disabled in its FelixConfiguration";
        setup
            .warnings
            .extend(agent.workloads().bypassed_mesh(CALICO.name, remedy));
    }
    // It tries a taken port again every second.
    let port = read("bpfKubeProxyHealthzPort")?;
    if !agent.is_before((3, 31)) && port.is_none_or(|it| it.value.parse() == Ok(HEALTHZ_PORT)) {
        setup.healthz = Takeover::ByItself;
    }
    Ok(())
}

/// `stored` is what `stored_for` gives for the node.
fn setting(agent: &Agent, stored: &[&Value], key: &str) -> Result<Option<Setting>, Unreadable> {
    // Felix restarts by itself when a stored one changes.
    let stored = || {
        stored
            .iter()
            .find_map(|configuration| field(configuration, key))
    };
    Ok(local(agent, key)?.or_else(|| stored().map(Setting::fixed)))
}

/// A variable, or else a line of Felix's file. Neither's name goes by case.
fn local(agent: &Agent, key: &str) -> Result<Option<Setting>, Unreadable> {
    let usual = format!("FELIX_{}", key.to_ascii_uppercase());
    let given = agent.program.container.items("/env").iter();
    let mut given = given.map(|it| it.text("/name"));
    let name = given.rfind(|it| it.eq_ignore_ascii_case(&usual));
    let variable = agent.program.variable(name.unwrap_or(&usual))?;
    let in_file = |config_map| {
        let file = Setting::in_field(config_map, &["data", "felix.cfg"])?;
        let mut lines = file.value.lines().filter_map(|line| line.split_once('='));
        let (_, value) = lines.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(key))?;
        let value = value.trim().to_owned();
        Some(Setting { value, ..file })
    };
    let variable = variable.filter(|it| !it.value.is_empty());
    Ok(variable.or_else(|| agent.own_config_maps().find_map(in_file)))
}

/// The FelixConfigurations of a node, the strongest first. Of those that pick it by a selector,
/// only the oldest counts, whatever it sets.
fn stored_for<'a>(agent: &Agent<'a>, node: &Node) -> Vec<&'a Value> {
    let kind = felix_kind(agent);
    let named = |name: &str| agent.cluster.get(&kind.named(name));
    let picking = (agent.cluster.all(kind))
        .filter(|it| it.name() != "default" && !it.name().starts_with("node."))
        .filter(|it| selector::picks(it.text("/spec/nodeSelector"), node))
        .min_by_key(|it| (it.text("/metadata/creationTimestamp"), it.name()));
    let own = named(&format!("node.{}", node.name()));
    let found = [own, picking, named("default")];
    found.into_iter().flatten().collect()
}

/// As text, the form in which Felix gets it. An annotation overrides the field.
fn field(configuration: &Value, key: &str) -> Option<String> {
    let mut annotations = configuration.entries("/metadata/annotations");
    let overriding = annotations.find(|(name, _)| {
        let name = name.strip_prefix("config.projectcalico.org/");
        name.is_some_and(|name| name.eq_ignore_ascii_case(key))
    });
    match overriding.map_or(&configuration["spec"][key], |it| it.1) {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        list @ Value::Array(_) => Some(list.words("").collect::<Vec<_>>().join(",")),
        other => Some(other.to_string()),
    }
}

fn is_true(setting: &Setting) -> bool {
    ["true", "t", "1", "yes", "y"].contains(&setting.value.to_ascii_lowercase().as_str())
}

fn uses_etcd(agent: &Agent) -> bool {
    agent.program.text_of("DATASTORE_TYPE") != "kubernetes"
        && !agent.program.text_of("ETCD_ENDPOINTS").is_empty()
}

fn installation<'a>(agent: &Agent<'a>, setting: &str) -> &'a Value {
    let found = agent.cluster.get(&INSTALLATION.named("default"));
    &found.unwrap_or(&Value::Null)["spec"]["calicoNetwork"][setting]
}
