//! The two cluster modules: their options, and the way from arguments to a result.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::api::Api;
use super::apply::{Executor, check_permissions};
use super::checks::{Check, Findings, config_source, conntrack_limit, some_of};
use super::fetch::Scope;
use super::locking::{self, Lock};
use super::objects::lease::Claim;
use super::plans::restore::{self, Choice};
use super::plans::switch::{Goal, Phase, Switch};
use super::plans::{self, Names, Plan, Request};
use super::preflight::{self, Dependants};
use super::server::{Needs, Server};
use super::snapshot::Snapshot;
use crate::ansible::{Args, Kind, Module, Opt, Report};
use crate::ownership::Mode;
use crate::proxy_config::{Overrides, ProxyConfig};
use crate::rollout::operation::Operation;

pub const KUBECONFIG: Opt = Opt::new(
    "kubeconfig",
    Kind::Path,
    "",
    "By default KUBECONFIG, then /etc/kubernetes/admin.conf, then ~/.kube/config.",
);
pub const CONTEXT: Opt = Opt::new(
    "context",
    Kind::Text,
    "",
    "The kubeconfig's context, if not its current one.",
);
const MODES: Kind = Kind::Choice(&["iptables", "ipvs", "nftables"]);
const NODES: Opt = Opt::new(
    "nodes",
    Kind::List(node_name),
    "",
    "Only these Nodes. By default all.",
);
const WAIT: Opt = Opt::new(
    "wait",
    Kind::Bool,
    "true",
    "Wait until the pods are gone, or Ready.",
);
const WAIT_TIMEOUT: Opt = Opt::new(
    "wait_timeout",
    Kind::Int(0, 86_400),
    "300",
    "Seconds for each wait. A failing request is tried again for as long, up to 30.",
);

pub const REMOVE: Module = Module {
    name: "kube_proxy_remove",
    about: "Takes kubeadm's kube-proxy off some nodes or out of a cluster, or puts it back.",
    options: &[
        KUBECONFIG,
        CONTEXT,
        Opt::new(
            "state",
            Kind::Choice(&["absent", "present"]),
            "absent",
            "present puts back what was removed.",
        ),
        NODES,
        Opt::new(
            "finished",
            Kind::Bool,
            "false",
            "Record that the nodes are purged and work. The objects go once all Nodes are finished.",
        ),
        Opt::new(
            "image",
            Kind::Text,
            "",
            "With state=present: the image, instead of the saved one.",
        ),
        Opt::new(
            "mode",
            MODES,
            "",
            "With state=present: the mode, instead of the saved one.",
        ),
        Opt::new(
            "skip_checks",
            Kind::ChoiceList(Check::SKIPPABLE_IN_REMOVE),
            "[]",
            "Checks to leave out.",
        ),
        Opt::new(
            "backup",
            Kind::Bool,
            "true",
            "Save the objects first, in the ConfigMap kube-system/kube-proxy-backup.",
        ),
        WAIT,
        WAIT_TIMEOUT,
    ],
    returns: &[
        "removed",
        "kept",
        "refusals",
        "mode",
        "shared_cidrs",
        "pending_nodes",
        "down_nodes",
        "awaited_nodes",
        "api_service",
        "node_addresses",
    ],
};

pub const SWITCH: Module = Module {
    name: "kube_proxy_switch",
    about: "Runs kubeadm's kube-proxy in another mode, on some nodes or on all.",
    options: &[
        KUBECONFIG,
        CONTEXT,
        Opt::new(
            "mode",
            MODES,
            "",
            "The mode to run. During a switch, the old mode takes the nodes back.",
        )
        .required(),
        Opt::new(
            "proxy_config",
            Kind::Data,
            "",
            "Settings to merge into the KubeProxyConfiguration, as a mapping or its JSON.",
        ),
        NODES,
        Opt::new(
            "finished",
            Kind::Bool,
            "true",
            "Count the nodes as done. The switch ends once all Nodes are; false keeps a rollback possible.",
        ),
        Opt::new(
            "skip_checks",
            Kind::ChoiceList(Check::SKIPPABLE_IN_SWITCH),
            "[]",
            "Checks to leave out.",
        ),
        WAIT,
        WAIT_TIMEOUT,
    ],
    returns: &[
        "kept",
        "refusals",
        "mode",
        "previous_mode",
        "shared_cidrs",
        "pending_nodes",
        "down_nodes",
        "awaited_nodes",
        "api_service",
        "node_addresses",
    ],
};

pub fn remove(args: &Args, report: &mut Report) -> Result<()> {
    report.removed = Some(BTreeMap::new());
    let (mut request, image) = (request(args), args.text("image"));
    request.backup = args.flag("backup");
    let mode = args.text("mode").and_then(Mode::named);
    let restores = args.text("state") == Some("present");
    let misuses = [
        (
            args.is_blank("state"),
            "state is empty; name absent or present",
        ),
        (image.is_some() && !restores, "image needs state=present"),
        (
            image.is_some_and(|it| it.contains(char::is_whitespace)),
            "image holds a space",
        ),
        (mode.is_some() && !restores, "mode needs state=present"),
        (request.finished && restores, "finished needs state=absent"),
        (
            request.finished && request.nodes.is_none(),
            "finished needs nodes",
        ),
    ];
    let misuses: Vec<_> = misuses.iter().filter(|it| it.0).map(|it| it.1).collect();
    ensure!(
        misuses.is_empty(),
        "bad arguments, nothing was changed: {}",
        misuses.join("; ")
    );

    // What the user may not read, or an API that is down, must not stop a call that skips its check.
    let checks_replacement = request.checks(Check::Replacement);
    let mut needs = match restores {
        true if checks_replacement => preflight::needs(Operation::Restore),
        true => Needs::default(),
        false => preflight::needs(Operation::Remove),
    };
    needs.replacements &= checks_replacement;
    let api = connect(args)?;
    let (cluster, mut plan) = planned(&api, &scope(&request), needs, |cluster| {
        describe(cluster, &request, "mode", report)?;
        match restores {
            true => restore::plan(
                cluster,
                &request,
                &Choice {
                    image,
                    mode,
                    overrides: None,
                },
                Names::new(),
            ),
            false => plans::remove::plan(cluster, &request),
        }
    })?;
    let judged = cluster.nodes().filter(|_| checks_replacement);
    if restores {
        let mode = mode.map(|it| restore::mode(&cluster, Some(it)));
        let mode = mode.transpose()?.flatten();
        mode.inspect(|it| report.set("mode", it));
        let nodes = Vec::from_iter(judged.filter(|node| request.names(node.name())));
        preflight::restore(&cluster, &nodes, mode, &mut plan);
    } else {
        let nodes = judged.filter(|node| plan.dependants.contains(node.name()));
        let dependants = Dependants {
            on_present_agents: nodes.collect(),
            ..Dependants::default()
        };
        preflight::removal(&cluster, &dependants, &request.skip_checks, &mut plan);
        preflight::advise_on_felix(&cluster, None, &mut plan);
        if let Ok(Some(config)) = cluster.proxy_config()
            && !plan.dependants.is_empty()
        {
            conntrack_limit::check(&config, &mut plan.findings);
        }
    }
    let unpurged = some_of(&plan.dependants);
    let leaves_rules = !plan.dependants.is_empty() && !request.finished;
    carry_out(plan, &api, args, report)?;
    if leaves_rules {
        let verb = if args.check_mode { "would be" } else { "are" };
        report.msg += &format!(
            " Its rules on {unpurged} {verb} frozen: they still take traffic, and follow no change of a \
             Service or pod. Next: ipvs_purge and netfilter_purge there, or the playbook \
             unproxy.kube.remove, which also verifies each node."
        );
    }
    Ok(())
}

pub fn switch(args: &Args, report: &mut Report) -> Result<()> {
    let request = request(args);
    let mode = args
        .text("mode")
        .and_then(Mode::named)
        .expect("a required option");
    report.set("mode", mode);
    let overrides = Overrides::new(args.data("proxy_config")?.unwrap_or_default())
        .context("bad arguments, nothing was changed: proxy_config")?;
    let goal = Goal { mode, overrides };
    // One of IPVS mode's hazards goes by the addresses of all Nodes.
    let scope = if mode == Mode::Ipvs {
        Scope::Cluster
    } else {
        scope(&request)
    };
    let (api, needs) = (connect(args)?, preflight::needs(Operation::Switch));
    let (cluster, mut plan) = planned(&api, &scope, needs, |cluster| {
        describe(cluster, &request, "previous_mode", report)?;
        plans::switch::plan(cluster, &request, goal.clone())
    })?;
    if let Some(switch) = Switch::to(goal, &cluster, &mut Findings::default())? {
        if switch.phase == Phase::Forward {
            report_shared_ranges(&cluster, Some(switch.wanted_config()), report);
        }
        preflight::switch(&cluster, &switch, &mut plan);
        preflight::advise_on_felix(
            &cluster,
            Some(cluster.mode_of(switch.wanted_config())),
            &mut plan,
        );
        switch.check_plain_restart(&mut plan);
    }
    carry_out(plan, &api, args, report)
}

fn node_name(word: &str) -> Result<(), String> {
    let is_allowed = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-' | '.');
    match word.len() <= 253 && word.chars().all(is_allowed) {
        true => Ok(()),
        false => Err("is not a Node's name: those have only a-z, 0-9, '-' and '.'".into()),
    }
}

fn request(args: &Args) -> Request<'_> {
    Request {
        nodes: args.list("nodes"),
        finished: args.flag("finished"),
        skip_checks: args.list("skip_checks").unwrap_or_default(),
        wait: args.flag("wait"),
        within: None,
        backup: false,
    }
}

/// `pending_nodes` needs the labels of the nodes that are not named.
fn scope(request: &Request) -> Scope {
    request.nodes.as_ref().map_or(Scope::Cluster, |nodes| {
        Scope::BatchAndLabels(nodes.iter().map(|it| (*it).to_owned()).collect())
    })
}

/// The call that leaves no node pending may end the rollout, which concerns the whole cluster.
fn planned(
    server: &dyn Server,
    scope: &Scope,
    needs: Needs,
    mut plan: impl FnMut(&Snapshot) -> Result<Plan>,
) -> Result<(Snapshot, Plan)> {
    let cluster = server.snapshot(scope, needs)?;
    let first = plan(&cluster)?;
    if cluster.batch.is_none() || !first.pending.is_empty() {
        return Ok((cluster, first));
    }
    drop(cluster);
    planned(server, &Scope::Cluster, needs, plan)
}

fn connect(args: &Args) -> Result<Api> {
    let patience = args.seconds("wait_timeout");
    Api::connect(args.path("kubeconfig"), args.text("context"), patience)
}

/// Reports what the node modules need to know, even if a check then fails.
fn describe(
    cluster: &Snapshot,
    request: &Request,
    mode_key: &str,
    report: &mut Report,
) -> Result<()> {
    // Another owner's ConfigMap has other keys, and the owner check has more to say about that.
    let config = cluster.proxy_config().unwrap_or_else(|error| {
        report.warn(format!(
            "kube-proxy's mode and excludeCIDRs are unknown: {error:#}"
        ));
        None
    });
    report.set(mode_key, config.as_ref().map(|it| cluster.mode_of(it)));
    report_shared_ranges(cluster, config.as_ref(), report);

    report.set("api_service", cluster.api_address()?);
    let address_of = |name: &&str| {
        let primary = *cluster.node(name)?.primary_addresses().first()?;
        Some(((*name).to_owned(), primary))
    };
    let named = request.nodes.iter().flatten();
    report.set(
        "node_addresses",
        named.filter_map(address_of).collect::<BTreeMap<_, _>>(),
    );
    Ok(())
}

fn report_shared_ranges(cluster: &Snapshot, config: Option<&ProxyConfig>, report: &mut Report) {
    let ranges = config.iter().flat_map(|it| &it.excluded.0);
    let on_flags = config_source::ranges_on_flags(cluster);
    report.set(
        "shared_cidrs",
        Vec::from_iter(ranges.map(ToString::to_string).chain(on_flags)),
    );
}

fn carry_out(mut plan: Plan, server: &dyn Server, args: &Args, report: &mut Report) -> Result<()> {
    plan.findings
        .skip(&args.list("skip_checks").unwrap_or_default());
    check_permissions(server, &mut plan)?;
    if plan.changes_anything()
        && let Lock::Denied(denial) = locking::look(server, &Claim::default())?
    {
        plan.findings
            .refuse(Check::Lock, denial.to_string(), "Wait until it has ended");
    }
    report.set("refusals", &plan.findings.refusals);
    report.set("pending_nodes", &plan.pending);
    report.set("down_nodes", &plan.down);
    report.set("awaited_nodes", plan.awaited());
    plan.findings.warnings.iter().for_each(|it| report.warn(it));
    if !plan.findings.refusals.is_empty() {
        let lines = plan.findings.refusals.iter();
        let lines: Vec<_> = lines.map(ToString::to_string).collect();
        bail!("refused, and nothing was changed: {}", lines.join(" "));
    }
    report.kept = plan.kept.clone();

    let executor = Executor {
        server,
        check_mode: args.check_mode,
        awaits_deletions: args.flag("wait"),
        wait_timeout: args.seconds("wait_timeout"),
        claim: None,
        renewed: server.instant().into(),
    };
    let applied = executor.run(&plan, report);
    if let Err(error) = applied.and_then(|it| it.require_success()) {
        bail!("{error:#}. Nothing is lost: run this again to go on from here");
    }
    let verb = match (report.changed, args.check_mode) {
        (false, _) => "is",
        (true, true) => "would be",
        (true, false) => "is now",
    };
    report.msg = format!("kube-proxy {verb} {}.", plan.outcome);
    Ok(())
}
