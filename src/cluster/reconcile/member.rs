//! One host of a run, with its settings read.

use crate::ansible::trace;
use crate::cluster::objects::Node;
use crate::cluster::snapshot::Snapshot;
use crate::rollout::check::Check;
use crate::rollout::lifecycle::{Event, State};
use crate::rollout::probe::{Origin, Probe, choice};
use crate::rollout::progress::Change;
use crate::rollout::run::{Course, Ended, Host, NodeResult, NodeSpec, NodeTask, Run};
use crate::rollout::settings::{Settings, TaskFiles};
use crate::rollout::verdict::Seen;

pub struct Member {
    pub host: Host,
    pub settings: Settings,
}

impl Member {
    pub fn new(mut host: Host, settings: Settings) -> Self {
        if host.spec.node.is_empty() {
            host.spec.node.clone_from(&settings.node);
        }
        Self { host, settings }
    }

    /// A peer is contacted only if it has a node port to try, or may have to confirm a silence.
    pub fn into_spec(mut self, run: &Run) -> (String, NodeSpec) {
        let spec = &self.host.spec;
        let probes = match spec.tasks.first() {
            None => &[][..],
            Some(NodeTask::After) => &choice::after_the_change(run, spec, &self.settings),
            Some(_) => &self.probes(run),
        };
        let has_clients = spec.status.traffic.before.is_some_and(|it| it.answered > 0);
        let needs_a_peer = probes.iter().any(|it| it.origin == Origin::Peer)
            || has_clients
                && spec.status.state == State::Changing
                && !self.changes(Change::HandOver);
        let spec = &mut self.host.spec;
        spec.tasks.retain(|it| needs_a_peer || !it.is_on_peer());
        spec.is_active = spec.status.state.is_active();
        if !spec.is_active {
            spec.verify.probes.clear();
        }
        (self.host.name, self.host.spec)
    }

    pub fn is(&self, state: State) -> bool {
        self.host.spec.status.state == state
    }

    /// No task follows on the host, unless the caller then orders one.
    pub fn take(&mut self, event: Event) {
        let spec = &mut self.host.spec;
        let (old, new) = (spec.status.state, spec.status.state.after(event));
        if old != new {
            trace::note(format_args!("{}: {old:?} -> {new:?}", self.host.name));
        }
        spec.status.state = new;
        spec.tasks.clear();
    }

    pub fn is_up(&self) -> bool {
        !self.is(State::Unreachable) && !self.is(State::NotReady)
    }

    /// Its verdict in the batch under way.
    pub fn is_sound(&self) -> bool {
        self.host.spec.course == Course::GoesOn && self.host.spec.status.problems.is_empty()
    }

    pub fn changes(&self, change: Change) -> bool {
        self.host.spec.change == Some(change)
    }

    pub fn node<'a>(&self, cluster: &'a Snapshot) -> Option<&'a Node> {
        cluster.node(&self.host.spec.node)
    }

    pub fn probes(&self, run: &Run) -> Vec<Probe> {
        choice::all(run, &self.host.spec, &self.settings)
    }

    pub fn checked(&self) -> Option<&NodeResult> {
        self.host.results.get(&NodeTask::Check)
    }

    /// Its check found work for a purge.
    pub fn is_dirty(&self) -> bool {
        self.checked().is_some_and(|it| it.dirty)
    }

    /// What a task found on the host, and its twin on the peer.
    pub fn seen(&self, own: NodeTask) -> Seen<'_> {
        let peer = match own {
            NodeTask::Check => NodeTask::PeerCheck,
            NodeTask::Before => NodeTask::PeerBefore,
            _ => NodeTask::PeerAfter,
        };
        Seen {
            own: self.host.results.get(&own),
            peer: self.host.results.get(&peer),
        }
    }

    /// Wherever a verdict stands, so does what was not tried for it.
    pub fn note_what_was_not_tried(&mut self, run: &Run, task: NodeTask) {
        let sample = run.samples.get(self.host.spec.sample).into_iter();
        let lines = sample.flat_map(|it| it.not_verified.iter().cloned());
        let lines = Vec::from_iter(lines.chain(self.seen(task).not_tried()));
        self.host.spec.status.not_verified.extend(lines);
    }

    /// A node that is half done, or on its way back, may be broken: that is why it goes.
    pub fn needs_baseline(&self) -> bool {
        let spec = &self.host.spec;
        let goes_on = matches!(
            spec.change,
            Some(Change::Remove | Change::Switch | Change::HandOver | Change::Clean)
        );
        goes_on && !spec.progress.is_half_done()
    }

    /// Only a word that they ended well counts: Ansible drops a host that it cannot reach.
    pub fn own_tasks_problem(&self, which: TaskFiles) -> Option<String> {
        let is_due = self.settings.has(which)
            || which == TaskFiles::AfterBatch && self.settings.pause.is_some();
        match self.host.notes.get(&which) {
            _ if self.changes(Change::HandOver) => None,
            Some(Ended::Passed) => None,
            Some(Ended::Failed(error)) => Some(error.clone()),
            None => is_due.then(|| format!("{} did not finish", which.variable())),
        }
    }

    pub fn is_kubesprays(&self, cluster_shows_it: bool) -> bool {
        let shows = cluster_shows_it || self.settings.inventory.shows_kubespray();
        self.settings.kubespray.unwrap_or(shows)
    }

    /// And wants to know that another could take its place.
    pub fn ends_a_working_pod(&self) -> bool {
        let keeps_it = self.changes(Change::Restore) || self.changes(Change::Clean);
        !keeps_it
            && !self.host.spec.progress.is_half_done()
            && self.settings.checks(Check::Scheduling)
    }

    pub fn is_prepared(&self) -> bool {
        let has_tasks = self.settings.prepares() || self.settings.has(TaskFiles::AlwaysAfterBatch);
        has_tasks && !self.changes(Change::HandOver)
    }
}
