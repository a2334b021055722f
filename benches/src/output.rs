//! The results, as a table that grows or as one JSON object.

use std::io::{self, Write};

use clap::ValueEnum;
use serde::Serialize;
use sidestep::{Counters, Team};
use sidestep_util::units::Bytes;

use crate::buffers::Memory;
use crate::chart::Chart;
use crate::failure::Failure;
use crate::gpu::{Description, Gpu};
use crate::options::Options;
use crate::packets::Packets;
use crate::pattern::Pattern;
use crate::statistics::Times;
use crate::stopwatch::Stopwatch;
use crate::sweep::{Row, Sweep};

/// Rises when a field is removed or changes its meaning.
const FORMAT: u32 = 1;

/// What a reader must know to judge the figures.
#[derive(Serialize)]
pub(crate) struct Conditions {
    format: u32,
    version: &'static str,
    mpi: Option<String>,
    ranks: usize,
    machines: usize,
    oversubscribed: bool,
    optimized: bool,
    pattern: Pattern,
    buffers: Memory,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<Description>,
    timing: &'static str,
    burst: u32,
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    conditions: &'a Conditions,
    results: &'a [Row],
    counters: &'a Counters,
}

impl Conditions {
    pub(crate) fn of(options: &Options, sweep: &Sweep) -> Self {
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            mpi: sweep.job.host(),
            ranks: sweep.job.size(),
            machines: sweep.machines,
            oversubscribed: sweep.job.oversubscribed,
            optimized: !cfg!(debug_assertions),
            pattern: options.pattern,
            buffers: options.buffers,
            gpu: sweep.gpu.as_ref().map(|gpu| gpu.description.clone()),
            burst: sweep.burst,
            timing: match sweep.stopwatch {
                Stopwatch::SharedClock { .. } => "shared_clock",
                Stopwatch::Barrier => "barrier",
            },
        }
    }

    pub(crate) fn without_host(self) -> Self {
        Self { mpi: None, ..self }
    }

    /// In words, starting with a title.
    pub(crate) fn lines(&self) -> Vec<String> {
        let Self { version, mpi, ranks, machines, .. } = self;
        let (pattern, buffers) = (name(self.pattern), name(self.buffers));
        let plural = if *machines == 1 { "" } else { "s" };
        let mut lines = vec![
            match mpi {
                Some(mpi) => format!("Sidestep {version} against {mpi}"),
                None => format!("Sidestep {version}, without MPI"),
            },
            format!(
                "{ranks} ranks on {machines} machine{plural}, {pattern} pattern, {buffers} buffers"
            ),
        ];
        if let Some(Description { name, sms }) = &self.gpu {
            let sms = sms.map_or("the trace's".into(), |sms| sms.to_string());
            let staging = mpi.as_ref().map_or("", |_| " The host MPI's times include staging it.");
            lines.push(format!("The data is on an {name}, {sms} SMs.{staging}"));
        }
        if self.burst > 1 {
            lines.push(format!("Each time is the mean of {} calls back to back.", self.burst));
        }
        if self.oversubscribed {
            lines.push(
                "There are more ranks than cores, so the times include waiting for a core.".into(),
            );
        }
        if !self.optimized {
            lines.push("This is a debug build, so Sidestep is slow. Build with --release.".into());
        }
        lines
    }
}

/// Collective. Times Sidestep against the host at each size.
pub(crate) fn run(options: &Options, mut sweep: Sweep, mut team: Team) -> Result<(), Failure> {
    let (conditions, is_root) = (Conditions::of(options, &sweep), sweep.job.rank() == 0);
    let prints_table = is_root && !options.json;
    if prints_table {
        print_heading(&conditions)?;
    }
    let mut rows = Vec::new();
    for bytes in options.sizes().iter() {
        let row = sweep.measure(&mut team, options, bytes)?;
        if prints_table {
            print_row(row)?;
        }
        rows.push(row);
    }
    sweep.gpu.as_mut().map_or(Ok(()), Gpu::close)?;
    if is_root { finish(options, &conditions, &rows, &team.counters()) } else { Ok(()) }
}

fn print_row(Row { bytes, calls, host, sidestep, speedup, packets }: Row) -> io::Result<()> {
    let cells = |times: Times| format!(" {:11.2} {:11.2}", times.median_us, times.p99_us);
    let (host, sidestep) = (host.map(cells).unwrap_or_default(), cells(sidestep));
    let speedup = speedup.map(|ratio| format!(" {ratio:8.2}x")).unwrap_or_default();
    let size = Bytes(bytes as u64).exact();
    let packets = packets.map(|Packets { host, sidestep }| {
        let host = host.map(|host| format!(" against {host:.0}")).unwrap_or_default();
        format!("   {sidestep:.0} packets{host}")
    });
    let packets = packets.unwrap_or_default();
    writeln!(io::stdout(), "{size:>10}{host}{sidestep}{speedup} {calls:7}{packets}")
}

fn finish(
    options: &Options,
    conditions: &Conditions,
    rows: &[Row],
    counters: &Counters,
) -> Result<(), Failure> {
    let used = counters.bytes_by_transport.iter().filter(|&(_, &bytes)| bytes > 0);
    let transports: Vec<_> = used.map(|(&name, _)| name).collect();
    let text = if options.json {
        let document = Document { conditions, results: rows, counters };
        serde_json::to_string_pretty(&document).map_err(io::Error::from)?
    } else if transports.is_empty() {
        "\nAll data arrived intact. The settings left every call to the host MPI.".into()
    } else {
        format!("\nAll data arrived intact. Sidestep's rank 0 used {}.", transports.join(" and "))
    };
    writeln!(io::stdout(), "{text}")?;
    let Some(path) = &options.svg else { return Ok(()) };
    Chart::new(conditions.lines(), rows.iter().map(|row| row.bytes))
        .times("Sidestep", rows.iter().map(|row| Some(row.sidestep)))
        .times("Host MPI", rows.iter().map(|row| row.host))
        .speedups(rows.iter().map(|row| row.speedup))
        .save(path)
}

pub(crate) fn print_setting(conditions: &Conditions) -> io::Result<()> {
    writeln!(io::stdout(), "{}", conditions.lines().join("\n"))
}

fn print_heading(conditions: &Conditions) -> io::Result<()> {
    print_setting(conditions)?;
    let mut out = io::stdout().lock();
    if conditions.mpi.is_none() {
        writeln!(out, "\n{:10} {:>23}", "", "Sidestep (us)")?;
        return writeln!(out, "  per peer      median         p99   calls");
    }
    writeln!(out, "\n{:10} {:>23} {:>23}", "", "host MPI (us)", "Sidestep (us)")?;
    writeln!(out, "  per peer      median         p99      median         p99  speed-up   calls")
}

fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
