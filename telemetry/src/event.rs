//! What Sidestep's own sinks are told, by the engine and by NCCL alike.

use std::sync::LazyLock;

/// Nanoseconds on the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub(crate) u64);

impl Time {
    #[inline]
    pub fn now() -> Self {
        Self(read(libc::CLOCK_MONOTONIC))
    }

    /// The nanoseconds since `earlier`, or 0 if it is later.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub(crate) fn unix(self) -> u64 {
        static OFFSET: LazyLock<u64> =
            LazyLock::new(|| read(libc::CLOCK_REALTIME).wrapping_sub(Time::now().0));
        self.0.wrapping_add(*OFFSET)
    }
}

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to the output.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// One rank's place in a communicator.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// The same on every rank, and different for every communicator.
    pub hash: u64,
    pub rank: usize,
    pub size: usize,
    /// How many hosts they are on.
    pub nodes: usize,
    /// Each rank's number in the job. Empty if that is not known.
    pub world_ranks: Vec<usize>,
}

/// A hash as dashboards spell it.
pub(crate) fn hex(hash: u64) -> String {
    format!("{hash:#018x}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function(pub(crate) usize);

impl Function {
    /// The first five are in the order of CoMMA's codes, and the last stands for all others.
    pub(crate) const NAMES: [&str; 11] = [
        "ncclBroadcast",
        "ncclReduce",
        "ncclAllGather",
        "ncclReduceScatter",
        "ncclAllReduce",
        "ncclAlltoAll",
        "ncclGather",
        "ncclScatter",
        "ncclSend",
        "ncclRecv",
        "unknown nccl op",
    ];
    pub(crate) const ALLTOALL: Self = Self(5);

    /// The function that a descriptor calls `func`.
    pub fn named(func: &str) -> Self {
        let known = Self::NAMES.iter().position(|name| name.strip_prefix("nccl") == Some(func));
        Self(known.unwrap_or(Self::NAMES.len() - 1))
    }

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self.0]
    }

    /// Its part of a span's id.
    pub(crate) fn code(self) -> u64 {
        if self.0 < 5 { self.0 as u64 + 1 } else { 0xabcd }
    }
}

/// An alltoall that is about to start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Collective {
    /// Counts the communicator's calls from 0.
    pub sequence: u64,
    /// What this rank sends, to itself too.
    pub bytes: u64,
    /// The addresses of the first blocks sent and received, or 0.
    pub buffers: [usize; 2],
    /// The CUDA stream, or 0.
    pub stream: usize,
    /// How many blocks that are not empty go to, and come from, other ranks.
    pub transfers: usize,
}

/// A block that a call moves between this rank and another.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub peer: usize,
    pub side: Side,
    pub bytes: u64,
    /// About how long its segments will be.
    pub segment: u64,
}

/// A piece of a block, as it is posted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    pub bytes: u64,
    /// Whether its completion comes from the peer.
    pub is_round_trip: bool,
    /// How often flow control skipped the peer since its last segment.
    pub skips: u32,
    /// Whether it goes although the peer still looks congested.
    pub is_forced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Send,
    Recv,
}

/// A call that has ended.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub function: Function,
    pub shape: Shape,
    pub bytes: u64,
    pub start: Time,
    pub end: Time,
    pub has_failed: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Collective { sequence: u64, algorithm: &'static str, protocol: &'static str, channels: u8 },
    PointToPoint { peer: u32 },
}

/// Something that happened within an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// One block, from the start of the call to its last byte: NCCL's proxy operation.
    Transfer { peer: u32, side: Side, bytes: u64, start: Time, end: Time },
    /// One segment, from being posted to being complete.
    Step { peer: u32, side: Side, is_round_trip: bool, bytes: u64, start: Time, end: Time },
    /// Flow control skipped the peer before the segment that went at this time.
    Held { peer: u32, skips: u32, is_forced: bool, at: Time },
    /// The bytes that flow control allows in flight.
    Budget { bytes: u64, at: Time },
}
