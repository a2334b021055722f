//! `sidestep report`: where a job's time went, from its ranks' reports.

mod blame;
mod error;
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

use self::error::Error;
use self::findings::Findings;
use crate::print;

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

pub(crate) fn main(arguments: &Arguments) -> ExitCode {
    match report(arguments) {
        Ok(text) => print::line(text.trim_end(), ExitCode::SUCCESS),
        Err(error @ Error::Page(..)) => {
            sidestep_util::warn(error);
            ExitCode::FAILURE
        }
        Err(error) => print::bad_input(error),
    }
}

fn report(Arguments { directory, json, html, job }: &Arguments) -> Result<String, Error> {
    if let Some(path) = html.as_ref().filter(|path| read::rank_of(path).is_some()) {
        return Err(Error::PageOverReport(path.clone()));
    }
    let job = job::choose(directory, *job)?;
    let findings = Findings::of(&job);
    if let Some(path) = html {
        let page = page::draw(&job, &findings);
        fs::write(path, page).map_err(|cause| Error::Page(path.clone(), cause))?;
    }
    Ok(match json {
        true => serde_json::to_string_pretty(&findings).expect("findings are plain data"),
        false => prose::text(&job, &findings),
    })
}
