//! Prints what a command has found.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use serde::Serialize;

pub(crate) type Outcome = Result<ExitCode, Failure>;

/// Why a command has stopped, and the status to exit with.
pub(crate) struct Failure(pub String, pub u8);

/// What is wrong with the user's input.
pub(crate) fn bad_input(problem: impl Display) -> Failure {
    Failure(problem.to_string(), 2)
}

pub(crate) fn failure(problem: impl Display) -> Failure {
    Failure(problem.to_string(), 1)
}

type Out = BufWriter<io::StdoutLock<'static>>;

/// Prints what `write` writes. Returns `status`, unless that fails; a closed pipe is no failure.
pub(crate) fn with(write: impl FnOnce(&mut Out) -> io::Result<()>, status: ExitCode) -> Outcome {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(failure(format_args!("cannot write to stdout: {error}")))
        }
        _ => Ok(status),
    }
}

/// Prints `text` and a line end in one piece.
pub(crate) fn line(text: impl Display, status: ExitCode) -> Outcome {
    with(|out| out.write_all(format!("{text}\n").as_bytes()), status)
}

pub(crate) fn json(value: &impl Serialize, status: ExitCode) -> Outcome {
    let text = |out: &mut Out| serde_json::to_writer_pretty(out, value);
    with(|out| text(out).map_err(io::Error::from).and_then(|()| writeln!(out)), status)
}

/// Prints JSON on one line, which a launcher will not mix with other ranks' lines.
pub(crate) fn json_line(value: &impl Serialize, status: ExitCode) -> Outcome {
    line(serde_json::to_string(value).expect("it holds only text and numbers"), status)
}

pub(crate) fn status(is_good: bool) -> ExitCode {
    if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
