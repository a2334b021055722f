//! Why a transport could not do something.

use std::io;
use std::sync::Arc;

/// The result of a transport's operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a transport could not do something.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A library, device or port is missing or unusable. The text says what to do.
    #[error("{0}")]
    Unavailable(String),
    /// This peer cannot be connected to.
    #[error("{0}")]
    Unreachable(String),
    /// The peer has died, or the path to it has.
    #[error("{0}")]
    Lost(String),
    /// The kernel would not pin more memory.
    #[error(
        "cannot pin {bytes} more bytes: the locked-memory limit (RLIMIT_MEMLOCK) is {limit} bytes; \
         raise it with `ulimit -l unlimited`, or with `memlock` in /etc/security/limits.conf"
    )]
    Memlock {
        /// What was asked for.
        bytes: usize,
        /// The limit in force.
        limit: u64,
    },
    /// A peer's invitation or key cannot be read.
    #[error("a peer sent a malformed {0}")]
    Malformed(&'static str),
    /// The system or a library refused a call.
    #[error("cannot {operation}: {cause}")]
    System {
        /// What was tried, worded to follow "cannot".
        operation: &'static str,
        /// What the system or library said.
        cause: Arc<io::Error>,
    },
}

impl Error {
    /// For `map_err`: keeps the cause, and names the operation.
    pub(crate) fn during<E: Into<io::Error>>(operation: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { operation, cause: Arc::new(cause.into()) }
    }
}
