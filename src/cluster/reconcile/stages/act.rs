//! Where the nodes start kube-proxy: learning that, and the stage in which they change it.

use anyhow::Result;

use crate::cluster::checks::Findings;
use crate::cluster::plans::Plan;
use crate::cluster::reconcile::{Member, Reconciler, on_nodes, remove};
use crate::cluster::server::Needs;
use crate::ownership::Mode;
use crate::rollout::lifecycle::State;
use crate::rollout::operation::Operation;
use crate::rollout::progress::Change;
use crate::rollout::protocol::{Next, Stage};
use crate::rollout::run::{Course, NodeTask};
use crate::rollout::settings::TaskFiles;

impl Reconciler<'_> {
    /// Whether a check has found one of which the survey did not know.
    pub(in crate::cluster::reconcile) fn learn_of_proxies(&mut self) -> bool {
        let mut is_news = false;
        for member in self
            .members
            .iter_mut()
            .filter(|it| it.host.spec.proxy.is_none())
        {
            member.host.spec.proxy = member.checked().and_then(|it| it.proxy.clone());
            is_news |= member.host.spec.proxy.is_some();
        }
        self.run.is_on_nodes |= is_news;
        is_news
    }

    /// The checks of the whole cluster go by the config that has the longest way to go.
    pub(super) fn choose_a_config(&mut self) -> Result<()> {
        let asked = self.members.first().and_then(|it| it.settings.mode);
        let all = self
            .members
            .iter()
            .filter_map(|it| it.host.spec.proxy.as_ref());
        if let Some(proxy) = all.max_by_key(|it| (Some(it.mode) != asked, it.mode == Mode::Ipvs)) {
            self.run.node_config = Some((proxy.config()?, proxy.minor));
        }
        Ok(())
    }

    /// The plan refuses what cannot be written.
    pub(super) fn write_wanted_configs(&mut self) {
        let mode = self
            .run
            .mode
            .filter(|_| self.run.operation == Operation::Switch);
        for proxy in self
            .members
            .iter_mut()
            .flat_map(|it| &mut it.host.spec.proxy)
        {
            let write =
                |mode| on_nodes::wanted(proxy, &self.run, mode, &mut Findings::default()).ok();
            proxy.wanted = mode.and_then(write);
        }
    }

    /// Puts `Stage::Act` ahead of `next`, if this call has begun a change or a rollback.
    pub(in crate::cluster::reconcile) fn act_first(&mut self, next: Next) -> Next {
        if self.members.iter().all(|it| it.host.spec.acts.is_none()) {
            return next;
        }
        self.run.after_acting = next.stage;
        Stage::Act.into()
    }

    pub fn act(&mut self, acting: Vec<Option<TaskFiles>>) -> Result<Next> {
        let mut stopped = Vec::new();
        for (member, which) in self.members.iter_mut().zip(acting) {
            let Some(which) = which else {
                continue;
            };
            let problem = match member.host.results.get(&NodeTask::Act) {
                _ if member.settings.has(which) => member.own_tasks_problem(which),
                Some(result) => result.error.clone(),
                None => Some("its unit was not changed".into()),
            };
            member
                .host
                .spec
                .tasks
                .retain(|it| problem.is_none() && *it != NodeTask::Act);
            match problem {
                Some(problem) => member.host.spec.course = Course::Failed(problem),
                None if member.is(State::Changing) => stopped.push(member.host.spec.node.clone()),
                None => {}
            }
        }
        if self.members.iter().any(|it| it.settings.restart_agents) && !stopped.is_empty() {
            let cluster = self.batch_snapshot(Needs {
                replacements: true,
                hazards: false,
            })?;
            let batch = self
                .members
                .iter()
                .filter(|it| stopped.contains(&it.host.spec.node));
            let step = remove::hand_over_health_checks(self.view(&cluster), batch);
            let applied = self.apply(
                &Plan::from(Vec::from_iter(step)),
                stopped.into_iter().collect(),
            )?;
            self.note(&applied.failures);
        }
        Ok(self.run.after_acting.into())
    }
}

impl Member {
    /// For a host whose tasks after the change, or after its rollback, have just been ordered.
    pub(super) fn order_act(&mut self) {
        let spec = &mut self.host.spec;
        let Some(proxy) = &spec.proxy else { return };
        spec.acts = match (spec.change, spec.status.state) {
            (Some(Change::Remove | Change::Switch), State::Changing) => Some(TaskFiles::ApplyTasks),
            (Some(Change::Remove | Change::Switch), _) => Some(TaskFiles::RevertTasks),
            // One that runs only needs to be verified.
            (Some(Change::Restore), _) if !proxy.runs() => Some(TaskFiles::RevertTasks),
            _ => None,
        };
        spec.tasks
            .extend((spec.acts.is_some() && proxy.unit.is_some()).then_some(NodeTask::Act));
    }
}
