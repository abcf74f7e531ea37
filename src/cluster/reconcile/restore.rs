//! A restore: its checks, its change and its end. It has no rollback.
//!
//! The objects come back from the backup if they are gone, and each batch loses the label that kept
//! kube-proxy off it. At the end, so do the nodes that no batch could take.

use anyhow::Result;

use super::members::Members;
use super::procedure::{Aim, Checked, Procedure, View, Words};
use super::{Member, half_done};
use crate::cluster::objects::Node;
use crate::cluster::objects::rollout::REMOVAL;
use crate::cluster::plans::{self, Names, Plan, Request, labelled, names, those};
use crate::cluster::preflight;
use crate::cluster::server::Needs;
use crate::rollout::lifecycle::State;
use crate::rollout::progress::{Change, Progress};
use crate::rollout::run::Run;
use crate::rollout::some_of;

pub struct Restoration;

impl Procedure for Restoration {
    fn reads_every_node(&self) -> bool {
        true
    }

    fn aim(&self, view: View) -> Result<Aim> {
        let mode = plans::restore::mode(view.cluster, view.members.settings().mode);
        // A config that cannot be read has had its warning, and the plan refuses a bad override.
        let (mode, overrides) = (mode.unwrap_or_default(), &view.members.settings().overrides);
        let saved = view.cluster.proxy_config().unwrap_or_default();
        let saved = saved.filter(|_| view.cluster.daemon_set().is_none());
        let merged = saved.and_then(|config| config.with(overrides).ok());
        Ok(Aim {
            mode,
            overrides: overrides.clone(),
            wanted_config: merged
                .zip(mode)
                .map(|(config, mode)| config.with_mode(mode)),
            ..Aim::default()
        })
    }

    fn pending(&self, view: View) -> Result<Names> {
        let is_marked = |node: &Node| view.cluster.progress(REMOVAL, node) != Progress::Untouched;
        Ok(names(&those(&labelled(view.cluster, REMOVAL), is_marked)))
    }

    fn changes(&self, view: View, pending: &Names) -> Result<Vec<Option<Change>>> {
        let change = |Member { host, .. }: &Member| {
            let is_due = host.spec.runs_kube_proxy || pending.contains(&host.spec.node);
            is_due.then_some(Change::Restore)
        };
        Ok(view.members.iter().map(change).collect())
    }

    fn check(&self, view: View) -> Result<Checked> {
        let due = view.due(|_| true);
        let mut request = view.request(&[due.clone(), absent(view)].concat());
        request.nodes = request.nodes.filter(|_| !view.whole_fleet);
        let mut plan = plan(view, &request, Names::new())?;
        preflight::restore(view.cluster, &due, view.run.mode, &mut plan);
        let unbatched =
            &(&plan.down | &plan.awaited().into_iter().cloned().collect()) - &names(&due);
        Ok(Checked {
            afterwards: (!unbatched.is_empty()).then(|| {
                format!(
                    "Last part: kube-proxy also comes back, with no probe, on {}",
                    some_of(unbatched)
                )
            }),
            plan,
            goes_back: true,
            ..Checked::default()
        })
    }

    fn batch_needs(&self, members: &Members) -> Needs {
        Needs {
            hazards: members.have_a_replacement_in_ipvs(),
            ..Needs::default()
        }
    }

    fn begin(&self, view: View, nodes: &[&Node]) -> Result<Plan> {
        match nodes {
            [] => Ok(Plan::default()),
            _ => plan(view, &view.batch_request(nodes), names(nodes)),
        }
    }

    /// Nodes that are down, or not in the inventory, get kube-proxy back too.
    fn last_steps(&self, view: View) -> Result<Plan> {
        let absent = absent(view);
        let mut request = view.request(&absent);
        request.nodes = request.nodes.filter(|_| !view.whole_fleet);
        request.wait = false;
        if view.whole_fleet {
            return plan(view, &request, half_done(view.cluster));
        }
        let mut plan = match absent.is_empty() {
            true => Plan::default(),
            false => plan(view, &request, half_done(view.cluster))?,
        };
        plan.pending = &(&plan.pending | &self.pending(view)?) - &names(&absent);
        plan.outcome = match plan.pending.is_empty() {
            true => "restored on all of its nodes".into(),
            false => format!("still off {}", some_of(&plan.pending)),
        };
        Ok(plan)
    }

    fn words(&self, run: &Run) -> Words {
        let mode = run.mode.map(|it| format!(", in {it} mode"));
        Words {
            change: format!("put kube-proxy back{}", mode.unwrap_or_default()),
            done: "kube-proxy is back".into(),
            command: "restore".into(),
        }
    }
}

fn plan(view: View, request: &Request, to_verify: Names) -> Result<Plan> {
    let choice = plans::restore::Choice {
        image: view.members.settings().image.as_deref(),
        mode: view.members.settings().mode,
        overrides: Some(&view.members.settings().overrides),
    };
    plans::restore::plan(view.cluster, request, &choice, to_verify)
}

/// The Nodes of the run's hosts that no batch can take.
fn absent(view: View<'_>) -> Vec<&Node> {
    let absent = view.members.in_state(State::NotReady);
    let absent = absent.chain(view.members.in_state(State::Unreachable));
    absent.filter_map(|it| it.node(view.cluster)).collect()
}
