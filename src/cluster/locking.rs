//! Taking, keeping and freeing the Lease, always by the API server's clock.

use std::cell::Cell;
use std::os::fd::AsFd;

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::api::Forbidden;
use super::objects::lease::{self, Claim, Denial};
use super::server::Server;

pub enum Lock {
    /// It was free, or its holder has to give way.
    Taken,
    Renewed,
    Denied(Denial),
    Forbidden,
}

/// What `take` would come to.
pub fn look(server: &dyn Server, claim: &Claim) -> Result<Lock> {
    verdict(server.get(&lease::target()).and_then(|found| {
        let was_ours = found.as_ref().is_some_and(|it| claim.is_holder(it));
        claim.take(found, server.now()).map_err(|it| anyhow!(it))?;
        Ok(was_ours)
    }))
}

pub fn take(server: &dyn Server, claim: &Claim) -> Result<Lock> {
    let was_ours = Cell::new(false);
    let written = server.write(&lease::target(), &|found| {
        was_ours.set(found.as_ref().is_some_and(|it| claim.is_holder(it)));
        claim.take(found, server.now()).map_err(|it| anyhow!(it))
    });
    verdict(written.map(|()| was_ours.get()))
}

fn verdict(was_ours: Result<bool>) -> Result<Lock> {
    match was_ours {
        Ok(true) => Ok(Lock::Renewed),
        Ok(false) => Ok(Lock::Taken),
        Err(error) if error.is::<Forbidden>() => Ok(Lock::Forbidden),
        Err(error) => error.downcast().map(Lock::Denied),
    }
}

/// Within a wait, which only another live run ends. A Lease that is gone stays so, for the next call to see.
pub fn renew(server: &dyn Server, claim: &Claim) -> Result<()> {
    let renewed = match look(server, claim) {
        Ok(Lock::Renewed) if !is_orphaned() => take(server, claim),
        other => other,
    };
    match renewed {
        Ok(Lock::Denied(denial)) => Err(anyhow!(denial)),
        _ => Ok(()),
    }
}

/// A user who may not delete it lets it expire at once.
pub fn release(server: &dyn Server, id: &str) -> Result<()> {
    let claim = Claim {
        id: id.into(),
        seconds: 1,
        ..Claim::default()
    };
    let found = server.get(&lease::target())?;
    if !found.is_some_and(|it| claim.is_holder(&it)) {
        return Ok(());
    }
    match server.delete(&lease::target()) {
        Err(error) if error.is::<Forbidden>() => take(server, &claim).map(drop),
        outcome => outcome,
    }
}

/// Whether nobody is left to read the result, as when the controller was killed.
fn is_orphaned() -> bool {
    let output = std::io::stdout();
    let mut watched = [PollFd::new(output.as_fd(), PollFlags::empty())];
    poll(&mut watched, PollTimeout::ZERO) == Ok(1)
}
