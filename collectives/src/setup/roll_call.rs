//! The wait for the other ranks to come to a communicator's first call.

use sidestep_transport::flow::Nanos;

use crate::engine::wait_until;
use crate::observe::{Due, Waiting, Watchdog};
use crate::{Context, Error, Member, Result};

/// Waits until `have_come` says that all `size` ranks are in their first call on a communicator.
///
/// # Errors
/// Those of `have_come`, and a time-out.
pub fn await_joiners(
    context: &Context,
    (rank, size): (usize, usize),
    (world_rank, communicator): (usize, &str),
    have_come: &mut dyn FnMut() -> Result<bool>,
) -> Result<()> {
    let recorder = context.recorder();
    let (mut watchdog, mut key, mut next_check) = (Watchdog::default(), None, Nanos(0));
    let outcome = wait_until(&mut || {}, || {
        if have_come()? {
            return Ok(true);
        }
        let now = context.now();
        if now < next_check {
            return Ok(false);
        }
        next_check = now + Watchdog::INTERVAL;
        let due = watchdog.check(now, context.settings());
        if due == Due::Nothing {
            return Ok(false);
        }
        let (communicator, seconds) = (communicator.into(), watchdog.waited.as_secs_f64());
        let waiting = Waiting { communicator, size, call: 1, seconds, ..Waiting::default() };
        let account = format!("{} {waiting}", Member::local(rank, world_rank));
        key = recorder.joining(key, Some(waiting));
        match due {
            Due::TimeOut => return Err(Error::TimedOut { peers: Vec::new(), account }),
            Due::Warning => {
                recorder.start_write();
                sidestep_util::warn(account);
            }
            Due::Note | Due::Nothing => {}
        }
        Ok(false)
    });
    // A time-out stays in the report.
    if !matches!(outcome, Err(Error::TimedOut { .. })) {
        recorder.joining(key, None);
    }
    outcome
}
