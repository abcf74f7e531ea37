//! Which mode a config with an empty `mode` stands for. That depends on kube-proxy's release.

use anyhow::Result;

use super::observe::{has_native_table, look};
use super::proxy;
use super::retry::{PATIENCE, while_busy};
use crate::ownership::plan::Scope;
use crate::ownership::{Mode, Policy, survey};
use crate::proxy_config::ProxyConfig;

/// Only a running kube-proxy tells its release. Without one, as for an init container, the mode is
/// iptables, unless that would remove nftables mode's rules and leave the node with none.
pub fn meaning(config: &ProxyConfig, warning: &mut Option<String>) -> Result<Mode> {
    for proxy in proxy::running()? {
        if let Some(minor) = proxy.status()?.minor {
            return Ok(config.mode_in(minor));
        }
    }
    if !while_busy(PATIENCE, has_native_table)? {
        return Ok(Mode::Iptables);
    }
    let (seen, plan) = while_busy(PATIENCE, || look(&Policy::default(), Scope::Both))?;
    let (modes, _) = survey::modes_and_backends(&seen.node, &plan);
    if modes.contains(&Mode::Iptables) {
        return Ok(Mode::Iptables);
    }
    *warning = Some(
        "the config's mode is empty, which means iptables or, from Kubernetes 1.40 on, nftables. \
         The release is not known here, so nftables mode's rules stay. Name the mode in the config"
            .into(),
    );
    Ok(Mode::Nftables)
}
