//! `sidestep gpu`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use sidestep_gpu::{Clock, TimeUnit, Trace, TraceRow};
use sidestep_util::warn;

use crate::print::{self, Outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check a trace of SM counts and print its steps. Needs no GPU
    Trace {
        /// The trace, in version 1 or 2
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Serialize)]
struct Summary<'a> {
    format: u32,
    version: u32,
    clock_mode: Clock,
    time_unit: TimeUnit,
    rows: &'a [TraceRow],
    warnings: &'a [String],
}

pub(crate) fn main(Command::Trace { file, json }: &Command) -> Outcome {
    let trace = Trace::load(file).map_err(print::failure)?;
    for warning in trace.warnings() {
        warn(format_args!("{}: {warning}", file.display()));
    }
    if !json {
        return print::with(|out| write_table(out, &trace), ExitCode::SUCCESS);
    }
    let summary = Summary {
        format: 1,
        version: trace.version(),
        clock_mode: trace.clock(),
        time_unit: trace.time_unit(),
        rows: trace.rows(),
        warnings: trace.warnings(),
    };
    print::json(&summary, ExitCode::SUCCESS)
}

fn write_table(out: &mut impl Write, trace: &Trace) -> io::Result<()> {
    let rows = trace.rows();
    let heading = match trace.clock() {
        Clock::Step => "from step".to_owned(),
        Clock::Wall => format!("from {}", trace.time_unit()),
    };
    let width =
        rows.iter().map(|row| row.timestamp.to_string().len()).fold(heading.len(), usize::max);
    writeln!(out, "Version {} trace on the {} clock\n", trace.version(), trace.clock())?;
    writeln!(out, "{heading:>width$}   SMs  tag")?;
    if trace.at_step(0).is_none() {
        writeln!(out, "{:>width$}   all", 0)?;
    }
    for (index, row) in rows.iter().enumerate() {
        write!(out, "{:>width$} {:>5}", row.timestamp, row.sm_count)?;
        if let Some(tag) = &row.tag {
            // A tag must not drive the terminal.
            write!(out, "  {}", tag.replace(char::is_control, " "))?;
        }
        if rows.get(index + 1).is_some_and(|next| next.timestamp <= row.timestamp.max(0)) {
            write!(out, "  (never used: the next row replaces it)")?;
        }
        writeln!(out)?;
    }
    Ok(())
}
