//! Where kube-proxy's chains lead, for finding them on a node that has too many to list.

use anyhow::Result;

use crate::kernel::nftables::{Hints, Interest, Missed, Ruleset, is_worth_walking};
use crate::model::{Chain, Table};
use crate::ownership::catalog;

/// Which chains of a large table must be found.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Wanted {
    #[default]
    All,
    /// All, but for those that nothing jumps to in a table with very many.
    Preview,
    Reachable,
    /// Those that packets pass before they reach a Service's own.
    Entrances,
}

/// Fills in the chains, without their rules, of tables of one family.
pub fn find(ruleset: &mut Ruleset, tables: &mut [Table], wanted: Wanted) -> Result<()> {
    let objects = tables.first().map_or(0, |it| ruleset.objects_beside(it));
    if !is_worth_walking(objects) {
        return ruleset.read_chains(tables, None);
    }
    let known = catalog::CHAINS.iter().chain(catalog::KUBELET_CHAINS);
    let starts: Vec<_> = known.map(|it| it.name).chain(Chain::BUILT_IN).collect();
    let hints = Hints {
        starts: &starts,
        interest: match wanted {
            Wanted::Entrances => {
                |name| catalog::per_service_rank(name).map_or(Interest::All, |_| Interest::Name)
            }
            _ => interest,
        },
        missed: match wanted {
            Wanted::All => Missed::Listed,
            Wanted::Preview => Missed::Counted,
            Wanted::Reachable | Wanted::Entrances => Missed::Left,
        },
    };
    ruleset.read_chains(tables, Some(&hints))
}

/// Most chains are endpoints', and those jump only to a chain with a fixed name.
fn interest(chain: &str) -> Interest {
    match catalog::per_service_rank(chain) {
        Some(rank) if rank + 1 == catalog::PER_SERVICE_CHAINS.len() => Interest::Name,
        Some(_) => Interest::Jumps,
        None => Interest::All,
    }
}
