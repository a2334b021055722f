//! The command line.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::buffers::Memory;
use crate::pattern::Pattern;
use crate::sizes::Sizes;

/// Times Sidestep and the host MPI in turns, and checks every byte received
#[derive(Parser, Hash)]
#[command(name = "sidestep-bench", version)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(after_help = "Start it with the launcher:  mpirun -np 4 sidestep-bench --sizes 1K-1M")]
pub(crate) struct Options {
    #[command(subcommand)]
    pub(crate) task: Option<Task>,

    /// Bytes per peer: a range that doubles (8-4M), a list (8,4K,1M), or both
    #[arg(long, global = true, num_args = 1.., default_value = "8-4M")]
    sizes: Vec<Sizes>,

    /// Who sends how much to whom
    #[arg(long, value_enum, ignore_case = true, default_value_t = Pattern::Alltoall)]
    pub(crate) pattern: Pattern,

    /// The memory that both sides send from and receive into
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Malloc)]
    pub(crate) buffers: Memory,

    /// Where the buffers are. The host MPI gets GPU buffers through pinned host memory
    #[arg(long, value_enum, ignore_case = true, default_value_t = Location::Host)]
    pub(crate) memory: Location,

    /// With --memory cuda: run in a green context of at least this many SMs
    #[arg(long, value_name = "N", conflicts_with = "trace")]
    pub(crate) sms: Option<u32>,

    /// With --memory cuda: take the SM count from this trace. Each of Sidestep's calls is a step
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,

    /// With --trace: write a JSON line for each of rank 0's calls, with its SM count and GPU time
    #[arg(long, value_name = "FILE", requires = "trace")]
    pub(crate) log: Option<PathBuf>,

    /// Time this form of call against Sidestep's blocking one, instead of that against the host MPI
    #[arg(long, value_enum, ignore_case = true, value_name = "FORM")]
    pub(crate) compare: Option<Comparison>,

    /// Timed calls per size and side [default: what fits in 0.4 s, or less under tune; at least 10]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    pub(crate) calls: Option<u32>,

    /// Make each timed call this many times back to back, and take the mean
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with_all = ["compare", "trace"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub(crate) burst: u32,

    /// Also count the packets that a call costs on soft-RoCE
    #[arg(long, conflicts_with_all = ["compare", "trace"])]
    pub(crate) packets: bool,

    /// Meet through the rendezvous and time Sidestep alone, as happens under torchrun anyway
    #[arg(long, global = true)]
    no_mpi: bool,

    /// Print one JSON object instead of a table
    #[arg(long)]
    pub(crate) json: bool,

    /// Also draw the times and the speed-up in this file
    #[arg(long, value_name = "FILE")]
    pub(crate) svg: Option<PathBuf>,
}

#[derive(clap::Subcommand, Hash)]
pub(crate) enum Task {
    /// Measure Sidestep's choices on this machine, and save the best for SIDESTEP_CONFIG
    #[command(after_help = "Start it as your job is started:  mpirun -np 64 sidestep-bench tune")]
    Tune {
        /// The settings file to write. Its other lines are kept
        #[arg(short, long, value_name = "FILE", default_value = "sidestep.conf")]
        output: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Location {
    Host,
    Cuda,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Comparison {
    /// A persistent call, started and waited for at once
    Persistent,
    /// A persistent call around a computation that takes as long as the blocking call
    Overlap,
}

impl Options {
    pub(crate) fn read() -> Result<Self, clap::Error> {
        Self::from_words(env::args_os().collect())
    }

    /// `tune` may follow its options. Clap alone takes it for a size, or refuses what came before.
    fn from_words(mut words: Vec<OsString>) -> Result<Self, clap::Error> {
        let parsed = Self::try_parse_from(&words).or_else(|error| {
            let Some(place) = words.iter().skip(1).position(|word| word == "tune") else {
                return Err(error);
            };
            words[1..=place + 1].rotate_right(1);
            Self::try_parse_from(&words)
        });
        parsed?.checked()
    }

    fn checked(self) -> Result<Self, clap::Error> {
        if self.memory == Location::Host && (self.sms.is_some() || self.trace.is_some()) {
            let problem = "--sms and --trace need --memory cuda";
            return Err(Self::command().error(ErrorKind::MissingRequiredArgument, problem));
        }
        if self.memory == Location::Cuda && self.compare.is_some() {
            let problem = "--compare is for host memory, as calls on a stream have no requests";
            return Err(Self::command().error(ErrorKind::ArgumentConflict, problem));
        }
        Ok(self)
    }

    pub(crate) fn sizes(&self) -> Sizes {
        Sizes::of(self.sizes.iter().flat_map(Sizes::iter).collect())
    }
}

#[test]
fn tune_may_follow_its_own_options_and_no_others() {
    let read = |line: &str| {
        let words = ["bench"].into_iter().chain(line.split(' ')).map(OsString::from).collect();
        Options::from_words(words).ok().map(|it| (it.task.is_some(), it.sizes().largest()))
    };
    for line in ["tune --sizes 8", "--sizes 8 tune", "--no-mpi tune --sizes 8 -o tune"] {
        assert_eq!(read(line), Some((true, 8)), "{line}");
    }
    assert_eq!([read("--sizes 8 --svg tune"), read("--json tune")], [Some((false, 8)), None]);
}
