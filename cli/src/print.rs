//! Prints what a command has found.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use serde::Serialize;
use sidestep_util::warn;

/// Prints `text` and a line end in one piece. Returns `status`, unless that fails.
pub(crate) fn line(text: impl Display, status: ExitCode) -> ExitCode {
    finish(io::stdout().write_all(format!("{text}\n").as_bytes()), status)
}

/// Prints indented JSON. Returns `status`, unless that fails.
pub(crate) fn json(value: &impl Serialize, status: ExitCode) -> ExitCode {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let written = serde_json::to_writer_pretty(&mut out, value).map_err(io::Error::from);
    finish(written.and_then(|()| writeln!(out)).and_then(|()| out.flush()), status)
}

/// Prints JSON on one line, which a launcher will not mix with other ranks' lines.
pub(crate) fn json_line(value: &impl Serialize, status: ExitCode) -> ExitCode {
    line(serde_json::to_string(value).expect("it holds only text and numbers"), status)
}

pub(crate) fn status(is_good: bool) -> ExitCode {
    if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Says what is wrong with the user's input, and returns the status for that.
pub(crate) fn bad_input(problem: impl Display) -> ExitCode {
    warn(problem);
    ExitCode::from(2)
}

fn finish(written: io::Result<()>, status: ExitCode) -> ExitCode {
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            warn(format_args!("cannot write to stdout: {error}"));
            ExitCode::FAILURE
        }
        _ => status,
    }
}
