//! Does a program reach the API server without a Service?

use std::collections::BTreeSet;
use std::net::IpAddr;

use http::Uri;
use serde_json::Value;

use crate::cluster::checks::program::Program;
use crate::cluster::checks::service::cluster_addresses;
use crate::cluster::objects::{Object, SERVICE};
use crate::cluster::snapshot::Snapshot;

pub const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";

pub struct Routes {
    service_addresses: BTreeSet<IpAddr>,
    /// The servers of the kubeconfigs that the agent's ConfigMaps hold.
    kubeconfig_servers: Vec<String>,
}

impl Routes {
    pub fn new<'a>(cluster: &Snapshot, config_maps: impl Iterator<Item = &'a Value>) -> Self {
        let files = config_maps.flat_map(|it| it.entries("/data"));
        let texts = files.map(|(_, text)| text.text(""));
        let documents = texts
            .filter(|text| text.contains("clusters"))
            .filter_map(|text| crate::yaml::parse(text).ok());
        Self {
            service_addresses: cluster.all(SERVICE).flat_map(cluster_addresses).collect(),
            kubeconfig_servers: documents.filter_map(|it| server_of(&it)).collect(),
        }
    }

    /// For a URL, or a `host:port`.
    pub fn by_url(&self, url: &str) -> bool {
        let url = url.trim().parse::<Uri>();
        url.is_ok_and(|url| self.by_host(url.host().unwrap_or_default()))
    }

    /// One in a file on the node, or in a Secret, cannot be read from here, and is trusted.
    pub fn by_kubeconfig(&self) -> bool {
        self.kubeconfig_servers.iter().all(|it| self.by_url(it))
    }

    /// One that comes from a Secret or from the pod's status was set to some purpose, and is trusted.
    pub fn by_variable(&self, program: Program) -> bool {
        match program.variable(HOST_VARIABLE) {
            Ok(host) => host.is_some_and(|host| self.by_host(&host.value)),
            Err(_) => {
                let mut own = program.container.items("/env").iter();
                let own = own.rfind(|it| it["name"] == HOST_VARIABLE);
                own.is_some_and(|it| it.at("/valueFrom/configMapKeyRef").is_null())
            }
        }
    }

    fn by_host(&self, host: &str) -> bool {
        match host.trim_matches(['[', ']', ' ']).parse() {
            Ok(address) => !self.service_addresses.contains(&address),
            Err(_) => {
                !["", "kubernetes", "kubernetes.default"].contains(&host)
                    && !host.starts_with("kubernetes.default.svc")
            }
        }
    }
}

/// That of the current context, or else the first.
fn server_of(kubeconfig: &Value) -> Option<String> {
    let named = |list, name: &Value| kubeconfig.items(list).iter().find(|it| it["name"] == *name);
    let cluster = named("/contexts", &kubeconfig["current-context"])
        .and_then(|context| named("/clusters", context.at("/context/cluster")))
        .unwrap_or(kubeconfig.at("/clusters/0"));
    cluster.at("/cluster/server").as_str().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_service_is_known_in_every_form_of_address() {
        let routes = Routes {
            service_addresses: ["10.96.0.1", "fd00::1"]
                .map(|it| it.parse().unwrap())
                .into(),
            kubeconfig_servers: Vec::new(),
        };
        for (url, avoids_it) in [
            ("https://10.96.0.1:443/", false),
            ("https://[fd00:0::1]:443", false),
            ("kubernetes.default.svc.cluster.local:443", false),
            ("", false),
            ("<kube-apiserver URL>", false),
            ("api.example:6443", true),
            ("https://[fd00::2]:6443", true),
            ("192.0.2.1", true),
        ] {
            assert_eq!(routes.by_url(url), avoids_it, "{url}");
        }
    }
}
