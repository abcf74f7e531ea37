//! What a running kube-proxy was started with.

use std::path::Path;

use crate::kernel::process::Process;
use crate::node::files::read_config;
use crate::ownership::Ranges;
use crate::proxy_config::ProxyConfig;
use crate::proxy_config::conntrack_limit::ConntrackLimit;

/// All are empty where the process or its config cannot be seen.
#[derive(Default)]
pub struct Settings {
    pub pods: Ranges,
    pub node_port_addresses: Vec<String>,
    /// nftables mode would serve TCP node ports on localhost, as KEP-6032 plans.
    pub has_nftables_localhost: bool,
    pub lacks_iptables_localhost: bool,
    /// `conntrack.tcpBeLiberal`.
    pub is_liberal: bool,
    pub conntrack_limit: ConntrackLimit,
}

pub fn config(process: &Process) -> Option<ProxyConfig> {
    read_config(&process.file(Path::new(&process.flag("config")?))).ok()
}

impl Settings {
    /// With a config file, kube-proxy ignores these flags.
    pub fn of(process: &Process) -> Self {
        let number = |flag| process.flag(flag)?.parse().ok();
        match config(process) {
            Some(config) => Self::in_config(&config),
            None => Self {
                pods: ranges(&process.flag("cluster-cidr").unwrap_or_default()),
                node_port_addresses: list(&process.flag("nodeport-addresses").unwrap_or_default()),
                conntrack_limit: ConntrackLimit::new(
                    number("conntrack-max-per-core"),
                    number("conntrack-min"),
                ),
                ..Self::default()
            },
        }
    }

    pub fn in_config(config: &ProxyConfig) -> Self {
        let node_port_addresses = list(&config.node_port_addresses().join(","));
        let is_loopback = |it: &String| it == "localhost" || it.starts_with("127.");
        let gate = config.feature_gate("KubeProxyNFTablesLocalhostNodePorts");
        Self {
            pods: ranges(config.setting("/clusterCIDR").as_str().unwrap_or_default()),
            has_nftables_localhost: gate == Some(true)
                && node_port_addresses.iter().any(is_loopback),
            lacks_iptables_localhost: config.setting("/iptables/localhostNodePorts") == false,
            is_liberal: config.setting("/conntrack/tcpBeLiberal") == true,
            conntrack_limit: ConntrackLimit::in_config(config),
            node_port_addresses,
        }
    }
}

fn list(text: &str) -> Vec<String> {
    let items = text.split(',').map(str::trim).filter(|it| !it.is_empty());
    items.map(str::to_owned).collect()
}

fn ranges(text: &str) -> Ranges {
    Ranges::of_valid(&list(text))
}
