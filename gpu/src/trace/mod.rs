//! Traces: step functions from a time or a step number to an SM count.

mod cells;
mod columns;
mod directives;
mod error;
mod parse;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::io::Read;
use std::path::Path;

use error::MAX_BYTES;
pub use error::{TraceError, TraceProblem};
pub use table::{Clock, TimeUnit, Trace, TraceRow};

impl Trace {
    /// Reads a trace file.
    ///
    /// # Errors
    /// If the file cannot be read, exceeds 16 MiB or is not a valid trace.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        sidestep_util::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| TraceProblem::Unreadable(cause).into())
            .and_then(|_| Self::parse(bytes))
            .map_err(|error| error.in_file(path))
    }

    /// Reads a trace from a file's contents.
    ///
    /// # Errors
    /// If the contents exceed 16 MiB or are not a valid trace.
    pub fn parse(contents: impl AsRef<[u8]>) -> Result<Self, TraceError> {
        let bytes = contents.as_ref();
        if bytes.len() > MAX_BYTES {
            return Err(TraceProblem::TooLarge.into());
        }
        parse::trace(&text::decode(bytes)?)
    }
}
