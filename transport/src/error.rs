//! Why a transport could not do something.

use std::io;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A library, device or port is missing or unusable. The text says what to do.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Unreachable(String),
    /// The peer has died, or the path to it has.
    #[error("{0}")]
    Lost(String),
    #[error(
        "cannot pin {bytes} more bytes: the locked-memory limit (RLIMIT_MEMLOCK) is {limit} bytes; \
         raise it with `ulimit -l unlimited`, or with `memlock` in /etc/security/limits.conf"
    )]
    Memlock { bytes: usize, limit: u64 },
    #[error("a peer sent a malformed {0}")]
    Malformed(&'static str),
    #[error("cannot {operation}: {cause}")]
    System {
        /// What was tried, worded to follow "cannot".
        operation: &'static str,
        cause: Arc<io::Error>,
    },
}

impl Error {
    /// For `map_err`: keeps the cause, and names the operation.
    pub(crate) fn during<E: Into<io::Error>>(operation: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { operation, cause: Arc::new(cause.into()) }
    }
}
