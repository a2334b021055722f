//! Prints what a command has found.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use serde::Serialize;
use sidestep_util::warn;

type Out = BufWriter<io::StdoutLock<'static>>;

/// Prints what `write` writes. Returns `status`, unless that fails; a closed pipe is no failure.
pub(crate) fn with(write: impl FnOnce(&mut Out) -> io::Result<()>, status: ExitCode) -> ExitCode {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            failure(format_args!("cannot write to stdout: {error}"))
        }
        _ => status,
    }
}

/// Prints `text` and a line end in one piece.
pub(crate) fn line(text: impl Display, status: ExitCode) -> ExitCode {
    with(|out| out.write_all(format!("{text}\n").as_bytes()), status)
}

/// Prints indented JSON.
pub(crate) fn json(value: &impl Serialize, status: ExitCode) -> ExitCode {
    let text = |out: &mut Out| serde_json::to_writer_pretty(out, value);
    with(|out| text(out).map_err(io::Error::from).and_then(|()| writeln!(out)), status)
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

/// Says why the command failed, and returns the status for that.
pub(crate) fn failure(problem: impl Display) -> ExitCode {
    warn(problem);
    ExitCode::FAILURE
}
