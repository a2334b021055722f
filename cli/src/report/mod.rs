//! `sidestep report`: where a job's time went, from its ranks' reports.

mod blame;
mod findings;
mod heat_map;
mod job;
mod page;
mod prose;
mod read;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use self::findings::Findings;
use crate::print::{self, Outcome};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The directory that SIDESTEP_REPORT named
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Also write a self-contained page, with heat maps of the peers
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Which of several jobs in DIR to read, from 1 for the oldest [default: the newest]
    #[arg(long, value_name = "N")]
    job: Option<usize>,
}

pub(crate) fn main(Arguments { directory, json, html, job }: &Arguments) -> Outcome {
    if let Some(path) = html.as_ref().filter(|path| read::rank_of(path).is_some()) {
        return Err(print::bad_input(format!("--html {path:?} is the name of a rank's report")));
    }
    let job = job::choose(directory, *job).map_err(print::bad_input)?;
    let findings = Findings::of(&job);
    if let Some(path) = html {
        let written = fs::write(path, page::draw(&job, &findings));
        written.map_err(|cause| print::failure(format_args!("cannot write {path:?}: {cause}")))?;
    }
    match json {
        true => print::json(&findings, ExitCode::SUCCESS),
        false => print::line(prose::text(&job, &findings).trim_end(), ExitCode::SUCCESS),
    }
}
