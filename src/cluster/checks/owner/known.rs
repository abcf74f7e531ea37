//! The tools that may own kube-proxy, the signs that they leave, and what to do about each.

use serde_json::Value;

use crate::cluster::objects::Object;
use crate::ownership::Mode;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// It has settings for kube-proxy: one that turns it off, and one for the mode.
    Configure(&'static str, &'static str),
    /// Each node starts it. This says how it is turned off, and names task files for its mode.
    OnNodes(&'static str, &'static str),
    /// It only applies manifests. A change made there would reach all nodes at once, unchecked.
    Pause(&'static str),
}

impl Remedy {
    pub fn for_change(self, to: Option<Mode>) -> String {
        match self {
            Self::Configure(off, _) | Self::OnNodes(off, _) if to.is_none() => format!(
                "Once the replacement runs, {off}. When kube-proxy is off, \
                 `ansible-playbook unproxy.kube.remove` cleans the nodes"
            ),
            Self::Configure(_, mode) => {
                let to = to.map_or("", Mode::name);
                format!(
                    "To change its mode, {mode}. When it runs in {to} mode, \
                     `ansible all -b -m unproxy.kube.netfilter_purge -a 'keep_mode={to} keep_connections=true'` \
                     and the same with ipvs_purge clean the nodes"
                )
            }
            Self::OnNodes(_, example) => format!(
                "Run the playbook switch_mode with unproxy_apply_tasks and unproxy_revert_tasks \
                 that set proxy-mode and restart it, as in docs/examples/{example}. A --kube-proxy-arg on the unit's command line overrides \
                 kube-proxy-arg in config.yaml"
            ),
            Self::Pause(how) => format!(
                "{how}, and run this with the check owner skipped. Then make the same change in \
                 its source, before it applies that again"
            ),
        }
    }
}

pub const K3S: Remedy = Remedy::OnNodes(
    "set disable-kube-proxy: true in /etc/rancher/k3s/config.yaml on each server, and restart k3s on every node",
    "k3s-mode.yml",
);
pub const RKE2: Remedy = Remedy::OnNodes(
    "set disable-kube-proxy: true in /etc/rancher/rke2/config.yaml on each server, and restart RKE2 on every node",
    "rke2-mode.yml",
);
pub const KOPS: Remedy = Remedy::Configure(
    "set spec.kubeProxy.enabled: false with `kops edit cluster`, then update the cluster and roll its nodes",
    "set spec.kubeProxy.proxyMode with `kops edit cluster`, then update the cluster and roll its nodes",
);
pub const TALOS: Remedy = Remedy::Configure(
    "set cluster.proxy.disabled in the Talos machine configuration, and delete the DaemonSet",
    "set cluster.proxy.mode in the Talos machine configuration, and run `talosctl upgrade-k8s`",
);
pub const STATIC_POD: Remedy = Remedy::Configure(
    "take its manifest out of kubelet's manifest folder",
    "edit its manifest in kubelet's manifest folder",
);
pub const INSTALLER: Remedy = Remedy::Configure(
    "remove kube-proxy with the tool that installed it",
    "use the tool that installed it",
);

pub struct Owner {
    pub name: &'static str,
    /// Labels or annotations in the owner's own domain. Anyone might set one like `tier`.
    marks: &'static [&'static str],
    /// Its names as a writer in `managedFields`.
    writers: &'static [&'static str],
    pub remedy: Remedy,
}

/// The first that matches counts: distributions also carry the marks of the general tools.
const OWNERS: &[Owner] = &[
    Owner {
        name: "EKS",
        marks: &["eks.amazonaws.com/component"],
        writers: &["eks"],
        remedy: Remedy::Configure(
            "delete the kube-proxy add-on in EKS (`aws eks delete-addon`), or its DaemonSet if it is no add-on",
            "set mode in the configuration of the kube-proxy add-on in EKS",
        ),
    },
    Owner {
        name: "AKS",
        marks: &["kubernetes.azure.com/managedby"],
        writers: &[],
        remedy: Remedy::Configure(
            "set enabled to false in the cluster's kube-proxy configuration in AKS",
            "set mode in the cluster's kube-proxy configuration in AKS",
        ),
    },
    Owner {
        name: "k0s",
        marks: &["k0s.k0sproject.io/stack"],
        writers: &[],
        remedy: Remedy::Configure(
            "set spec.network.kubeProxy.disabled in the k0s configuration",
            "set spec.network.kubeProxy.mode in the k0s configuration",
        ),
    },
    Owner {
        name: "kOps",
        marks: &["addon.kops.k8s.io/name"],
        writers: &[],
        remedy: KOPS,
    },
    Owner {
        name: "Gardener",
        marks: &["resources.gardener.cloud/origin"],
        writers: &[],
        remedy: Remedy::Configure(
            "set spec.kubernetes.kubeProxy.enabled: false in the Shoot",
            "set spec.kubernetes.kubeProxy.mode in the Shoot",
        ),
    },
    Owner {
        name: "Argo CD",
        marks: &[
            "argocd.argoproj.io/tracking-id",
            "argocd.argoproj.io/instance",
        ],
        writers: &["argocd-controller", "argocd-application-controller"],
        remedy: Remedy::Pause("Turn off the automatic sync of its Argo CD application"),
    },
    Owner {
        name: "Flux",
        marks: &[
            "kustomize.toolkit.fluxcd.io/name",
            "helm.toolkit.fluxcd.io/name",
        ],
        writers: &["kustomize-controller", "helm-controller"],
        remedy: Remedy::Pause("Suspend its Flux Kustomization or HelmRelease"),
    },
    Owner {
        name: "Rancher or Fleet",
        marks: &["objectset.rio.cattle.io/hash"],
        writers: &[],
        remedy: Remedy::Pause("Pause the bundle that applies it"),
    },
    Owner {
        name: "Config Sync",
        marks: &["configsync.gke.io/resource-id"],
        writers: &[],
        remedy: Remedy::Pause("Stop its RootSync"),
    },
    Owner {
        name: "kapp",
        marks: &["kapp.k14s.io/app"],
        writers: &[],
        remedy: Remedy::Pause("Pause its kapp app"),
    },
    Owner {
        name: "Helm",
        marks: &["meta.helm.sh/release-name"],
        writers: &[],
        remedy: Remedy::Pause("Hold back upgrades of its Helm release"),
    },
    Owner {
        name: "Terraform",
        marks: &[],
        writers: &["Terraform"],
        remedy: Remedy::Pause("Hold back `terraform apply`"),
    },
    Owner {
        name: "addon-manager",
        marks: &["addonmanager.kubernetes.io/mode"],
        writers: &[],
        remedy: Remedy::Configure(
            "take its manifest out of /etc/kubernetes/addons, or use the provider's setting",
            "edit its manifest in /etc/kubernetes/addons, or use the provider's setting",
        ),
    },
];

/// The owner, and the sign that shows it.
pub fn owner_of(object: &Value) -> Option<(&'static Owner, String)> {
    let is_on_it = |mark: &&&str| object.label(mark).or(object.annotation(mark)).is_some();
    let has_written = |writer: &&&str| {
        let mut entries = object.items("/metadata/managedFields").iter();
        entries.any(|entry| entry["manager"] == **writer)
    };
    OWNERS.iter().find_map(|owner| {
        let mark = owner.marks.iter().find(is_on_it);
        let writer = owner.writers.iter().find(has_written);
        let sign = mark.map(|mark| format!("it has {mark}"));
        let sign = sign.or(writer.map(|name| format!("its managedFields name {name}")))?;
        Some((owner, sign))
    })
}
