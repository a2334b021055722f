//! What a caller of `progress` needs in order to wait in its own way.

use std::sync::Arc;

use sidestep_transport::flow::Nanos;

use super::failure::Cause;
use super::{Engine, Oversubscription};
use crate::memory::Registration;

const LOOKS_PER_CLOCK_READ: u32 = 8;

/// Says for how long to go on looking while nothing moves.
#[derive(Clone, Copy)]
pub(crate) struct Spin {
    length: Nanos,
    is_on: bool,
    looks: u32,
    idle_since: Option<Nanos>,
}

impl Spin {
    pub(crate) const NONE: Self = Self::after_progress(Nanos(0));

    pub(crate) const fn from_now(length: Nanos) -> Self {
        Self { is_on: true, ..Self::after_progress(length) }
    }

    /// Spins only once something has moved.
    pub(crate) const fn after_progress(length: Nanos) -> Self {
        Self { length, is_on: false, looks: 0, idle_since: None }
    }

    /// Something has moved.
    pub(crate) fn restart(&mut self) {
        (self.is_on, self.idle_since) = (self.length > Nanos(0), None);
    }

    /// Nothing has moved. Says whether to look again at once.
    pub(crate) fn goes_on(&mut self, engine: &Engine) -> bool {
        self.is_on &= engine.oversubscription == Oversubscription::OwnCores;
        self.looks = self.looks.wrapping_add(1);
        if self.is_on && self.looks.is_multiple_of(LOOKS_PER_CLOCK_READ) {
            let now = engine.context.now();
            self.is_on = now - *self.idle_since.get_or_insert(now) < self.length;
        }
        std::hint::spin_loop();
        self.is_on
    }
}

impl Engine {
    /// Asks after the peers if it is time. Call it when idle, with `None` at first in each call.
    pub(crate) fn watch_peers(&mut self, next_check: &mut Option<Nanos>) {
        self.check_peers_when_due(next_check, self.context.now());
    }

    /// Fails the open call as if this rank had left without making it.
    pub(crate) fn give_up(&mut self) {
        self.fail(Cause::Left { rank: self.rank() });
    }

    /// Offers `registrations` to the call that `start` enters, and to no other.
    #[inline(always)]
    pub(crate) fn with_registrations<T>(
        &mut self,
        registrations: &[Arc<Registration>],
        start: impl FnOnce(&mut Self) -> T,
    ) -> T {
        if !registrations.is_empty() {
            self.registrations.extend_from_slice(registrations);
        }
        let started = start(self);
        self.registrations.clear();
        started
    }
}
