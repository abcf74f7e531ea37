//! The options that the node modules share, and the policy that they spell.

use anyhow::{Context, Result, bail, ensure};

use super::{empty_mode, files, proxy};
use crate::ansible::{Args, Kind, Opt};
use crate::ownership::{Mode, Policy, Ranges};

pub const CIDRS: Kind = Kind::List(|text| Ranges::parse_one(text).map(drop));

pub const KEEP_MODE: Opt = Opt::new(
    "keep_mode",
    Kind::Choice(&["none", "iptables", "ipvs", "nftables", "configured"]),
    "none",
    "Leave what this mode uses. `configured` takes the mode from config_file.",
);
pub const CONFIG_FILE: Opt = Opt::new(
    "config_file",
    Kind::Path,
    "",
    "A KubeProxyConfiguration. Its ipvs.excludeCIDRs join shared_cidrs.",
);
pub const EXCLUDE_CIDRS: Opt = Opt::new(
    "exclude_cidrs",
    CIDRS,
    "[]",
    "IPVS services, addresses and flows in these ranges stay.",
);
pub const SHARED_CIDRS: Opt = Opt::new(
    "shared_cidrs",
    CIDRS,
    "[]",
    "Ranges shared with another balancer: only the IPVS services in kube-proxy's sets go.",
);
pub const SERVICE_CIDRS: Opt = Opt::new(
    "service_cidrs",
    CIDRS,
    "[]",
    "IPVS services in these ranges are kube-proxy's, even where kube-ipvs0 and its sets are gone.",
);
pub const KEEP_CONNECTIONS: Opt = Opt::new(
    "keep_connections",
    Kind::Bool,
    "",
    "Keep the connections that are open through kube-proxy. By default only where kubelet runs.",
);
pub const SAVED_RULES: Opt = Opt::new(
    "saved_rules",
    Kind::Choice(&["warn", "purge"]),
    "warn",
    "With `purge`, kube-proxy's lines also leave the rule files that are loaded at boot.",
);
pub const KUBELET: Opt = Opt::new(
    "kubelet",
    Kind::Bool,
    "false",
    "Also kubelet's chains, for a node after `kubeadm reset`.",
);

/// What becomes of kube-proxy's lines in the files that are loaded at boot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SavedChoice {
    /// A module warns, and a rollout refuses.
    #[default]
    Unsaid,
    Warn,
    Purge,
}

pub fn saved_choice(args: &Args) -> SavedChoice {
    match args.text(SAVED_RULES.name) {
        Some("purge") => SavedChoice::Purge,
        _ if args.is_set(SAVED_RULES.name) => SavedChoice::Warn,
        _ => SavedChoice::Unsaid,
    }
}

/// A node that has left its cluster has no connection that is worth leaving a table for.
pub fn keeps_connections(args: &Args) -> Result<bool> {
    match args.flag_if_set(KEEP_CONNECTIONS.name) {
        Some(given) => Ok(given),
        None => Ok(proxy::running_kubelet()
            .map_err(super::explain_privileges)?
            .is_some()),
    }
}

pub fn policy(args: &Args) -> Result<Policy> {
    let kubelet = args.flag_if_set(KUBELET.name).unwrap_or_default();
    ensure!(
        !args.is_blank(KEEP_MODE.name),
        "keep_mode is empty, which to kube-proxy means its default mode and here would mean none. Name a mode, or none"
    );
    let config = args.path(CONFIG_FILE.name).map(|path| {
        files::read_config(&path)
            .with_context(|| format!("cannot use config_file {}", path.display()))
    });
    let config = config.transpose()?;
    let mut warning = None;
    let keep = match (args.text(KEEP_MODE.name), &config) {
        (Some("configured"), None) => bail!("keep_mode `configured` needs config_file"),
        (Some("configured"), Some(config)) => match config.named_mode {
            None => {
                Some(empty_mode::meaning(config, &mut warning).map_err(super::explain_privileges)?)
            }
            named => named,
        },
        (name, _) => name.and_then(Mode::named),
    };
    ensure!(
        !(kubelet && keep.is_some()),
        "`kubelet` is for a node that has left its cluster, so it cannot be combined with keep_mode"
    );
    let mut shared = ranges(args, SHARED_CIDRS.name);
    let excluded = config.into_iter().flat_map(|it| it.excluded.0);
    shared.0.extend(excluded);
    Ok(Policy {
        keep,
        warning,
        exclude: ranges(args, EXCLUDE_CIDRS.name),
        shared,
        service_ranges: ranges(args, SERVICE_CIDRS.name),
        kubelet,
        only_backend: None,
    })
}

pub fn ranges(args: &Args, name: &str) -> Ranges {
    Ranges::of_valid(&args.list(name).unwrap_or_default())
}
