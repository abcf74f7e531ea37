//! Does this release of kube-proxy fit the cluster, and the mode?

use super::{Check, Findings, some_of};
use crate::cluster::objects::{Node, pod_spec};
use crate::model::release;
use crate::model::releases::{
    IPVS_DEPRECATED, IPVS_GATED, IPVS_GONE, IPVS_OFF, NFTABLES_ALPHA, NFTABLES_BETA,
    NFTABLES_STABLE, WIDER_SKEW,
};
use crate::ownership::Mode;
use crate::proxy_config::ProxyConfig;

const CHECK: Check = Check::Version;

fn minor_of(image: &str, findings: &mut Findings) -> Option<u32> {
    let found = pod_spec::image_release(image);
    if found.is_none() {
        findings.warn(format!(
            "the tag of {image} names no release, so kube-proxy's version was not checked"
        ));
    }
    Some(found?.1)
}

/// Kubernetes' skew policy: never newer than the API server, and at most three releases older
/// (two for a kube-proxy before 1.25).
pub fn check_image(image: &str, server: &str, findings: &mut Findings) {
    let (Some(proxy), Some((_, cluster))) = (minor_of(image, findings), release(server)) else {
        return;
    };
    let remedy = format!("Set image (unproxy_image in the role) to kube-proxy {server}");
    let allowed = if proxy < WIDER_SKEW { 2 } else { 3 };
    if proxy > cluster || cluster - proxy > allowed {
        let problem = format!("{image} is not supported on a cluster at {server}");
        findings.refuse(CHECK, problem, remedy);
    } else if proxy < cluster {
        findings.warn(format!("{image} is older than the cluster. {remedy}."));
    }
}

pub fn check_mode(
    mode: Mode,
    image: &str,
    config: &ProxyConfig,
    nodes: &[&Node],
    findings: &mut Findings,
) {
    let gate = config.feature_gate("NFTablesProxyMode");
    let ipvs_gate = config.feature_gate("KubeProxyIPVS");
    match (mode, minor_of(image, findings)) {
        (Mode::Nftables, Some(..NFTABLES_ALPHA)) => findings.refuse(
            CHECK,
            format!("{image} has no nftables mode"),
            format!("Upgrade the cluster to 1.{NFTABLES_BETA} or later"),
        ),
        (Mode::Nftables, Some(minor @ NFTABLES_ALPHA..NFTABLES_STABLE)) if !gate.unwrap_or(minor >= NFTABLES_BETA) => findings.refuse(
            CHECK,
            format!("nftables mode is behind a feature gate that is off in {image}"),
            "Set featureGates.NFTablesProxyMode: true in unproxy_proxy_config, or upgrade",
        ),
        (Mode::Ipvs, Some(IPVS_GONE..)) => findings.refuse(
            CHECK,
            format!("{image} has no IPVS mode"),
            "Use nftables mode",
        ),
        (Mode::Ipvs, Some(minor @ IPVS_GATED..)) if !ipvs_gate.unwrap_or(minor < IPVS_OFF) => findings.refuse(
            CHECK,
            format!("IPVS mode is behind a feature gate that is off in {image}"),
            "Set featureGates.KubeProxyIPVS: true in unproxy_proxy_config, or use nftables mode",
        ),
        (Mode::Ipvs, Some(IPVS_DEPRECATED..)) => findings.warn(format!("IPVS mode is deprecated since Kubernetes 1.{IPVS_DEPRECATED}")),
        _ => {}
    }
    let is_too_old =
        |node: &&&Node| release(&node.info().kernel_version).is_some_and(|kernel| kernel < (5, 13));
    let old: Vec<_> = nodes
        .iter()
        .filter(is_too_old)
        .map(|it| it.name())
        .collect();
    if mode == Mode::Nftables && !old.is_empty() {
        findings.refuse(
            CHECK,
            format!(
                "nftables mode needs Linux 5.13, newer than on {}",
                some_of(old)
            ),
            "Upgrade those kernels",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipvs_goes_by_the_release_and_its_gate() {
        for (minor, gate, refusals, warnings) in [
            (34, "null", 0, 0),
            (36, "false", 0, 1),
            (39, "null", 0, 1),
            (37, "false", 1, 0),
            (40, "null", 1, 0),
            (42, "true", 0, 1),
            (43, "true", 1, 0),
        ] {
            let text =
                format!("kind: KubeProxyConfiguration\nfeatureGates: {{KubeProxyIPVS: {gate}}}");
            let (config, mut findings) = (ProxyConfig::parse(&text).unwrap(), Findings::default());
            let image = format!("kube-proxy:v1.{minor}.0");
            check_mode(Mode::Ipvs, &image, &config, &[], &mut findings);
            let found = (findings.refusals.len(), findings.warnings.len());
            assert_eq!(found, (refusals, warnings), "{image} {gate}");
        }
    }

    #[test]
    fn an_image_is_held_to_the_skew_policy() {
        for (image, server, refusals, warnings) in [
            ("mirror:5000/kube-proxy:v1.34.1@sha256:ab", "v1.34.3", 0, 0),
            ("kube-proxy:v1.31.0", "v1.34.3+x", 0, 1),
            ("kube-proxy:v1.30.9", "v1.34.3", 1, 0),
            ("kube-proxy:v1.24.0", "v1.27.0", 1, 0),
            ("kube-proxy:v1.35.0", "v1.34.3", 1, 0),
            ("mirror:5000/kube-proxy@sha256:1.2", "v1.34.3", 0, 1),
        ] {
            let mut findings = Findings::default();
            check_image(image, server, &mut findings);
            let found = (findings.refusals.len(), findings.warnings.len());
            assert_eq!(found, (refusals, warnings), "{image}");
        }
    }
}
