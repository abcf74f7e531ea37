//! A plan in words and numbers, for results and `--diff`.

use std::collections::BTreeMap;

use crate::ansible::Report;
use crate::model::{Node, Table};
use crate::ownership::catalog;
use crate::ownership::chains::TablePlan;
use crate::ownership::plan::Plan;

const MOST_LISTED: usize = 20;

/// The keys of `removed`.
pub mod kind {
    use crate::model::Chain;

    pub const CHAINS: &str = "chains";
    pub const HOOKS: &str = "hooks";
    pub const RULES: &str = "rules";
    pub const NATIVE_TABLES: &str = "nftables_tables";
    pub const SETS: &str = "ipsets";
    pub const COUNTERS: &str = "counters";
    pub const FLOWS: &str = "flows";
    pub const SERVICES: &str = "ipvs_services";
    pub const LINKS: &str = "devices";
    pub const ADDRESSES: &str = "addresses";
    pub const SAVED_LINES: &str = "saved_lines";
    pub const SYSCTLS: &str = "sysctls";
    pub const CONNECTION_ROUTES: &str = "connection_routes";
    pub const CONNECTION_SOCKETS: &str = "connection_sockets";
    pub const CONNECTION_TABLES: &str = "connection_tables";

    pub fn of_rule_in(chain: &Chain) -> &'static str {
        if chain.is_built_in() { HOOKS } else { RULES }
    }
}

/// Counts all that a plan would remove.
pub fn count(node: &Node, plan: &Plan, report: &mut Report) {
    node.tables
        .iter()
        .zip(&plan.tables)
        .for_each(|(table, doomed)| count_table(table, doomed, report));
    report.count_removed(kind::NATIVE_TABLES, plan.native_tables.len());
    report.count_removed(kind::SYSCTLS, plan.close_localnet.into());
    report.count_removed(kind::SERVICES, plan.services.len());
    report.count_removed(kind::LINKS, plan.link.is_some().into());
    report.count_removed(kind::ADDRESSES, plan.addresses.len());
    report.count_removed(kind::SETS, plan.sets.len());
    report.count_removed(kind::COUNTERS, plan.counters.len());
}

pub fn count_table(table: &Table, doomed: &TablePlan, report: &mut Report) {
    report.count_removed(
        kind::CHAINS,
        doomed.fixed_chains.len() + doomed.service_chains.len(),
    );
    for (chain, _) in &doomed.rules {
        report.count_removed(kind::of_rule_in(&table.chains[*chain]), 1);
    }
}

/// "61 chains, 1 ipset", or nothing where nothing was counted.
pub fn summary(report: &Report) -> Option<String> {
    let phrase = |(kind, count): (&&str, &usize)| {
        let plural = kind.replace("ipvs_", "IPVS ").replace('_', " ");
        let ending = if *kind == kind::ADDRESSES { 2 } else { 1 };
        format!(
            "{count} {}",
            &plural[..plural.len() - if *count == 1 { ending } else { 0 }]
        )
    };
    let phrases: Vec<_> = report.removed.iter().flatten().map(phrase).collect();
    (!phrases.is_empty()).then(|| phrases.join(", "))
}

pub fn diff(node: &Node, plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    for (table, doomed) in node.tables.iter().zip(&plan.tables) {
        section(&mut lines, &table.to_string(), table_lines(table, doomed));
    }
    let native = plan
        .native_tables
        .iter()
        .map(|family| format!("table {family} {}", catalog::NATIVE_TABLE));
    section(&mut lines, "nftables", native.collect());
    section(
        &mut lines,
        "IPVS",
        abridged(
            plan.services
                .iter()
                .map(|portal| format!("service {portal}")),
        ),
    );
    let addresses = abridged(
        plan.addresses
            .iter()
            .map(|address| format!("address {}", address.net)),
    );
    section(
        &mut lines,
        &format!("device {}", catalog::IPVS_LINK),
        addresses,
    );
    let link = plan.link.map(|link| {
        format!(
            "device {} ({} addresses)",
            catalog::IPVS_LINK,
            node.addresses_on(Some(link)).count()
        )
    });
    section(&mut lines, "devices", Vec::from_iter(link));
    section(
        &mut lines,
        "ipsets",
        plan.sets.iter().map(|name| format!("set {name}")).collect(),
    );
    section(
        &mut lines,
        "nfacct",
        plan.counters
            .iter()
            .map(|name| format!("counter {name}"))
            .collect(),
    );
    if plan.close_localnet {
        section(
            &mut lines,
            "sysctls",
            vec![format!("{} = 1", catalog::ROUTE_LOCALNET)],
        );
        lines.push(format!("+ {} = 0", catalog::ROUTE_LOCALNET));
    }
    lines
}

pub fn section(lines: &mut Vec<String>, title: &str, removed: Vec<String>) {
    if !removed.is_empty() {
        lines.push(format!("@@ {title} @@"));
        lines.extend(removed.iter().map(|line| format!("- {line}")));
    }
}

pub fn abridged(lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let rest = lines
        .len()
        .checked_sub(MOST_LISTED)
        .filter(|rest| *rest > 0);
    lines
        .take(MOST_LISTED)
        .chain(rest.map(|rest| format!("... and {rest} more")))
        .collect()
}

fn table_lines(table: &Table, doomed: &TablePlan) -> Vec<String> {
    let mut rules = BTreeMap::<String, usize>::new();
    for &(chain, rule) in &doomed.rules {
        let (chain, rule) = (&table.chains[chain], &table.chains[chain].rules()[rule]);
        let noun = if chain.is_built_in() { "hook" } else { "rule" };
        let line = match (rule.jump(), rule.sets.iter().chain(&rule.counters).next()) {
            (_, Some(used)) => format!("{noun} in {} that uses {used}", chain.name),
            (target, None) => format!(
                "{noun} {} -> {}",
                chain.name,
                general_name(target.unwrap_or("a map"))
            ),
        };
        *rules.entry(line).or_default() += 1;
    }
    let mut lines: Vec<_> = rules
        .into_iter()
        .map(|(line, copies)| {
            if copies == 1 {
                line
            } else {
                format!("{line} ({copies} of them)")
            }
        })
        .collect();
    lines.extend(
        doomed
            .fixed_chains
            .iter()
            .map(|chain| format!("chain {}", table.chains[*chain].name)),
    );
    let rank = |chain: &usize| catalog::per_service_rank(&table.chains[*chain].name);
    let mut rest = doomed.service_chains.as_slice();
    while let Some(first) = rest.first() {
        let count = rest.partition_point(|chain| rank(chain) == rank(first));
        lines.push(format!(
            "chains {} ({count} of them)",
            general_name(&table.chains[*first].name)
        ));
        rest = &rest[count..];
    }
    if let count @ 1.. = table.unlisted {
        lines.push(format!(
            "any of kube-proxy's among the chains that nothing jumps to ({count}, not read)"
        ));
    }
    lines
}

/// `KUBE-SVC-*` for any one of those chains.
fn general_name(chain: &str) -> String {
    match catalog::per_service_rank(chain) {
        Some(rank) => format!("{}*", catalog::PER_SERVICE_CHAINS[rank].name),
        None => chain.to_owned(),
    }
}
