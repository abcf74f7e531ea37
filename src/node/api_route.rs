//! The address at which this node's kubelet reaches the API server. It can be a Service's, or a
//! local balancer's that a change takes away, and a node that loses it cannot even be rolled back.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::probe::pod_addresses;
use super::{files, proxy};
use crate::kernel::sockets;
use crate::rollout::probe::{AddressKind, Origin, Probe, Protocol, Target};

const KUBEADMS_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const HTTPS_PORT: u16 = 443;

/// `None` where no kubelet has a kubeconfig of its own, as in k3s.
pub fn find() -> Result<Option<Probe>> {
    let probe = |address| Probe {
        origin: Origin::Host,
        target: Target {
            address,
            protocol: Protocol::Tcp,
            kind: AddressKind::Cluster,
            service: Some("kubelet's way to the API server".into()),
            local: false,
            required: false,
        },
    };
    Ok(address()?.map(probe))
}

fn address() -> Result<Option<SocketAddr>> {
    let kubelet = proxy::running_kubelet()?;
    let given = (kubelet.as_ref()).and_then(|it| Some(it.file(Path::new(&it.flag("kubeconfig")?))));
    let path = given.unwrap_or(KUBEADMS_KUBECONFIG.into());
    let Some(text) = files::read_text(&path, files::LARGEST_CONFIG)? else {
        return Ok(None);
    };
    let (host, port) = server(&crate::yaml::parse(&text)?).context("it names no server")?;
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(Some(SocketAddr::new(address, port)));
    }
    // A static program cannot use the host's resolver. kubelet's own connections have its answer.
    let (destinations, pods) = (sockets::destinations()?, pod_addresses()?);
    let held = kubelet.iter().flat_map(|it| it.sockets());
    let mut to_server = held.filter_map(|it| destinations.get(&it).copied());
    let found = to_server.find(|it| it.port() == port && !pods.contains(&it.ip()));
    let found = found.with_context(|| format!("kubelet has no connection to {host}"));
    found.map(Some)
}

fn server(kubeconfig: &Value) -> Option<(String, u16)> {
    let named = |list: &str, name: &Value| {
        let all = kubeconfig[list].as_array()?;
        all.iter().find(|it| it["name"] == *name).or(all.first())
    };
    let context = named("contexts", &kubeconfig["current-context"]).unwrap_or(&Value::Null);
    let url = named("clusters", &context["context"]["cluster"])?["cluster"]["server"].as_str()?;
    let authority = url.rsplit("://").next()?.split('/').next()?;
    let with_port = authority.rsplit_once(':');
    let with_port = with_port.and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = with_port.unwrap_or((authority, HTTPS_PORT));
    Some((host.trim_matches(['[', ']']).into(), port))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_server_is_that_of_the_current_context() {
        for (url, host, port) in [
            ("https://192.0.2.1:6443", "192.0.2.1", 6443),
            ("https://[fd00::1]:6443/", "fd00::1", 6443),
            ("https://[fd00::1]", "fd00::1", 443),
            ("https://api.example.org/k8s", "api.example.org", 443),
        ] {
            let kubeconfig = json!({
                "current-context": "b",
                "contexts": [{"name": "a"}, {"name": "b", "context": {"cluster": "own"}}],
                "clusters": [{"name": "other"}, {"name": "own", "cluster": {"server": url}}],
            });
            assert_eq!(server(&kubeconfig), Some((host.into(), port)));
        }
    }
}
