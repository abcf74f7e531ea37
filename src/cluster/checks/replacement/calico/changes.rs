//! What a change of kube-proxy means to Calico. Felix adapts its own rules to kube-proxy's mode.

use super::{FELIX, installation};
use crate::cluster::checks::replacement::{Agent, CHECK, agents};
use crate::cluster::checks::{Findings, some_of, warn_if_forbidden};
use crate::cluster::objects::Node;
use crate::ownership::Mode;

/// `to` is the new mode, or `None` for a removal.
pub fn check(agent: &Agent, from: Option<Mode>, to: Option<Mode>, findings: &mut Findings) {
    if from == to {
        return;
    }
    warn_if_forbidden(
        agent.cluster,
        FELIX,
        "what the change means to Calico",
        findings,
    );
    let (with_ebpf, without): (Vec<_>, Vec<_>) = agent.nodes().partition(|it| agent.is_on(it));
    match to {
        None => check_removal(agent, from, &with_ebpf, &without, findings),
        Some(_) => check_start(agent, &with_ebpf, to, findings),
    }
}

/// For nodes on which kube-proxy is about to start in that mode.
pub fn check_start(agent: &Agent, nodes: &[&Node], mode: Option<Mode>, findings: &mut Findings) {
    let with_ebpf = some_of(
        nodes
            .iter()
            .filter(|it| agent.is_on(it))
            .map(|it| it.name()),
    );
    if mode == Some(Mode::Ipvs) && !with_ebpf.is_empty() {
        findings.refuse(
            CHECK,
            format!("{ENDLESS_RESTARTS} (on {with_ebpf})"),
            "Turn eBPF off first, or name another mode in unproxy_mode",
        );
    }
}

const ENDLESS_RESTARTS: &str =
    "Calico's eBPF data plane cannot run beside kube-proxy in IPVS mode: Felix restarts endlessly";

fn check_removal(
    agent: &Agent,
    from: Option<Mode>,
    with_ebpf: &[&Node],
    without: &[&Node],
    findings: &mut Findings,
) {
    // Beside another product, Calico may be there only for its policies.
    let is_alone = agents(agent.cluster).all(|it| it.is(agent.product));
    if with_ebpf.is_empty() && !is_alone {
        return;
    }
    if from == Some(Mode::Ipvs) {
        findings.refuse(
            CHECK,
            ENDLESS_RESTARTS,
            "With eBPF off, run switch_mode to iptables or nftables. Then turn eBPF on, and remove \
             kube-proxy",
        );
    }
    if installation(agent, "kubeProxyManagement") == "Enabled" {
        findings.refuse(
            CHECK,
            "Tigera's operator manages kube-proxy: it stops it on all nodes at once when eBPF is \
             on, and is Degraded without its DaemonSet",
            "Set calicoNetwork.kubeProxyManagement to Disabled in the Installation",
        );
    }
    if !with_ebpf.is_empty() && !without.is_empty() {
        findings.warn(format!(
            "Calico does not support a cluster in which only some nodes use eBPF, and node ports \
             may fail between the two kinds. It is off on {}.",
            some_of(without.iter().map(|it| it.name()))
        ));
    }
}
