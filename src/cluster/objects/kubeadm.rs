//! What kubeadm makes for kube-proxy, and the setting that stops it from doing so again.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    CLUSTER_ROLE_BINDING, CONFIG_MAP, DAEMON_SET, KUBE_PROXY, Object, ObjectRef, ROLE,
    ROLE_BINDING, SERVICE_ACCOUNT, take, yaml,
};

pub const API_PORT: u16 = 6443;
const KEY: &str = "ClusterConfiguration";

pub fn daemon_set() -> ObjectRef {
    DAEMON_SET.in_system(KUBE_PROXY)
}

pub fn config_map() -> ObjectRef {
    CONFIG_MAP.in_system(KUBE_PROXY)
}

pub fn account() -> ObjectRef {
    SERVICE_ACCOUNT.in_system(KUBE_PROXY)
}

pub fn binding() -> ObjectRef {
    CLUSTER_ROLE_BINDING.named("kubeadm:node-proxier")
}

/// What the DaemonSet's pods need, and what lets joining nodes read the ConfigMap.
pub fn supporting_objects() -> [ObjectRef; 5] {
    [
        account(),
        binding(),
        config_map(),
        ROLE.in_system(KUBE_PROXY),
        ROLE_BINDING.in_system(KUBE_PROXY),
    ]
}

pub fn addon() -> impl Iterator<Item = ObjectRef> {
    supporting_objects().into_iter().chain([daemon_set()])
}

pub fn settings() -> ObjectRef {
    CONFIG_MAP.in_system("kubeadm-config")
}

/// What `kubeadm upgrade` will do about kube-proxy.
#[derive(Debug, PartialEq)]
pub enum AddonState {
    Enabled,
    Disabled,
    /// The configuration's version, which has no `proxy.disabled`.
    Unrecordable(String),
}

pub fn addon_state(settings: &Value) -> Result<AddonState> {
    let configuration = configuration(settings)?;
    let version = configuration.text("/apiVersion");
    Ok(match version.trim_start_matches("kubeadm.k8s.io/") {
        old @ ("v1beta1" | "v1beta2" | "v1beta3") => AddonState::Unrecordable(old.to_owned()),
        _ if configuration["proxy"]["disabled"] == true => AddonState::Disabled,
        _ => AddonState::Enabled,
    })
}

pub fn record(settings: &mut Value, state: AddonState) -> Result<()> {
    let found = configuration(settings)?["proxy"].take();
    let mut proxy = if found.is_object() { found } else { json!({}) };
    take(&mut proxy, "", "disabled");
    if state == AddonState::Disabled {
        proxy["disabled"] = true.into();
    }
    settings["data"][KEY] = yaml::set(settings["data"][KEY].text(""), "proxy", proxy)?.into();
    Ok(())
}

fn configuration(object: &Value) -> Result<Value> {
    crate::yaml::parse(object["data"][KEY].text(""))
        .with_context(|| format!("cannot read {KEY} in {}", settings()))
}

/// Kubespray keeps the certificates in `ssl`, where kubeadm's default is `pki`.
pub fn is_kubesprays(settings: &Value) -> bool {
    configuration(settings).is_ok_and(|it| it.text("/certificatesDir").ends_with("/kubernetes/ssl"))
}

pub fn pod_cidrs(settings: &Value) -> String {
    let found = configuration(settings).unwrap_or_default();
    found.text("/networking/podSubnet").to_owned()
}

/// Where kubelets and kube-proxy reach the API server, as far as that is given by address.
pub fn api_endpoints(settings: Option<&Value>, config_map: Option<&Value>) -> Vec<SocketAddr> {
    let endpoint = |text: &str, default_port| {
        let host = text.trim_start_matches("https://").trim_end_matches('/');
        let bare = host.trim_matches(['[', ']']).parse();
        host.parse()
            .or(bare.map(|it| SocketAddr::new(it, default_port)))
            .ok()
    };
    let own = settings.and_then(|it| configuration(it).ok());
    let kubeconfig =
        config_map.and_then(|it| crate::yaml::parse(it["data"]["kubeconfig.conf"].text("")).ok());
    let found = [
        own.and_then(|it| endpoint(it.text("/controlPlaneEndpoint"), API_PORT)),
        kubeconfig.and_then(|it| endpoint(it.text("/clusters/0/cluster/server"), 443)),
    ];
    found.into_iter().flatten().collect()
}

/// The addresses that the operator had put in the API server's certificate.
pub fn certified_addresses(settings: &Value) -> Vec<IpAddr> {
    let found = configuration(settings).unwrap_or_default();
    found
        .words("/apiServer/certSANs")
        .flat_map(str::parse)
        .collect()
}
