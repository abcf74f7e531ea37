//! `kube_proxy_info`: what is on a node, without changing it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::carry::{self, Carry};
use super::hazards::Given;
use super::observe::{Observation, look_at_firewalls_too};
use super::options::{self, *};
use super::proxy::{Proxy, Status};
use super::purge::Options;
use super::retry::{PATIENCE, while_busy};
use super::saved::SavedRules;
use super::{add_notes, describe, explain_privileges, hazards, probe, proxy, traffic};
use crate::ansible::{Args, Kind, Module, Opt, Report};
use crate::kernel::{ipvs, modules, sysctl};
use crate::model::{Node, Portal, TCP, VirtualService};
use crate::ownership::plan::Plan;
use crate::ownership::{Mode, Policy, accepts, catalog, survey};
use crate::rollout::node_checks::{Facts, ForeignService, Process};

const MOST_SERVICES_LISTED: usize = 100;

pub const MODULE: Module = Module {
    name: "kube_proxy_info",
    about: "Report what kube-proxy has on this node, and what a purge would remove and keep.",
    options: &[
        KEEP_MODE,
        CONFIG_FILE,
        EXCLUDE_CIDRS,
        SHARED_CIDRS,
        SERVICE_CIDRS,
        KEEP_CONNECTIONS,
        KUBELET,
        hazards::NODE_ADDRESSES,
        hazards::POD_CIDRS,
        hazards::KUBELET_VERSION,
        hazards::FELIX_MOVES,
        SAVED_RULES,
        Opt::new(
            "probe",
            Kind::List(|it| probe::parse_target(it).map(drop)),
            "[]",
            "Open a TCP connection to each ADDRESS:PORT.",
        ),
        Opt::new(
            "probe_attempts",
            Kind::Int(1, 100),
            "3",
            "How often to try each, half a second apart.",
        ),
        Opt::new(
            "probe_timeout",
            Kind::Int(1, 60),
            "2",
            "Seconds to wait for each attempt.",
        ),
    ],
    returns: &[
        "modes",
        "backends",
        "found",
        "clean",
        "running",
        "processes",
        "kept",
        "sysctls",
        "kernel",
        "supported_modes",
        "relies_on_accept_rules",
        "hazards",
        "foreign_ipvs_services",
        "probes",
        "reachable",
    ],
};

pub fn run(args: &Args, report: &mut Report) -> Result<()> {
    let options = Options {
        policy: options::policy(args)?,
        patience: PATIENCE,
        keeps_connections: options::keeps_connections(args)?,
        saved_rules: options::saved_choice(args),
        ..Options::default()
    };
    answer(args, &options, report).map_err(explain_privileges)
}

fn answer(args: &Args, options: &Options, report: &mut Report) -> Result<()> {
    let (seen, plan) = while_busy(PATIENCE, || look_at_firewalls_too(&options.policy))?;
    let (node, policy) = (&seen.node, &options.policy);
    let given = Given::in_args(args);
    let mut facts = facts(&seen, &plan, options, &given, report)?;
    SavedRules::on(node, &plan, options, report).warn(report);
    let of_removal = facts.hazards.entry("remove".into()).or_default();
    of_removal.extend(traffic::recall(node, &given.pods)?.warnings()?);
    let (modes, backends) = survey::modes_and_backends(node, &plan);
    report.set("modes", modes);
    report.set("backends", backends);
    report.set("sysctls", sysctls()?);
    let relied_on = node
        .tables
        .iter()
        .zip(&plan.tables)
        .flat_map(|(table, doomed)| {
            accepts::relied_on(node, table, |chain| doomed.disconnects(table, chain))
        });
    report.set("relies_on_accept_rules", relied_on.collect::<Vec<_>>());
    let probes = probes(args, node, &plan, policy);
    report.set("reachable", probes.iter().all(|probe| probe["ok"] == true));
    report.set("probes", probes);
    report.set("found", facts.found);
    report.set("clean", facts.clean);
    report.set("running", !facts.processes.is_empty());
    report.set("processes", facts.processes);
    report.set("kernel", facts.kernel);
    report.set("supported_modes", facts.supported_modes);
    report.set("hazards", facts.hazards);
    report.set("foreign_ipvs_services", facts.foreign_ipvs_services);
    Ok(())
}

/// What a rollout's checks go by. `report` gets the message, `kept` and the warnings.
pub fn facts(
    seen: &Observation,
    plan: &Plan,
    options: &Options,
    given: &Given,
    report: &mut Report,
) -> Result<Facts> {
    let (node, policy, options) = (&seen.node, &options.policy, &options.preview());
    add_notes(report, &plan.notes);

    let mut tally = Report::default();
    describe::count(node, plan, &mut tally);
    let mut carry = Carry::new(options);
    let unneeded = carry.tidy(report)?;
    carry.warn_of_losses(report);
    carry::yield_sockets(options, report)?;
    unneeded.count(&mut tally);
    let mut proxies = Vec::new();
    for proxy in proxy::running()? {
        proxies.push((proxy.status()?, proxy));
    }
    let processes: Vec<_> = proxies.iter().map(describe_process).collect();
    let running = if processes.is_empty() {
        "does not run"
    } else {
        "runs"
    };
    let found = describe::summary(&tally).unwrap_or("nothing".into());
    report.msg = format!("kube-proxy {running} here, and a purge would remove {found}.");

    let hazards = hazards::find(node, &proxies, options, given)?;
    Ok(Facts {
        found: tally.removed.unwrap_or_default(),
        clean: plan.is_empty() && unneeded.is_empty(),
        processes,
        kernel: modules::release(),
        supported_modes: supported_modes(seen.ruleset.is_some()),
        foreign_ipvs_services: foreign_services(node, plan, policy),
        hazards: hazards
            .into_iter()
            .map(|(change, it)| (change.into(), it))
            .collect(),
    })
}

pub fn foreign_services(node: &Node, plan: &Plan, policy: &Policy) -> Vec<ForeignService> {
    let found = survey::foreign_services(node, plan, policy).into_iter();
    let listed = found.take(MOST_SERVICES_LISTED);
    let describe = |(service, excluded): (VirtualService, bool)| ForeignService {
        service: service.to_string(),
        excluded,
    };
    listed.map(describe).collect()
}

fn describe_process((status, proxy): &(Status, Proxy)) -> Process {
    let programs = proxy.programs().into_iter();
    Process {
        pid: proxy.pid(),
        started_by: proxy.starter.name(),
        is_foreign: (proxy.starter != proxy::Starter::Unknown)
            .then_some(proxy.starter != proxy::Starter::DaemonSet),
        detail: proxy.starter.to_string(),
        mode: status.mode,
        synced: status.synced,
        programs: Some(programs.map(|(name, path)| (name.into(), path)).collect()),
        path: proxy.search_path(),
    }
}

fn sysctls() -> Result<BTreeMap<&'static str, String>> {
    let mut values = BTreeMap::new();
    for name in catalog::SYSCTLS {
        values.extend(sysctl::read(name)?.map(|value| (*name, value)));
    }
    Ok(values)
}

/// The modes for which this kernel has the subsystem, built in or as a module.
fn supported_modes(has_nftables: bool) -> Vec<Mode> {
    const OLDEST_FOR_NFTABLES_MODE: (u32, u32) = (5, 13);
    let has_nftables = has_nftables || modules::is_loadable("nf_tables");
    let has_legacy = std::path::Path::new("/proc/net/ip_tables_names").exists()
        || modules::is_loadable("ip_tables");
    let support = [
        (Mode::Iptables, has_nftables || has_legacy),
        (
            Mode::Ipvs,
            ipvs::is_loaded() || modules::is_loadable("ip_vs"),
        ),
        (
            Mode::Nftables,
            has_nftables && modules::is_at_least(OLDEST_FOR_NFTABLES_MODE),
        ),
    ];
    support
        .into_iter()
        .filter(|(_, supported)| *supported)
        .map(|(mode, _)| mode)
        .collect()
}

fn probes(args: &Args, node: &Node, plan: &Plan, policy: &Policy) -> Vec<Value> {
    let targets: Vec<_> = args
        .list("probe")
        .unwrap_or_default()
        .into_iter()
        .flat_map(probe::parse_target)
        .collect();
    if targets.is_empty() {
        return Vec::new();
    }
    let failures = probe::failures(
        &targets,
        args.number("probe_attempts"),
        args.seconds("probe_timeout"),
    );
    let is_served = survey::served_by_proxy(node, plan, policy);
    let describe = |(target, failure): (&std::net::SocketAddr, Option<String>)| {
        let portal = Portal {
            address: target.ip(),
            protocol: TCP,
            port: target.port(),
        };
        json!({
            "target": target.to_string(),
            "ok": failure.is_none(),
            "error": failure.unwrap_or_default(),
            "served_by_kube_proxy": is_served(portal),
        })
    };
    targets.iter().zip(failures).map(describe).collect()
}
