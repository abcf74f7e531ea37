//! The one table of what differs between releases of Kubernetes. A number is the first minor
//! release of which its fact is true. Only kube-proxy's settings and rule names are listed
//! elsewhere, each with its releases: in `proxy_config` and `ownership::catalog`.

/// The newest release whose kube-proxy has run in the tests. What follows it comes from upstream's
/// source, release notes and plans.
pub const NEWEST_TRIED: u32 = 34;

/// kube-proxy may be three releases behind the API server, and no longer only two.
pub const WIDER_SKEW: u32 = 25;
/// kubelet no longer makes the chain `KUBE-MARK-MASQ`.
pub const KUBELET_LEAVES_MASQUERADING: u32 = 27;
/// kubeadm's ClusterConfiguration has `proxy.disabled`.
pub const KUBEADM_DISABLES_PROXY: u32 = 31;
/// `kubeadm upgrade` no longer puts kube-proxy back against that setting. With its patch release.
pub const KUBEADM_HEEDS_DISABLED: (u32, u32) = (32, 1);

/// nftables mode exists, behind the gate `NFTablesProxyMode`.
pub const NFTABLES_ALPHA: u32 = 29;
/// That gate is on by default.
pub const NFTABLES_BETA: u32 = 31;
/// That gate cannot be turned off.
pub const NFTABLES_STABLE: u32 = 33;
/// When it starts, nftables mode leaves IPVS alone if it cannot run IPVS mode's programs.
pub const NFTABLES_SPARES_IPVS: u32 = 33;
/// It is enough for that if it cannot run `modprobe`.
pub const NFTABLES_NEEDS_MODPROBE: u32 = 34;
/// nftables mode lets pods reach the outside addresses of a Service with the policy Local from a
/// node that has no endpoint of it (kubernetes/kubernetes#132456). With its patch release.
pub const NFTABLES_SERVES_LOCAL_POLICY: (u32, u32) = (33, 6);
/// nftables mode no longer has a chain for each endpoint (kubernetes/kubernetes#135639).
pub const NFTABLES_MAPS_ENDPOINTS: u32 = 36;
/// An empty `mode` means nftables, as KEP-5343 plans it.
pub const NFTABLES_DEFAULT: u32 = 40;

pub const IPVS_DEPRECATED: u32 = 35;
/// IPVS mode is behind the gate `KubeProxyIPVS`. This and the next two are KEP-5495's plan.
pub const IPVS_GATED: u32 = 37;
/// That gate is off by default.
pub const IPVS_OFF: u32 = 40;
pub const IPVS_GONE: u32 = 43;

/// The second and third numbers of `v1.34.3-eks`. A missing third is zero.
pub fn minor_and_patch(version: &str) -> Option<(u32, u32)> {
    let (_, minor) = super::release(version)?;
    let mut numbers = version
        .trim_start_matches('v')
        .split(|it: char| !it.is_ascii_digit());
    let patch = numbers.nth(2).and_then(|it| it.parse().ok());
    Some((minor, patch.unwrap_or_default()))
}
