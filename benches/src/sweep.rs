//! Measures one size: the sides in turns, on fresh data that is then checked.

use std::fmt;
use std::time::Duration;

use sidestep::raw::{Blocks, CollArgs, Placement, Selection};
use sidestep::{Team, raw};

use crate::buffers::Buffers;
use crate::failure::Failure;
use crate::gpu::Gpu;
use crate::host::HostCall;
use crate::job::Job;
use crate::options::Options;
use crate::packets::{self, Packets};
use crate::pattern::{Pattern, Shape};
use crate::payload::Payload;
use crate::statistics::Times;
use crate::stopwatch::Stopwatch;
use crate::tune::Candidate;
use crate::turns::{self, TIME_PER_SIZE};

const COUNTED_CALLS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Host,
    Sidestep,
    Trying(Candidate),
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("the host MPI"),
            Self::Sidestep => f.write_str("Sidestep"),
            Self::Trying(mode @ Candidate::Cma(_)) => write!(f, "SIDESTEP_CMA={mode}"),
            Self::Trying(choice) => write!(f, "the choice `{choice}`"),
        }
    }
}

#[derive(Clone, Copy, serde::Serialize)]
pub(crate) struct Row {
    pub(crate) bytes: usize,
    /// Timed calls of each side.
    pub(crate) calls: usize,
    pub(crate) host: Option<Times>,
    pub(crate) sidestep: Times,
    pub(crate) speedup: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) packets: Option<Packets>,
}

pub(crate) struct Sweep<'a> {
    pub(crate) job: &'a Job,
    /// Declared before the buffers, which it has pinned.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) buffers: Buffers,
    pub(crate) stopwatch: Stopwatch,
    pub(crate) burst: u32,
    pub(crate) machines: usize,
    pub(crate) calls_made: u64,
}

impl Sweep<'_> {
    /// Collective. Times `team` against the host, if there is one.
    pub(crate) fn measure(
        &mut self,
        team: &mut Team,
        &Options { pattern, calls, packets, .. }: &Options,
        bytes: usize,
    ) -> Result<Row, Failure> {
        let shape = pattern.shape(self.job.rank(), self.job.size(), bytes);
        let mut sides = Vec::from_iter(self.job.host().map(|_| (Side::Host, None)));
        sides.push((Side::Sidestep, Some(&mut *team)));
        let (calls, mut times) = self.in_turns(&shape, &mut sides, calls, TIME_PER_SIZE)?;
        let (sidestep, host) = (times.pop().expect("Sidestep is a side"), times.pop());
        let speedup = host.map(|host| host.median_us / sidestep.median_us);
        let packets = packets.then(|| self.count_packets(&shape, team)).transpose()?;
        Ok(Row { bytes, calls, host, sidestep, speedup, packets })
    }

    /// Collective. The difference between two bursts leaves out the packets of the barriers.
    fn count_packets(&mut self, shape: &Shape, team: &mut Team) -> Result<Packets, Failure> {
        let host = self.job.host().map(|_| HostCall::new(shape));
        let mut count = |side, mut team: Option<&mut Team>| -> Result<f64, Failure> {
            let mut sent = [packets::sent(self.job); 3];
            for (burst, sent) in [1, 1 + COUNTED_CALLS].into_iter().zip(&mut sent[1..]) {
                self.checked_call(shape, (side, burst), team.as_deref_mut(), host.as_ref())?;
                *sent = packets::sent(self.job);
            }
            Ok((sent[2] - 2 * sent[1] + sent[0]) as f64 / f64::from(COUNTED_CALLS))
        };
        let sidestep = count(Side::Sidestep, Some(team))?;
        Ok(Packets { sidestep, host: host.as_ref().map(|_| count(Side::Host, None)).transpose()? })
    }

    /// Collective: [`turns::take`], where a side without a team calls the host.
    pub(crate) fn in_turns(
        &mut self,
        shape: &Shape,
        sides: &mut [(Side, Option<&mut Team>)],
        calls: Option<u32>,
        time: Duration,
    ) -> Result<(usize, Vec<Times>), Failure> {
        let host = self.job.host().map(|_| HostCall::new(shape));
        turns::take(self.job, sides, calls, time, |(side, team)| {
            self.checked_call(shape, (*side, self.burst), team.as_deref_mut(), host.as_ref())
        })
    }

    /// Makes the team's call, or else the host's, `burst` times, and returns its mean nanoseconds.
    fn checked_call(
        &mut self,
        shape: &Shape,
        (side, burst): (Side, u32),
        mut team: Option<&mut Team>,
        host: Option<&HostCall>,
    ) -> Result<i64, Failure> {
        self.calls_made += 1;
        let (call, rank) = (self.calls_made, self.job.rank());
        let (send, receive) = self.buffers.cut(shape);
        fill(shape, (call, rank), send);
        self.gpu.iter().try_for_each(|gpu| gpu.load(send))?;
        let mut once = || match (team.as_deref_mut(), host, &mut self.gpu) {
            (Some(team), _, Some(gpu)) => gpu.alltoall(team, shape),
            (Some(team), host, None) => match host {
                Some(host) if leaves_to_host(team, shape) => host.call(send, receive),
                _ => Ok(alltoall(team, shape, send, receive)?),
            },
            (None, Some(host), Some(gpu)) => {
                gpu.through_host((send, receive), |send, receive| host.call(send, receive))
            }
            (None, Some(host), None) => host.call(send, receive),
            (None, None, _) => unreachable!("only a job with a host has it as a side"),
        };
        let nanoseconds = self.stopwatch.time(self.job, || (0..burst).try_for_each(|_| once()))?;
        self.gpu.iter().try_for_each(|gpu| gpu.fetch(receive))?;
        check(shape, (call, rank), receive, side)?;
        Ok(nanoseconds / i64::from(burst))
    }
}

/// As the MPI library does, so that a settings file has the same effect here.
#[inline]
fn leaves_to_host(team: &mut Team, shape: &Shape) -> bool {
    let blocks = Blocks::dense(std::ptr::null_mut(), shape.send[0].len());
    // SAFETY: no call is made with them.
    let args = unsafe { CollArgs::new(raw::Form::Even, Placement::Separate, blocks, blocks) };
    shape.pattern == Pattern::Alltoall && raw::select(team, &args) == Selection::Host
}

#[inline]
pub(crate) fn alltoall(
    team: &mut Team,
    shape: &Shape,
    send: &[u8],
    receive: &mut [u8],
) -> sidestep::Result<()> {
    match shape.pattern {
        Pattern::Alltoall => team.alltoall(send, receive),
        _ => team.alltoallv(send, &shape.send, receive, &shape.receive),
    }
}

pub(crate) fn fill(shape: &Shape, (call, rank): (u64, usize), send: &mut [u8]) {
    for (to, block) in shape.send.iter().enumerate() {
        Payload { call, from: rank, to }.fill(&mut send[block.clone()]);
    }
}

pub(crate) fn check(
    shape: &Shape,
    (call, rank): (u64, usize),
    receive: &[u8],
    side: Side,
) -> Result<(), Failure> {
    for (from, block) in shape.receive.iter().enumerate() {
        if let Some(offset) =
            (Payload { call, from, to: rank }).first_wrong(&receive[block.clone()])
        {
            let (side, length) = (side.to_string(), block.len());
            return Err(Failure::WrongData { side, from, offset, length });
        }
    }
    Ok(())
}
