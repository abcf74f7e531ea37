//! What the cluster side and the node side know of each network plugin, as data. How a plugin's
//! settings are read from the API server is in `cluster::checks::replacement`.

mod antrea;
mod calico;
mod cilium;
pub mod felix;
mod kube_router;

use crate::rollout::probe::{AddressKind, Origin};
pub use antrea::ANTREA;
pub use calico::CALICO;
pub use cilium::CILIUM;
pub use kube_router::KUBE_ROUTER;

/// Those that can take kube-proxy's place, and whose settings are checked.
pub const REPLACEMENTS: [&Plugin; 4] = [&CILIUM, &CALICO, &KUBE_ROUTER, &ANTREA];

/// Of plugins that are known by nothing else.
const OTHER_POLICY_CHAINS: [&str; 2] = ["WEAVE-NPC", "AZURE-NPM"];
const OVN_KUBERNETES: DataPlane = DataPlane {
    name: "OVN-Kubernetes",
    device: "ovn-k8s-mp0",
    interception: Interception::Route,
};

pub struct Plugin {
    pub name: &'static str,
    /// The container by which its DaemonSet is known.
    pub agent: &'static str,
    /// The init container that reads the agent's configuration for it.
    pub configurer: Option<&'static str>,
    pub in_kubespray: Option<InKubespray>,
    /// A device that shows it on a node.
    pub device: &'static str,
    pub interception: Interception,
    /// How the iptables chains begin in which it enforces NetworkPolicies.
    pub policy_chains: &'static [&'static str],
    /// The chain in which it accepts all forwarded traffic to and from the pods.
    pub forward_chain: Option<&'static str>,
    /// How its nat tables and chains begin, where those serve node ports and nothing else.
    pub node_port_nat: &'static [&'static str],
    /// Where it serves node ports unless this setting says otherwise. `None` for everywhere.
    pub node_ports: Option<(NodePortAddresses, &'static str)>,
    /// A program that it runs in a network namespace like a pod's.
    pub false_pod: Option<&'static str>,
    /// What has it answer on port 10256, in an order that works.
    pub how_to_serve_healthz: &'static str,
    /// How it is told to leave the DNS Service's address to node-local-dns.
    pub how_to_spare_dns: Option<&'static str>,
    /// The remedy for such connections, as a sentence without its full stop.
    pub likely_setting: fn(Missed) -> Option<&'static str>,
}

/// How Kubespray installs a plugin. It writes the plugin's settings anew at each run.
pub struct InKubespray {
    /// Its `kube_network_plugin`.
    pub name: &'static str,
    /// The variable that installs it beside another plugin.
    pub added_by: Option<&'static str>,
    /// Off by default. It turns the replacement on, and has Kubespray leave kube-proxy out.
    pub switch: &'static str,
    /// What has the last word over that, the strongest first. `roles/rollout/vars` lists them too.
    pub overridden_by: &'static [&'static str],
}

/// Where a plugin takes a connection to a Service.
#[derive(Clone, Copy, PartialEq)]
pub enum Interception {
    /// In the socket or on a device, so kube-proxy's rules never see it.
    AheadOfNetfilter,
    /// The same, except that the host's own are routed to its device.
    RouteForTheHost,
    /// All are routed to its device, once netfilter has let them pass.
    Route,
    /// With IPVS services of its own.
    Ipvs,
}

#[derive(Clone, Copy, PartialEq)]
pub enum NodePortAddresses {
    OneForEachDevice,
    Primary,
}

/// The part of a `Plugin` that is also known of some whose settings are not checked.
#[derive(Clone, Copy)]
pub struct DataPlane {
    pub name: &'static str,
    pub device: &'static str,
    pub interception: Interception,
}

impl DataPlane {
    /// Whether other hosts' connections reach it before netfilter.
    pub fn acts_on_devices(&self) -> bool {
        use Interception::{AheadOfNetfilter, RouteForTheHost};
        matches!(self.interception, AheadOfNetfilter | RouteForTheHost)
    }

    /// Whether such a client's connections reach it by a route, and so after netfilter.
    pub fn is_routed_to_by(&self, client: Origin) -> bool {
        match self.interception {
            Interception::RouteForTheHost => client == Origin::Host,
            other => other == Interception::Route,
        }
    }
}

/// A kind of connection that a replacement left to kube-proxy.
#[derive(Clone, Copy, Debug)]
pub struct Missed {
    /// `Peer` is any client that is neither the node nor one of its pods.
    pub client: Origin,
    pub address: AddressKind,
    /// The IP protocol's number.
    pub protocol: u8,
    pub is_ipv6: bool,
}

/// What probably has the plugin of this name serve them. `None` where nothing is known to.
pub fn likely_setting(plugin: &str, missed: Missed) -> Option<&'static str> {
    (named(plugin)?.likely_setting)(missed)
}

pub fn named(name: &str) -> Option<&'static Plugin> {
    REPLACEMENTS.into_iter().find(|it| it.name == name)
}

pub fn is_policy_chain(name: &str) -> bool {
    let known = REPLACEMENTS.iter().flat_map(|it| it.policy_chains);
    let mut starts = known.chain(&OTHER_POLICY_CHAINS);
    starts.any(|start| name.starts_with(start))
}

pub fn data_planes() -> impl Iterator<Item = DataPlane> {
    let known = REPLACEMENTS.map(|plugin| DataPlane {
        name: plugin.name,
        device: plugin.device,
        interception: plugin.interception,
    });
    known.into_iter().chain([OVN_KUBERNETES])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{SCTP, TCP, UDP};
    use AddressKind::{Cluster, External, LoadBalancer, NodePort};
    use Origin::{Host, Peer, Pod};

    #[test]
    fn the_likely_setting_goes_by_the_client_and_what_it_dialled() {
        for (plugin, client, address, protocol, setting) in [
            ("Cilium", Peer, Cluster, TCP, Some("lbExternalClusterIP")),
            ("Cilium", Peer, NodePort, UDP, Some("nodePort.addresses")),
            ("Cilium", Peer, LoadBalancer, TCP, Some("devices")),
            ("Cilium", Pod, Cluster, TCP, Some("hostNamespaceOnly")),
            ("Cilium", Pod, External, TCP, Some("ExternalIPMitigation")),
            ("Cilium", Host, External, TCP, Some("ExternalIPMitigation")),
            ("Cilium", Peer, Cluster, SCTP, Some("sctp.enabled")),
            ("Calico", Pod, Cluster, UDP, Some("natExcludeService")),
            ("Calico", Peer, NodePort, TCP, Some("bpfDataIfacePattern")),
            ("Calico", Pod, Cluster, SCTP, Some("no SCTP")),
            ("Antrea", Peer, NodePort, TCP, Some("nodePortAddresses")),
            ("kube-router", Peer, NodePort, TCP, Some("bindon-all-ip")),
            ("kube-router", Pod, Cluster, TCP, None),
            ("Flannel", Peer, Cluster, TCP, None),
        ] {
            let missed = Missed {
                client,
                address,
                protocol,
                is_ipv6: false,
            };
            match (likely_setting(plugin, missed), setting) {
                (Some(found), Some(setting)) => assert!(found.contains(setting), "{found}"),
                (found, _) => assert_eq!(found, setting, "{plugin} {missed:?}"),
            }
        }
    }
}
