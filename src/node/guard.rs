//! Refusing to purge under the feet of a program that would write it all again, or needs it.

use anyhow::{Result, bail};

use super::observe::look;
use super::proxy::{self, Proxy};
use super::retry::{PATIENCE, while_busy};
use crate::kernel::Busy;
use crate::ownership::plan::Scope;
use crate::ownership::{Policy, survey};

/// `Busy` while kube-proxy, or a kubelet whose chains are to go, is in the way.
pub fn check(policy: &Policy, force: bool) -> Result<()> {
    if policy.kubelet
        && let Some(kubelet) = proxy::running_kubelet()?
    {
        bail!(Busy(format!(
            "kubelet runs on this node (pid {}, {}) and needs its chains. \
             Run `kubeadm reset` first, or leave `kubelet` off",
            kubelet.pid, kubelet.name
        )));
    }
    for proxy in if force { Vec::new() } else { proxy::running()? } {
        if let Some(objection) = objection(&proxy, policy)? {
            bail!(Busy(format!(
                "kube-proxy runs on this node ({proxy}){objection}. With `force: true` the purge \
                 goes ahead, and the Services that these rules serve fail on this node until \
                 kube-proxy's next full sync, which can be an hour away"
            )));
        }
    }
    Ok(())
}

fn objection(proxy: &Proxy, policy: &Policy) -> Result<Option<String>> {
    if let Some(backend) = policy.only_backend
        && proxy.avoids(backend)?
    {
        return Ok(None);
    }
    let Some(kept) = policy.keep else {
        return Ok(Some(format!(". {}", proxy.starter.remedy())));
    };
    let status = proxy.status()?;
    Ok(match status.mode {
        Some(mode) if mode == kept && status.synced && status.tells_families_apart => None,
        Some(mode) if mode == kept && status.synced => {
            let (seen, plan) = while_busy(PATIENCE, || look(policy, Scope::Both))?;
            survey::family_left_unserved(&seen.node, &plan, policy).map(|family| {
                format!(" and has written no rules for the Services of the family {family} in {kept} mode. See its log")
            })
        }
        Some(mode) if mode == kept => Some(format!(
            " and has not synced in {kept} mode. Wait until it is healthy"
        )),
        Some(mode) => Some(format!(
            " in {mode} mode, not {kept}. Restart it in the new mode first"
        )),
        None => Some(" and does not tell its mode on its metrics port. Stop it first".into()),
    })
}
