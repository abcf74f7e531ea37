//! What goes wrong during a run, and when.

use fastrand::Rng;

use super::playbook::{Command, Killed, Playbook};
use super::world::{self, ApiFaults, Kubelet, Replacement, World};
use crate::cluster::objects::{kubeadm, lease};
use crate::rollout::operation::Operation;
use crate::rollout::run::Run;

#[derive(Default)]
pub struct Faults {
    /// `None` for an undisturbed run.
    pub dice: Option<Rng>,
    pub killed: bool,
    /// The first API host's server answers each change of a Node with 500.
    pub has_a_sick_api_host: bool,
    /// A call had its last try, with no other to follow whatever became of it.
    pub gave_up: bool,
    /// Another run has come in, and may have moved any node.
    pub overtaken: bool,
}

impl Faults {
    pub fn seeded(seed: u64) -> Self {
        Self {
            dice: Some(Rng::with_seed(seed)),
            ..Self::default()
        }
    }

    /// True about once in so many times.
    pub fn strikes(&mut self, odds: u32) -> bool {
        self.dice.as_mut().is_some_and(|it| it.u32(..odds) == 0)
    }

    fn pick<'a>(
        &mut self,
        odds: u32,
        names: impl IntoIterator<Item = &'a String>,
    ) -> Option<String> {
        let names = self.strikes(odds).then(|| Vec::from_iter(names))?;
        self.dice.as_mut()?.choice(names).cloned()
    }

    pub fn kill(&mut self, odds: u32) -> Result<(), Killed> {
        self.killed = self.strikes(odds);
        if self.killed { Err(Killed) } else { Ok(()) }
    }

    pub fn of_api_host(&mut self, number: usize, all_hosts_fail: bool) -> ApiFaults {
        self.has_a_sick_api_host |= self.strikes(60);
        let fails = all_hosts_fail || self.strikes(8);
        ApiFaults {
            requests_left: self.dice.as_mut().filter(|_| fails).map(|it| it.u32(..30)),
            refuses_patches: self.has_a_sick_api_host && number == 0,
        }
    }

    pub fn guard_a_node(&mut self, world: &mut World) {
        world.guarded = self.pick(4, world.machines.keys());
    }

    pub fn hang_a_new_pod(&mut self, world: &mut World, batch: &[String]) {
        if let Some(machine) = self
            .pick(10, batch)
            .and_then(|it| world.machines.get_mut(&it))
        {
            machine.next_pod_hangs = true;
        }
    }

    /// Only where a run can still notice.
    pub fn break_a_replacement(&mut self, world: &mut World) {
        let half_done = world.machines.keys().filter(|it| world.is_half_done(it));
        if let Some(machine) = self
            .pick(8, half_done)
            .and_then(|it| world.machines.get_mut(&it))
        {
            machine.replacement_works = false;
        }
    }

    pub fn between_steps(
        &mut self,
        world: &mut World,
        command: Command,
        run: &Run,
    ) -> Result<(), Killed> {
        if let Some(name) = self.pick(40, world.machines.keys()) {
            world.machines.entry(name).or_default().unreachable ^= true;
        }
        if let Some(name) = self.pick(50, world.machines.keys()) {
            let kubelet = if self.strikes(3) {
                Kubelet::Ready
            } else {
                Kubelet::Down
            };
            world.set_kubelet(&name, kubelet);
        }
        if let Some(name) = self.pick(80, world.machines.keys().skip(1)) {
            world.leave(&name);
        }
        if self.strikes(80) {
            world.now += 1;
            world.join(
                &format!("new{}", world.now),
                Replacement::beside(command.operation),
            );
        }
        if let Some(name) = self.pick(40, world.machines.keys()) {
            world.machines.entry(name).or_default().holds_up_a_drain ^= true;
        }
        if self.strikes(150) {
            world.lease = None;
        }
        if command.operation == Operation::Remove && self.strikes(100) {
            let keeps_annotations = self.strikes(2);
            revert(world, keeps_annotations);
        }
        if run.holds_lock && self.strikes(70) {
            self.second_run(world, command);
        }
        self.kill(60)
    }

    /// It gets in only once the first has stalled for longer than its Lease.
    fn second_run(&mut self, world: &mut World, command: Command) {
        world.now += if self.strikes(2) { 3600 } else { 0 };
        let is_held = world
            .lease
            .as_ref()
            .and_then(|it| lease::holder(it, world.now + 1))
            .is_some();
        let (before, mut none) = (world.objects.clone(), Self::default());
        let mut second = Playbook::new(world, &mut none, command.reversed());
        let _ = second.play();
        let said = second.run.outcome.messages.concat();
        // One that reaches no host is refused before it asks for the Lease.
        let is_refused = said.contains("[lock]") || said.contains("[machine]");
        let stayed_out = is_refused && world.objects == before;
        world.require(stayed_out || !is_held, || {
            format!("a second run got in: {said}")
        });
        self.overtaken |= !is_held;
    }
}

/// As `kubectl rollout undo`, which keeps the annotations, or as `kubeadm upgrade`.
pub fn revert(world: &mut World, keeps_annotations: bool) {
    let Some(found) = world.objects.get_mut(&kubeadm::daemon_set()) else {
        return;
    };
    match keeps_annotations {
        true => {
            found["spec"]["template"] = world::daemon_set(world.release)["spec"]["template"].take()
        }
        false => *found = world::daemon_set(world.release),
    }
    world.reconcile();
}
