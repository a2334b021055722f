//! `--compare`: Sidestep's requests against its own blocking call, in turns on the same buffers.

use std::hint::black_box;
use std::io::{self, Write};

use serde::Serialize;
use sidestep::{OwnedSlice, Plan, Settings, Team};
use sidestep_util::units::Bytes;

use crate::buffers::Memory;
use crate::chart::Chart;
use crate::failure::Failure;
use crate::job::Job;
use crate::options::{Comparison, Options};
use crate::output::{Conditions, print_setting};
use crate::pattern::{Pattern, Shape};
use crate::statistics::Times;
use crate::stopwatch::Stopwatch;
use crate::sweep::{self, Side, Sweep};
use crate::turns::{self, CALLS_PER_TURN, TIME_PER_SIZE};

#[derive(Clone, Copy)]
enum Form {
    Blocking,
    /// This many steps of computation between the start and the wait.
    Persistent(u64),
    Compute(u64),
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    calls: usize,
    blocking: Times,
    /// With the computation, if there is one.
    persistent: Times,
    #[serde(skip_serializing_if = "Option::is_none")]
    compute: Option<Times>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speedup: Option<f64>,
    /// The share of the blocking call's time that overlapping saves.
    #[serde(skip_serializing_if = "Option::is_none")]
    hidden: Option<f64>,
}

#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    conditions: Conditions,
    compare: Comparison,
    progress_thread: bool,
    results: Vec<Row>,
}

pub(crate) fn run(
    options: &Options,
    compare: Comparison,
    sweep: Sweep,
    mut team: Team,
) -> Result<(), Failure> {
    let conditions = Conditions::of(options, &sweep).without_host();
    let Sweep { job, stopwatch, buffers, .. } = sweep;
    // A plan owns its buffers.
    drop(buffers);
    let progress_thread = Settings::from_env().is_ok_and(|settings| settings.progress_thread());
    let prints_table = job.rank() == 0 && !options.json;
    if prints_table {
        print_heading(&conditions, compare, progress_thread)?;
    }
    let mut results = Vec::new();
    for bytes in options.sizes().iter() {
        let shape = options.pattern.shape(job.rank(), job.size(), bytes);
        let (sent, received) = (shape.send_bytes(), shape.receive_bytes());
        let mut trial = Trial { job, team: &mut team, stopwatch, shape, bytes, calls_made: 0 };
        let row = match options.buffers {
            Memory::Malloc => trial.measure(options, compare, [vec![0; sent], vec![0; received]]),
            Memory::Shared => {
                let buffers = [trial.team.alloc(sent)?, trial.team.alloc(received)?];
                trial.measure(options, compare, buffers)
            }
        }?;
        if prints_table {
            print_row(&row)?;
        }
        results.push(row);
    }
    let chart = Chart::new(conditions.lines(), results.iter().map(|row| row.bytes))
        .times("Persistent", results.iter().map(|row| Some(row.persistent)))
        .times("Blocking", results.iter().map(|row| Some(row.blocking)))
        .times("Computation alone", results.iter().map(|row| row.compute))
        .speedups(results.iter().map(|row| row.speedup));
    if prints_table {
        writeln!(io::stdout(), "\nAll data arrived intact.")?;
    } else if job.rank() == 0 {
        let document = Document { conditions, compare, progress_thread, results };
        let text = serde_json::to_string_pretty(&document).map_err(io::Error::from)?;
        writeln!(io::stdout(), "{text}")?;
    }
    options.svg.as_deref().filter(|_| job.rank() == 0).map_or(Ok(()), |path| chart.save(path))
}

struct Trial<'a> {
    job: &'a Job,
    team: &'a mut Team,
    stopwatch: Stopwatch,
    shape: Shape,
    bytes: usize,
    calls_made: u64,
}

impl Trial<'_> {
    fn measure<B: OwnedSlice<u8>>(
        &mut self,
        options: &Options,
        compare: Comparison,
        [send, receive]: [B; 2],
    ) -> Result<Row, Failure> {
        let Shape { pattern, send: sent, receive: received } = &self.shape;
        let plan = &mut Some(match pattern {
            Pattern::Alltoall => self.team.plan_alltoall(send, receive)?,
            _ => self.team.plan_alltoallv(send, sent, receive, received)?,
        });
        let mut forms = match compare {
            Comparison::Persistent => vec![Form::Blocking, Form::Persistent(0)],
            Comparison::Overlap => {
                let steps = self.steps_in_a_call(plan)?;
                vec![Form::Blocking, Form::Persistent(steps), Form::Compute(steps)]
            }
        };
        let (calls, times) =
            turns::take(self.job, &mut forms, options.calls, TIME_PER_SIZE, |form| {
                self.checked_call(plan, *form)
            })?;
        let (blocking, persistent, compute) = (times[0], times[1], times.get(2).copied());
        let (alone, both) = (blocking.median_us, persistent.median_us);
        let hidden = compute.map(|compute| (alone + compute.median_us - both) / alone);
        let speedup = compute.is_none().then_some(alone / both);
        Ok(Row { bytes: self.bytes, calls, blocking, persistent, compute, speedup, hidden })
    }

    /// How much computation takes as long as a blocking call. Equal on all ranks.
    fn steps_in_a_call<B: OwnedSlice<u8>>(
        &mut self,
        plan: &mut Option<Plan<B, B>>,
    ) -> Result<u64, Failure> {
        let mut median = |form| {
            let (job, calls) = (self.job, Some(CALLS_PER_TURN as u32));
            let call = |form: &mut Form| self.checked_call(plan, *form);
            let (_, times) = turns::take(job, &mut [form], calls, TIME_PER_SIZE, call)?;
            Ok::<_, Failure>(times[0].median_us)
        };
        let (call, mut steps) = (median(Form::Blocking)?, 100_000);
        for _ in 0..2 {
            steps = (steps as f64 * call / median(Form::Compute(steps))?).ceil() as u64;
        }
        Ok(steps)
    }

    fn checked_call<B: OwnedSlice<u8>>(
        &mut self,
        place: &mut Option<Plan<B, B>>,
        form: Form,
    ) -> Result<i64, Failure> {
        let Self { job, team, stopwatch, shape, calls_made, .. } = self;
        let mut plan = place.take().expect("each call puts the plan back");
        *calls_made += 1;
        sweep::fill(shape, (*calls_made, job.rank()), plan.send_mut());
        let nanoseconds = stopwatch.time(job, || {
            match form {
                Form::Blocking => {
                    let (send, receive) = plan.buffers_mut();
                    sweep::alltoall(team, shape, send, receive)?;
                }
                Form::Persistent(steps) => {
                    let request = team.start(plan);
                    compute(steps);
                    plan = request.wait()?;
                }
                Form::Compute(steps) => compute(steps),
            }
            *place = Some(plan);
            Ok::<_, Failure>(())
        })?;
        if let (Some(plan), Form::Blocking | Form::Persistent(_)) = (place, form) {
            sweep::check(shape, (*calls_made, job.rank()), plan.recv(), Side::Sidestep)?;
        }
        Ok(nanoseconds)
    }
}

/// A fixed amount of work, so that time lost to the progress thread shows.
fn compute(steps: u64) {
    let step = |state: u64, _| (state ^ state >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    if steps > 0 {
        black_box((0..steps).fold(black_box(1), step));
    }
}

fn print_heading(conditions: &Conditions, compare: Comparison, has_thread: bool) -> io::Result<()> {
    print_setting(conditions)?;
    let thread = if has_thread { "on" } else { "off" };
    let columns = match compare {
        Comparison::Persistent => "   persistent  speed-up",
        Comparison::Overlap => "      compute         both    hidden",
    };
    let mut out = io::stdout();
    writeln!(out, "SIDESTEP_PROGRESS_THREAD is {thread}. The times are medians, in us.\n")?;
    writeln!(out, "  per peer     blocking{columns}   calls")
}

fn print_row(row: &Row) -> io::Result<()> {
    let times = [Some(row.blocking), row.compute, Some(row.persistent)].into_iter().flatten();
    let times: String = times.map(|times| format!(" {:12.2}", times.median_us)).collect();
    let figure = match row.hidden {
        Some(share) => format!("{:8.1}%", 100.0 * share),
        None => format!("{:8.2}x", row.speedup.unwrap_or_default()),
    };
    let size = Bytes(row.bytes as u64).exact();
    writeln!(io::stdout(), "{size:>10}{times} {figure} {:7}", row.calls)
}
