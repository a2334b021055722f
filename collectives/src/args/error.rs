//! What can go wrong, in words that name the cause.

use std::fmt;
use std::sync::Arc;

use sidestep_transport as transport;

use crate::SettingError;

/// The result of a Sidestep call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. After a failed exchange the team returns the same error for ever.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that it does not accept.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// Two ranks differ in a setting that they must share.
    #[error(
        "{variable} is `{}` on {} but `{}` on {}; it must be the same on every rank",
        values[0], ranks[0], values[1], ranks[1]
    )]
    #[non_exhaustive]
    SettingsDiffer {
        /// The environment variable.
        variable: String,
        /// The two ranks.
        ranks: Box<[Member; 2]>,
        /// What each of them has.
        values: [String; 2],
    },
    /// A rank could not join the team, or could not reach one of its peers.
    #[error("{member}: {cause}")]
    #[non_exhaustive]
    Setup {
        /// The first such rank.
        member: Member,
        /// What it reported.
        cause: String,
    },
    /// The channel that forms the team failed.
    #[error("cannot form a team: {0}")]
    Bootstrap(String),
    /// Time ran out at a rendezvous.
    #[error("timed out forming a team: {cause}")]
    #[non_exhaustive]
    RanksMissing {
        /// The ranks that were waited for, in order. If rank 0 is missing, no other is known.
        ranks: Vec<usize>,
        /// Where, and what is known about them.
        cause: String,
    },
    /// The ranks agreed not to form a team. Only the MPI library meets this.
    #[doc(hidden)]
    #[error("no team was formed: {0}")]
    Declined(Reason),
    /// An argument does not fit the others, or the team.
    #[error("{0}")]
    InvalidArgument(String),
    /// A block is not as long as its receiver expects. None of it was written.
    #[error("rank {sender} sends {sent} bytes to rank {receiver}, which expects {expected} bytes")]
    #[non_exhaustive]
    LengthMismatch {
        /// The sender's rank.
        sender: usize,
        /// The receiver's rank.
        receiver: usize,
        /// The bytes in the sender's block.
        sent: u64,
        /// The bytes in the receiver's block.
        expected: u64,
    },
    /// A peer died, or the path to it did.
    #[error("{peer} died or was cut off: {cause}")]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        peer: Member,
        /// How that became known.
        cause: String,
    },
    /// A peer gave up the team without making this call.
    #[error("{peer} left the team without making this call")]
    #[non_exhaustive]
    PeerLeft {
        /// The peer.
        peer: Member,
    },
    /// A peer had an error of its own, which only it can tell.
    #[error("{peer} failed; its own error gives the cause")]
    #[non_exhaustive]
    PeerFailed {
        /// The peer.
        peer: Member,
    },
    /// Nothing moved for as long as `SIDESTEP_TIMEOUT` allows, on this rank or on another.
    #[error("timed out (SIDESTEP_TIMEOUT): {account}")]
    #[non_exhaustive]
    TimedOut {
        /// The ranks that were waited for, as far as this one knows them.
        peers: Vec<Member>,
        /// Who waited for whom.
        account: String,
    },
    /// This rank's system, or one of its transports, refused something.
    #[error(transparent)]
    Resource(ResourceError),
    /// This rank's GPU refused something, or work on it failed.
    #[error(transparent)]
    Gpu(#[from] sidestep_gpu::Error),
}

/// What the system or a transport refused, and why.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct ResourceError(transport::Error);

#[doc(hidden)]
impl From<transport::Error> for Error {
    fn from(cause: transport::Error) -> Self {
        Self::Resource(ResourceError(cause))
    }
}

/// Why ranks leave their calls to the host MPI.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Reason {
    /// A rank has `SIDESTEP_DISABLE` set.
    Disabled,
    /// A rank has loaded a GPU runtime.
    GpuRuntime,
    /// Some ranks could reach each other only by TCP.
    OnlyTcp,
    /// Some ranks could not reach each other, or one is near a limit of its process.
    CannotSetUp,
}

impl Reason {
    /// Its key in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::GpuRuntime => "gpu_runtime",
            Self::OnlyTcp => "only_tcp",
            Self::CannotSetUp => "cannot_set_up",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disabled => "a rank has SIDESTEP_DISABLE set",
            Self::GpuRuntime => "a rank has loaded a GPU runtime",
            Self::OnlyTcp => "some ranks reach each other only by TCP",
            Self::CannotSetUp => "some ranks cannot reach each other, or one is near a limit",
        })
    }
}

/// One rank of a team, and where to find it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub(crate) rank: usize,
    pub(crate) world_rank: usize,
    pub(crate) host: Arc<str>,
    pub(crate) pid: u32,
}

impl Member {
    /// This process, before it has a team.
    pub(crate) fn local(rank: usize, world_rank: usize) -> Self {
        let host = sidestep_util::hostname().into();
        Self { rank, world_rank, host, pid: std::process::id() }
    }

    /// Its rank in the team.
    pub fn rank(&self) -> usize {
        self.rank
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (", self.rank)?;
        if self.world_rank != self.rank {
            write!(f, "world rank {}, ", self.world_rank)?;
        }
        write!(f, "host {}, pid {})", self.host.escape_debug(), self.pid)
    }
}
