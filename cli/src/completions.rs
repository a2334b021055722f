//! `sidestep completions`: what a shell needs to complete this command's words.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;
use sidestep_util::warn;

use crate::Command;

#[derive(clap::Args)]
#[command(after_help = "In ~/.bashrc:  source <(sidestep completions bash)")]
pub(crate) struct Arguments {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn main(arguments: &Arguments) -> ExitCode {
    // Made in memory first, as the generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Command::command(), "sidestep", &mut script);
    match io::stdout().write_all(&script) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            warn(format_args!("cannot write to stdout: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
