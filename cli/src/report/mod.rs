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
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use self::findings::Findings;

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

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read the directory {0:?}: {1}")]
    Directory(PathBuf, io::Error),
    #[error("{0:?} is a file; give the directory that holds all the ranks' reports")]
    NotADirectory(PathBuf),
    #[error("{0:?} holds no rank-N.json; run the job with SIDESTEP_REPORT set to a directory")]
    NoReports(PathBuf),
    #[error("no report in {0:?} can be read: {1}")]
    NoneReadable(PathBuf, String),
    #[error("--job {0}: the jobs in this directory are numbered from 1 to {1}")]
    NoSuchJob(usize, usize),
    #[error("--html {0:?} is the name of a rank's report")]
    PageOverReport(PathBuf),
    #[error("cannot write {0:?}: {1}")]
    Page(PathBuf, io::Error),
    #[error("cannot write the findings: {0}")]
    Output(io::Error),
}

pub(crate) fn main(arguments: &Arguments) -> ExitCode {
    match report(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            crate::warn(&error);
            ExitCode::from(if matches!(error, Error::Page(..) | Error::Output(_)) { 1 } else { 2 })
        }
    }
}

fn report(Arguments { directory, json, html, job }: &Arguments) -> Result<(), Error> {
    if let Some(path) = html.as_ref().filter(|path| read::rank_of(path).is_some()) {
        return Err(Error::PageOverReport(path.clone()));
    }
    let job = job::choose(directory, *job)?;
    let findings = Findings::of(&job);
    if let Some(path) = html {
        let page = page::draw(&job, &findings);
        fs::write(path, page).map_err(|cause| Error::Page(path.clone(), cause))?;
    }
    let text = match json {
        true => serde_json::to_string_pretty(&findings).expect("findings are plain data") + "\n",
        false => prose::text(&job, &findings),
    };
    io::stdout().write_all(text.as_bytes()).map_err(Error::Output)
}
