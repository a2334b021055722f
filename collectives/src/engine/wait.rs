//! The blocking call: progress, and what to do between looks.

use std::time::Duration;

use sidestep_transport::flow::Nanos;

use super::short::Caller;
use super::{Engine, Oversubscription, Progress};
use crate::Result;
use crate::args::CollArgs;

/// How long a rank with a core of its own waits without a system call.
const SPIN: Nanos = Nanos::micros(50);
const LOOKS_PER_CLOCK_READ: u32 = 64;
/// The host MPI may yield too, so driving it at every look would double the context switches.
pub(crate) const YIELDS_PER_HOST_CALL: u32 = 8;
const NAP: Duration = Duration::from_micros(100);
const LONG_BESIDE_NAP: Nanos = Nanos::millis(5);
const CHECK_INTERVAL: Nanos = Nanos::millis(50);

/// How a waiting rank gives way to others.
pub(crate) enum Pause {
    Yield,
    Nap,
}

impl Pause {
    #[inline(always)]
    pub(crate) fn take(self) {
        match self {
            // Unlike the standard library's, this leads through no other page of code.
            Self::Yield => rustix::thread::sched_yield(),
            Self::Nap => std::thread::sleep(NAP),
        }
    }
}

/// Unwinding would hand a buffer back to its owner while peers may still write to it.
pub(crate) struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl Engine {
    /// Runs a whole call. `drive_host` is called now and then once the spin is over.
    #[inline(always)]
    pub(crate) fn run(&mut self, args: CollArgs<'_>, drive_host: &mut dyn FnMut()) -> Result<()> {
        let (form, placement, blocks) = (args.form(), args.placement(), |peer| args.pair(peer));
        let guard = AbortOnUnwind;
        // SAFETY: the caller's promise, and `wait` sees the call out.
        let outcome = match unsafe { self.begin(form, (placement, Caller::Blocks), blocks) } {
            Progress::Done => Ok(()),
            _ => self.wait(drive_host),
        };
        std::mem::forget(guard);
        outcome
    }

    #[inline(never)]
    fn wait(&mut self, drive_host: &mut dyn FnMut()) -> Result<()> {
        let _quiet = sidestep_util::QuietFloats::enter();
        let mut looks = 0u32;
        let (mut idle_since, mut first_yield) = (None, None);
        let mut is_spinning = self.oversubscription == Oversubscription::OwnCores;
        let mut next_check = None;
        loop {
            match self.progress()? {
                Progress::Done => return Ok(()),
                Progress::Busy => {
                    idle_since = None;
                    is_spinning = self.oversubscription == Oversubscription::OwnCores;
                    continue;
                }
                Progress::Idle => looks = looks.wrapping_add(1),
            }
            if is_spinning {
                if looks.is_multiple_of(LOOKS_PER_CLOCK_READ) {
                    let now = self.context.now();
                    is_spinning = now - *idle_since.get_or_insert(now) < SPIN;
                    self.check_peers_when_due(&mut next_check, now);
                }
                std::hint::spin_loop();
                continue;
            }
            if looks.is_multiple_of(YIELDS_PER_HOST_CALL) {
                self.check_peers_when_due(&mut next_check, self.context.now());
                drive_host();
            }
            self.pause(&mut first_yield).take();
        }
    }

    /// Ranks that only yield look busy to the kernel, which then moves no work to their core. So
    /// they nap, where that is short beside both the call and what the network has queued.
    pub(crate) fn pause(&self, first_yield: &mut Option<Nanos>) -> Pause {
        if self.has_network && self.oversubscription == Oversubscription::SharedCores {
            let now = self.context.now();
            let mut estimates = self.traffic.iter().filter_map(|rail| rail.pacer.flow.estimate());
            if now - *first_yield.get_or_insert(now) >= LONG_BESIDE_NAP
                && estimates.any(|estimate| estimate >= LONG_BESIDE_NAP)
            {
                return Pause::Nap;
            }
        }
        Pause::Yield
    }

    pub(crate) fn check_peers_when_due(&mut self, next_check: &mut Option<Nanos>, now: Nanos) {
        if now >= *next_check.get_or_insert(now + CHECK_INTERVAL) {
            *next_check = Some(now + CHECK_INTERVAL);
            self.check_peers();
        }
    }
}
