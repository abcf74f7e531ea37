//! The endpoints that kube-proxy's rules have for one Service address.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::Result;

use super::observe::Observation;
use crate::kernel::xtables::LegacyTable;
use crate::kernel::{SetNames, ipvs};
use crate::model::{Family, Frontend, Portal, Table, Target};
use crate::ownership::plan::Plan;
use crate::ownership::{catalog, frontends, sets};

pub struct Served {
    pub endpoints: BTreeSet<SocketAddr>,
    /// `loadBalancerSourceRanges` let only some clients reach them.
    pub is_restricted: bool,
}

/// The families in which the plan removes what sends connections to endpoints.
pub fn families(seen: &Observation, plan: &Plan) -> BTreeSet<Family> {
    let tables = seen.node.tables.iter().take(plan.tables.len());
    let listed = tables
        .filter(|it| it.name == "nat")
        .flat_map(frontends::in_table);
    let mut found = BTreeSet::from_iter(listed.map(|(_, _, frontend)| frontend.family()));
    found.extend(plan.services.iter().map(|it| Family::of(it.address)));
    found.extend(&plan.native_tables);
    found
}

/// In every mode that the plan removes. `of_flows` are those that its flows lead to.
pub fn of(
    portal: Portal,
    of_flows: impl IntoIterator<Item = SocketAddr>,
    seen: &mut Observation,
    plan: &Plan,
) -> Result<Served> {
    let is_wanted = |it: Frontend| plan.still_served.local.reaches(portal, &[it].into());
    let mut found = BTreeSet::new();
    let restricted = sets::frontends(&seen.node.sets, |it| {
        catalog::checks_source_ranges(&it.name)
    });
    let mut is_restricted = restricted.contains(&Frontend::Portal(portal));
    let mut has_native_chain = false;
    if plan.services.contains(&portal) {
        let servers = ipvs::real_servers(portal)?.into_iter();
        let ready = servers.filter(|it| it.takes_new_connections);
        found.extend(ready.map(|it| it.address));
    }
    for (position, table) in seen.node.tables.iter().enumerate().take(plan.tables.len()) {
        let rules = frontends::in_table(table).filter(|(_, _, frontend)| is_wanted(*frontend));
        for start in rules.filter_map(|(chain, rule, _)| table.chains[chain].rules()[rule].jump()) {
            is_restricted |= catalog::checks_source_ranges(start);
            match (seen.legacy.get(position), &mut seen.ruleset) {
                (Some(source), _) => found.extend(in_legacy(source, table, start)?),
                (None, Some(ruleset)) => {
                    found.extend(ruleset.endpoints(table.family, &table.name, start)?)
                }
                (None, None) => {}
            }
        }
    }
    if let Some(ruleset) = &mut seen.ruleset {
        for &family in &plan.native_tables {
            let mut starts = Vec::new();
            for map in catalog::NATIVE_FRONTEND_MAPS {
                ruleset.visit_set(family, catalog::NATIVE_TABLE, map, |element| {
                    if let Target::Chain(chain) = element.target
                        && frontends::of_map_key(family, element.key).is_some_and(is_wanted)
                    {
                        starts.push(chain);
                    }
                })?;
            }
            for set in catalog::NATIVE_SOURCE_RANGE_SETS {
                ruleset.visit_set(family, catalog::NATIVE_TABLE, set, |element| {
                    is_restricted |=
                        frontends::of_map_key(family, element.key).is_some_and(is_wanted);
                })?;
            }
            has_native_chain |= !starts.is_empty();
            for start in starts {
                found.extend(ruleset.endpoints(family, catalog::NATIVE_TABLE, &start)?);
            }
        }
    }
    // A Service without endpoints has no chain, so this one has them in a shape yet to come.
    if has_native_chain && found.is_empty() {
        found.extend(of_flows);
    }
    Ok(Served {
        endpoints: found,
        is_restricted,
    })
}

/// The kernel accepts no table with a loop.
fn in_legacy(source: &LegacyTable, table: &Table, chain: &str) -> Result<Vec<SocketAddr>> {
    let mut found = Vec::new();
    if let Some(position) = table.position(chain) {
        for rule in source.blob.rules(position, &SetNames::new())? {
            found.extend(rule.endpoint.as_deref());
            if let Some(next) = rule.jump() {
                found.extend(in_legacy(source, table, next)?);
            }
        }
    }
    Ok(found)
}
