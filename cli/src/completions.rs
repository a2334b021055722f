//! `sidestep completions`: what a shell needs to complete this command's words.

use std::io::Write;
use std::process::ExitCode;

use clap_complete::Shell;

use crate::print;

#[derive(clap::Args)]
#[command(after_help = "In ~/.bashrc:  source <(sidestep completions bash)")]
pub(crate) struct Arguments {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn main(arguments: &Arguments, mut command: clap::Command) -> ExitCode {
    // Made in memory first, as the generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "sidestep", &mut script);
    print::with(|out| out.write_all(&script), ExitCode::SUCCESS)
}
