//! `sidestep run --compare`: each call is made by Sidestep and by the host MPI.
//!
//! Both run on the program's own buffers, from the same contents, after the ranks have met.

mod ending;
mod snapshot;
mod table;

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use sidestep::Error;

pub(crate) use self::snapshot::Snapshot;
use self::table::{LeftOut, Row, Table};
use crate::bootstrap::HostComm;
use crate::call::{Call, Form};
use crate::communicator::Workspace;
use crate::error::{Failure, Unserved, say};
use crate::host::ErrorsReturn;
use crate::host::abi::{Family, SUCCESS};
use crate::job::Job;
use crate::{cuda, lock};

/// How many differing blocks a rank names. The table counts them all.
const MOST_NAMED: i64 = 5;

/// One process's share of the job's table.
#[derive(Default)]
pub(crate) struct Comparison {
    table: Mutex<Table>,
    /// The nanoseconds of set-up that were spent in `MPI_Init`.
    preparation: AtomicI64,
    /// The most ranks that have voted together to compare.
    widest: AtomicUsize,
    is_called_off: AtomicBool,
}

/// A communicator's part, which is the same on all its ranks.
#[derive(Default)]
pub(crate) struct Turns {
    calls: u64,
    /// The rows in which the host goes first next time. One switch for all would always give a
    /// program that alternates two sizes the same order for each.
    host_first: Vec<Row>,
}

impl Turns {
    fn is_host_first(&mut self, row: Row) -> bool {
        let place = self.host_first.iter().position(|&it| it == row);
        match place {
            Some(place) => _ = self.host_first.swap_remove(place),
            None => self.host_first.push(row),
        }
        place.is_some()
    }
}

/// A call whose arguments have been read, on a communicator that has a team.
pub(crate) struct Trial<'a> {
    pub(crate) ranks: HostComm<'a>,
    pub(crate) call: &'a Call<'a>,
    pub(crate) turns: &'a mut Turns,
    /// What reading the arguments took, which is part of Sidestep's time.
    pub(crate) reading: Duration,
    /// What forming the team took, if that was in this call.
    pub(crate) setup: Duration,
}

impl Comparison {
    /// Makes the call both ways, and leaves Sidestep's result. Collective.
    ///
    /// # Safety
    /// The workspace holds the plan of the call, which is in progress.
    pub(crate) unsafe fn make(
        &self,
        job: &Job,
        Trial { ranks, call, turns, reading, setup }: Trial<'_>,
        workspace: &mut Workspace,
        mut by_sidestep: impl FnMut(&mut Workspace) -> Result<(), Unserved>,
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        // SAFETY: the caller's promise.
        let (obstacle, longest) = unsafe { prepare(job, call, ranks.size, workspace) };
        let obstacle = obstacle.map_or(-1, |it| it as i64);
        // The rank that came last to the set-up waited for nobody, so the least time is its cost.
        let [obstacle, longest, setup] = ranks.max([obstacle, longest as i64, -nanos(setup)])?;
        turns.calls += 1;
        self.widest.fetch_max(ranks.size, Ordering::Relaxed);
        let books = || (ranks.rank == 0).then(|| lock(&self.table));
        books().iter_mut().for_each(|table| table.add_setup(-setup));
        if let Ok(obstacle) = usize::try_from(obstacle) {
            books().iter_mut().for_each(|table| table.leave_out(LeftOut::ALL[obstacle]));
            return by_sidestep(workspace);
        }

        let row = Row::new(call.form, longest as usize);
        let host_first = turns.is_host_first(row);
        let mut times = [0; 2];
        // SAFETY: the program is in a call on the communicator.
        let _muted = unsafe { ErrorsReturn::new(ranks.host, ranks.comm) }?;
        for (is_host, is_first) in [(host_first, true), (!host_first, false)] {
            let Workspace { snapshot, plan, .. } = workspace;
            // SAFETY: the caller's promise, and `prepare` has taken the snapshot.
            unsafe { if is_first { snapshot.restore(plan) } else { snapshot.swap(plan) } };
            ranks.max([0])?;
            let start = Instant::now();
            let outcome = match is_host.then(by_host) {
                None => by_sidestep(workspace),
                Some(SUCCESS) => Ok(()),
                Some(code) => Err(Unserved::Host(code)),
            };
            let time = start.elapsed() + if is_host { Duration::ZERO } else { reading };
            if outcome.as_ref().is_err_and(is_a_rank_missing) {
                return outcome;
            }
            // This also keeps the copying of early ranks out of the time of late ones.
            let [time, failures] = ranks.max([nanos(time), outcome.is_err().into()])?;
            if failures > 0 {
                return outcome;
            }
            times[usize::from(is_host)] = time;
        }
        books().iter_mut().for_each(|table| table.add(row, times));

        let Workspace { snapshot, plan, .. } = workspace;
        // SAFETY: as above.
        let differences = unsafe { snapshot.differences(plan) };
        for difference in &differences {
            if lock(&self.table).add_difference() <= MOST_NAMED {
                let [mut ours, mut theirs] = difference.values;
                if host_first {
                    (ours, theirs) = (theirs, ours);
                }
                warn(format_args!(
                    "RESULTS DIFFER in call {} ({}) on {}: byte {} of the block that rank {} has \
                     from rank {} is {ours:#04x} by Sidestep and {theirs:#04x} by the host MPI",
                    turns.calls,
                    call.form.name(),
                    ranks.description(),
                    difference.position,
                    ranks.rank,
                    difference.peer,
                ));
            }
        }
        if !host_first && !differences.is_empty() {
            // SAFETY: as above.
            unsafe { snapshot.restore(plan) };
        }
        Ok(())
    }

    pub(crate) fn note_preparation(&self, time: Duration) {
        self.preparation.store(nanos(time), Ordering::Relaxed);
    }

    /// Some rank is known not to compare, so it would never come to the table.
    pub(crate) fn call_off(&self) {
        self.is_called_off.store(true, Ordering::Relaxed);
    }
}

/// Takes the snapshot, or says why this rank cannot. Also gives the length of its longest block.
unsafe fn prepare(
    job: &Job,
    call: &Call,
    peers: usize,
    Workspace { plan, host_buffers, snapshot, .. }: &mut Workspace,
) -> (Option<LeftOut>, usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let longest = (0..peers).map(|peer| plan.blocks(peer).1.len()).max().unwrap_or(0);
        let obstacle = if !host_buffers.cover(job, call.buffers()) && cuda::has_gpu_block(job, plan)
        {
            Some(LeftOut::Gpu)
        } else if plan.is_aliased(job, call) {
            Some(LeftOut::Aliased)
        } else if plan.is_opaque() {
            Some(LeftOut::Opaque)
        } else if (call.form, peers, job.host.family) == (Form::W, 1, Family::OpenMpi) {
            Some(LeftOut::HostFault)
        } else {
            snapshot.take(plan, peers).err().map(|_| LeftOut::NoMemory)
        };
        (obstacle, longest)
    }
}

/// The ranks could then never meet again.
fn is_a_rank_missing(stop: &Unserved) -> bool {
    let Unserved::Failed(failure) = stop else { return false };
    matches!(**failure, Failure::Team(Error::PeerLost { .. } | Error::TimedOut { .. }))
}

impl HostComm<'_> {
    fn description(&self) -> String {
        match self.name() {
            name if name.is_empty() => format!("a communicator of {} ranks", self.size),
            name => format!("{name:?}"),
        }
    }
}

fn nanos(time: Duration) -> i64 {
    time.as_nanos() as i64
}
