//! `sidestep-bench`: times Sidestep against the host MPI, under `mpirun`; or alone, under torchrun.

mod buffers;
mod chart;
mod destination;
mod failure;
mod forms;
mod gpu;
#[cfg_attr(not(feature = "mpi"), path = "no_host.rs")]
mod host;
mod job;
mod machine;
mod options;
mod output;
mod packets;
mod pattern;
mod payload;
mod sizes;
mod statistics;
mod stopwatch;
mod sweep;
mod tune;
mod turns;
mod world;

use std::panic;
use std::process::{self, ExitCode};

use sidestep::raw::Environment;
use sidestep::{Context, Team};

use buffers::Buffers;
use failure::{Failure, Refusal, warn};
use gpu::Gpu;
use job::{Job, Stop};
use machine::Resources;
use options::{Location, Options, Task};
use stopwatch::Stopwatch;
use sweep::Sweep;

struct Prepared<'a> {
    options: Options,
    environment: Environment,
    sweep: Sweep<'a>,
    team: Team,
}

fn main() -> ExitCode {
    // Unwinding would finalize MPI, and so wait for ranks that are waiting for this one.
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        process::abort();
    }));
    // The ranks meet first, since only then can they agree on who explains a refusal.
    let mut job = match world::start() {
        Ok(world) => Job::new(world),
        Err(refusal) => {
            refusal.print();
            return refusal.status().into();
        }
    };
    let prepared = match prepare(&mut job) {
        Ok(prepared) => prepared,
        Err(Stop(status)) => return status.into(),
    };
    if let Err(failure) = run(prepared) {
        warn(format_args!("rank {}: {failure}", job.rank()));
        job.abort();
    }
    ExitCode::SUCCESS
}

/// Does all that can be refused, so that nothing is refused once the timing has begun.
fn prepare(job: &mut Job) -> Result<Prepared<'_>, Stop> {
    let options = job.agree(Options::read().map_err(Refusal::Arguments))?;
    job.agree(job.all_equal(&options).then_some(()).ok_or(Refusal::OptionsDiffer))?;
    let alone = || job.host().map_or(Refusal::Alone, Refusal::OneRank);
    job.agree(if job.size() > 1 { Ok(()) } else { Err(alone()) })?;

    let can_count = !options.packets || job.rank() > 0 || packets::are_counted();
    job.agree(can_count.then_some(()).ok_or(Refusal::NoPacketCounter))?;
    let svg = options.svg.as_deref().filter(|_| job.rank() == 0);
    job.agree(svg.map_or(Ok(()), destination::check).map_err(Refusal::Unwritable))?;

    let environment = match &options.task {
        Some(Task::Tune { output }) => tune::environment(job, output)?,
        None => Environment::read(),
    };
    let Environment { settings, errors, unknown, .. } = environment.clone();
    job.agree(errors.into_iter().next().map_or(Ok(()), |error| Err(Refusal::Setting(error))))?;
    if job.rank() == 0 {
        unknown.iter().for_each(|variable| warn(format_args!("warning: {variable}")));
    }

    let largest = options.pattern.shape(job.rank(), job.size(), options.sizes().largest());
    let resources =
        Resources::gather(job, largest.send_bytes().saturating_add(largest.receive_bytes()));
    job.oversubscribed = resources.oversubscribed;
    job.agree(resources.check_memory())?;
    job.agree(job.host().map_or(Ok(()), |_| largest.check_counts()))?;

    let team = job.team(&Context::new(settings));
    let team = job.agree(team.map_err(Refusal::Team))?;
    let mut buffers = job.agree(Buffers::allocate(options.buffers, &team, &largest))?;
    let gpu = (options.memory == Location::Cuda).then(|| {
        // SAFETY: the buffers never move or shrink, and `Sweep` drops its `gpu` before them.
        unsafe { Gpu::open(&options, job.rank(), buffers.cut(&largest)) }.map_err(Refusal::Gpu)
    });
    let gpu = job.agree(gpu.transpose())?;
    let stopwatch = Stopwatch::new(job, resources.machines);
    let (burst, machines) = (options.burst, resources.machines);
    let sweep = Sweep { job, gpu, buffers, stopwatch, burst, calls_made: 0, machines };
    Ok(Prepared { options, environment, sweep, team })
}

fn run(Prepared { options, environment, sweep, team }: Prepared) -> Result<(), Failure> {
    if let Some(Task::Tune { output }) = &options.task {
        return tune::run(&options, output, &environment, sweep, team);
    }
    if let Some(comparison) = options.compare {
        return forms::run(&options, comparison, sweep, team);
    }
    output::run(&options, sweep, team)
}
