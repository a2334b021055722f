//! Lets one thread at a time at a team.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use sidestep::gpu::Device;
use sidestep::raw::{self, util::lock};
use sidestep::{Result, Team};

use crate::args::Reader;
use crate::status::invalid;

/// Where a team's handle and its persistent requests find it, until it is destroyed.
#[derive(Clone)]
pub(crate) struct TeamLock(Arc<Locks>);

struct Locks {
    state: Mutex<Option<TeamState>>,
    /// Held around `state` by whoever only reads, so that a call can tell it from another call and wait.
    observer: Mutex<()>,
}

pub(crate) struct TeamState {
    pub team: Team,
    pub reader: Reader,
    pub device: Option<Device>,
}

type Guard<'a> = MutexGuard<'a, Option<TeamState>>;

impl TeamLock {
    pub(crate) fn new(team: Team) -> Self {
        let state = Mutex::new(Some(TeamState { team, reader: Reader::default(), device: None }));
        Self(Arc::new(Locks { state, observer: Mutex::new(()) }))
    }

    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut TeamState) -> Result<T>) -> Result<T> {
        self.lock()?.as_mut().map_or_else(destroyed, work)
    }

    /// Runs a step of a collective call. If that fails, so does the team.
    #[inline(always)]
    pub(crate) fn collective(&self, step: impl FnOnce(&mut TeamState) -> Result<()>) -> Result<()> {
        self.with(|state| step(state).map_err(|error| raw::refuse(&mut state.team, error)))
    }

    /// Makes no call fail, as its peers would wait for it.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Team) -> T) -> Result<T> {
        let _observer = lock(&self.0.observer);
        let guard = self.try_lock().map_or_else(taken, Ok)?;
        guard.as_ref().map_or_else(destroyed, |state| Ok(read(&state.team)))
    }

    /// Drops the team.
    pub(crate) fn destroy(&self) -> Result<()> {
        *self.lock()? = None;
        Ok(())
    }

    /// Calls from two threads would have no order that the peers could share, so none waits.
    #[inline]
    fn lock(&self) -> Result<Guard<'_>> {
        self.try_lock().map_or_else(|| self.lock_after_observer(), Ok)
    }

    #[cold]
    fn lock_after_observer(&self) -> Result<Guard<'_>> {
        let _observer = lock(&self.0.observer);
        self.try_lock().map_or_else(taken, Ok)
    }

    #[inline]
    fn try_lock(&self) -> Option<Guard<'_>> {
        match self.0.state.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

fn taken<T>() -> Result<T> {
    invalid("another thread is in a call on this team")
}

fn destroyed<T>() -> Result<T> {
    invalid("the team has been destroyed")
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_call_waits_for_a_reader_and_not_for_another_call() {
        let lock = TeamLock::new(Team::threads(1, Default::default()).unwrap().remove(0));
        let call = || lock.with(|_| Ok(()));
        thread::scope(|scope| {
            let during_a_read = lock.read(|_| {
                let caller = scope.spawn(call);
                thread::sleep(Duration::from_millis(50));
                caller
            });
            during_a_read.unwrap().join().unwrap().unwrap();

            let during_a_call = lock.with(|_| scope.spawn(call).join().unwrap());
            assert!(during_a_call.unwrap_err().to_string().contains("another thread"));
        });
    }
}
