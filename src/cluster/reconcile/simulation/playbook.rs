//! A stand-in for `roles/rollout/tasks` and the action plugins. It runs whatever stage is next.

use std::collections::BTreeMap;

use serde_json::json;

use super::api::Api;
use super::faults::Faults;
use super::node;
use super::world::World;
use crate::ansible::Report;
use crate::cluster::reconcile::reconcile;
use crate::ownership::Mode;
use crate::rollout::operation::Operation;
use crate::rollout::protocol::{Batching, Call, Next, Stage};
use crate::rollout::run::{Ended, Host, NodeTask, Run};
use crate::rollout::settings::TaskFiles;

const API_HOSTS: usize = 2;
/// As in `plugins/plugin_utils/run_state.py`.
const MOST_LOST_CALLS: u32 = 3;

/// A command line.
#[derive(Clone, Copy, Debug)]
pub struct Command {
    pub operation: Operation,
    pub mode: Mode,
    pub serial: &'static str,
    pub rehearses: bool,
    /// With task files, a drain, and restarts of the replacement's agents.
    pub controls: bool,
    pub check_mode: bool,
}

pub struct Playbook<'a> {
    pub world: &'a mut World,
    pub faults: &'a mut Faults,
    pub command: Command,
    pub id: String,
    pub run: Run,
    pub next: Next,
    if_lost: Stage,
    /// How many calls in a row no host has answered.
    pub lost: u32,
    /// The nodes that the report names when a call is lost.
    pub in_doubt: Vec<String>,
    pub hosts: BTreeMap<String, Host>,
    /// No `--limit` leaves a host out.
    pub whole_fleet: bool,
    /// Each task that ran on a node, and each call.
    pub trace: Vec<String>,
    batches: Vec<Vec<String>>,
    pub batch: Vec<String>,
    has_finished_once: bool,
}

#[derive(Debug)]
pub struct Killed;

impl<'a> Playbook<'a> {
    pub fn new(world: &'a mut World, faults: &'a mut Faults, command: Command) -> Self {
        let host = |name: &String| {
            let mut host = Host {
                name: name.clone(),
                control_plane: name == "a",
                ..Host::default()
            };
            let switches = command.operation == Operation::Switch;
            let variables = json!({
                "unproxy_node_name": name,
                "unproxy_mode": if switches { command.mode.name() } else { "" },
                "unproxy_probe": "kubernetes",
                "unproxy_probe_node_port": 30080,
                "unproxy_skip_checks": "replacement,owner",
                "unproxy_serial": command.serial,
                "unproxy_drain": command.controls,
                "unproxy_restart_agents": command.controls,
            });
            host.settings.variables = serde_json::from_value(variables).expect("a map");
            let around = [
                TaskFiles::BeforeBatch,
                TaskFiles::AfterBatch,
                TaskFiles::AlwaysAfterBatch,
            ];
            for which in around.into_iter().filter(|_| command.controls) {
                host.settings.task_files.insert(which, vec![String::new()]);
            }
            (name.clone(), host)
        };
        world.now += 1;
        Self {
            hosts: world.machines.keys().map(host).collect(),
            id: world.now.to_string(),
            run: Run::default(),
            next: Stage::Survey.into(),
            if_lost: Stage::Report,
            lost: 0,
            in_doubt: Vec::new(),
            whole_fleet: true,
            trace: Vec::new(),
            batches: Vec::new(),
            batch: Vec::new(),
            has_finished_once: false,
            world,
            faults,
            command,
        }
    }

    pub fn play(&mut self) -> Result<(), Killed> {
        self.play_until(Stage::Report)
    }

    /// Ends ahead of that stage.
    pub fn play_until(&mut self, stage: Stage) -> Result<(), Killed> {
        while self.next.stage != stage && self.next.stage != Stage::Report {
            self.on_the_hosts()?;
            self.call()?;
        }
        Ok(())
    }

    /// The part of the next stage that comes before its call.
    pub fn on_the_hosts(&mut self) -> Result<(), Killed> {
        let stage = self.next.stage;
        match stage {
            Stage::Prepare => self.own_tasks(TaskFiles::BeforeBatch),
            Stage::Watch => self.own_tasks(TaskFiles::AfterBatch),
            Stage::Close => self.own_tasks(TaskFiles::AlwaysAfterBatch),
            _ => {}
        }
        // After a lost call the specs may be out of date.
        let are_current = self.lost == 0;
        for task in stage.node_tasks().iter().filter(|_| are_current) {
            self.faults
                .between_steps(self.world, self.command, &self.run)?;
            for name in self.hosts_of(stage) {
                self.node_task(*task, &name)?;
            }
        }
        Ok(())
    }

    fn hosts_of(&self, stage: Stage) -> Vec<String> {
        match stage {
            Stage::Survey | Stage::Plan | Stage::Stop | Stage::Finish => {
                self.hosts.keys().cloned().collect()
            }
            _ => self.batch.clone(),
        }
    }

    fn own_tasks(&mut self, which: TaskFiles) {
        for name in &self.batch {
            let host = self.hosts.get_mut(name).expect("a host");
            let is_due = match which {
                TaskFiles::AlwaysAfterBatch => host.notes.contains_key(&TaskFiles::BeforeBatch),
                _ => host.spec.is_active,
            };
            if is_due {
                let ended = match self.faults.strikes(15) {
                    true => Ended::Failed("unhealthy".into()),
                    false => Ended::Passed,
                };
                host.notes.insert(which, ended);
            }
        }
    }

    fn node_task(&mut self, task: NodeTask, name: &str) -> Result<(), Killed> {
        let host = self.hosts.get_mut(name).expect("a host");
        if !self.run.has_ended && host.spec.tasks.contains(&task) {
            self.trace.push(format!("{} {name}", word(task)));
            let result = node::work(self.world, self.faults, task, &self.run, host, self.command)?;
            host.results.insert(task, result);
        }
        Ok(())
    }

    pub fn call(&mut self) -> Result<(), Killed> {
        let stage = self.next.stage;
        self.faults
            .between_steps(self.world, self.command, &self.run)?;
        if stage == Stage::Begin {
            self.in_doubt.clone_from(&self.batch);
            self.faults.hang_a_new_pod(self.world, &self.batch);
        }
        self.trace.push(word(stage));
        let is_down = self.faults.strikes(if self.lost > 0 { 2 } else { 40 });
        let mut is_answered = false;
        for attempt in 0..API_HOSTS {
            self.world.api = self.faults.of_api_host(attempt, is_down);
            is_answered = self.try_api_host(attempt);
            self.world.api = Default::default();
            if is_answered {
                break;
            }
            self.faults.kill(3)?;
        }
        for machine in self.world.machines.values_mut() {
            machine.next_pod_hangs = false;
        }
        if !is_answered {
            self.lose_call();
        } else if stage == Stage::Begin {
            self.faults.break_a_replacement(self.world);
        }
        Ok(())
    }

    pub fn lose_call(&mut self) {
        let owes_close = self.batch.iter().any(|name| {
            let has_run = |which| self.hosts[name].notes.contains_key(&which);
            has_run(TaskFiles::BeforeBatch) && !has_run(TaskFiles::AlwaysAfterBatch)
        });
        self.lost += 1;
        self.faults.gave_up |= self.lost + 1 >= MOST_LOST_CALLS;
        self.next = Next::from(match self.lost < MOST_LOST_CALLS {
            true => self.if_lost,
            false if owes_close => Stage::Close,
            false => Stage::Report,
        });
    }

    pub fn next_call(&self, attempt: usize) -> Call {
        let stage = self.next.stage;
        let hosts = self.hosts_of(stage).into_iter();
        Call {
            stage,
            operation: self.command.operation,
            batching: Batching::Planned,
            run: Some(self.run.clone()),
            hosts: hosts.map(|it| self.hosts[&it].clone()).collect(),
            batch: self.batch.clone(),
            id: self.id.clone(),
            api_hosts: API_HOSTS,
            repeated: attempt > 0 || self.lost > 0,
            may_retry: attempt + 1 < API_HOSTS || self.lost + 1 < MOST_LOST_CALLS,
            lost: (self.lost > 0).then(|| "no route to host".into()),
            whole_fleet: self.whole_fleet,
            actors: self.hosts.len() * usize::from(!self.has_finished_once),
            ..Call::default()
        }
    }

    fn try_api_host(&mut self, attempt: usize) -> bool {
        let (stage, call) = (self.next.stage, self.next_call(attempt));
        self.world.batch = Some(self.batch.clone());
        let (check_mode, mut report) = (self.command.check_mode, Report::default());
        let reply = reconcile(&Api::of(self.world), call, check_mode, &mut report);
        self.world.batch = None;
        let Ok(reply) = reply else {
            return false;
        };
        self.has_finished_once =
            stage != Stage::Survey && (self.has_finished_once || stage == Stage::Finish);
        (self.lost, self.if_lost, self.next) = (0, reply.if_lost, reply.next);
        (self.run, self.in_doubt) = (reply.run, reply.in_doubt);
        for (name, spec) in reply.specs {
            let host = self.hosts.get_mut(&name).expect("a host");
            host.results
                .retain(|task, _| spec.is_active && !spec.tasks.contains(task));
            host.notes.retain(|_, _| stage != Stage::Survey);
            host.spec = spec;
        }
        if let Some(batches) = reply.batches {
            self.batches = batches.into_iter().rev().collect();
        }
        if reply.next.is_new_batch {
            self.batch = self.batches.pop().unwrap_or_default();
            if self.batch.is_empty() {
                self.next = Stage::Finish.into();
            }
        }
        true
    }
}

fn word(name: impl serde::Serialize) -> String {
    json!(name).as_str().expect("a unit variant").into()
}
