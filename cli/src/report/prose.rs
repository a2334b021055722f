//! The findings in plain words, for the terminal and for the page.

use std::collections::BTreeSet;

use sidestep::raw::report::{Places, Standing};
use sidestep_util::units::{Bytes, Seconds};
use sidestep_util::words::{counted, percent, some_of};

use super::blame::{Congested, Late, total};
use super::findings::{Findings, Stall, Time};
use super::job::{Job, Listed};
use crate::layout::printable;

/// A longer section ends with a count. `--json` has everything.
const MOST_LINES: usize = 12;

/// Waiting needs explaining from these shares of the time in alltoall, and of the run.
const MUCH_WAITING: f64 = 0.25;
const NOTICEABLE: f64 = 0.01;
/// A rank has fewer from the first use of its staging.
const MANY_FAULTS: u64 = 2000;
/// With a page fault for so many bytes, faults are about a tenth of the time of copying.
const BYTES_PER_FAULT: f64 = 65536.0;

/// The reasons of `docs/mpi.md`.
const REASONS: [(&str, &str); 14] = [
    ("slower", "the host MPI was on trial, or had won their class"),
    ("by_size", "SIDESTEP_BY_SIZE leaves their size to the host MPI"),
    ("nonblocking", "they were nonblocking, as MPI_Ialltoall is"),
    ("persistent", "they made persistent requests"),
    ("neighborhood", "they were neighbourhood alltoalls"),
    ("sessions", "the program used Sessions without MPI_Init"),
    ("profiler", "a profiler handed them straight to the host MPI"),
    ("intercommunicator", "they were on an intercommunicator"),
    ("disabled", "a rank had SIDESTEP_DISABLE set"),
    ("only_tcp", "only TCP was left between nodes, and it was not connected yet, or not tried"),
    ("gpu_runtime", "a rank had loaded a GPU runtime that is left to the host MPI"),
    ("cannot_set_up", "a rank was near a limit, out of reach, or from another job"),
    ("invalid_arguments", "their arguments were invalid"),
    ("finalized", "they came late in MPI_Finalize"),
];

pub(super) fn text(job: &Job, findings: &Findings) -> String {
    let mut text = heading(job, findings) + "\n";
    for (title, lines) in sections(findings) {
        text += &format!("\n{title}\n");
        text.extend(lines.iter().map(|line| format!("  {line}\n")));
    }
    text
}

pub(super) fn heading(job: &Job, findings: &Findings) -> String {
    let hosts: BTreeSet<_> = job.reports.values().map(|report| &report.identity.host).collect();
    let job = describe(&findings.jobs[findings.job - 1]);
    printable(&format!("{job} on {}", counted(hosts.len() as u64, "host")))
}

/// Titles and their lines.
pub(super) fn sections(findings: &Findings) -> Vec<(&'static str, Vec<String>)> {
    let files = findings.unreadable.iter().map(|it| format!("{} {}.", it.file, it.problem));
    let missing = findings.missing_ranks.iter().map(|&rank| Places::file(rank));
    let missing = (missing.len() > 0).then(|| format!("Missing: {}.", some_of(missing)));
    let errors = findings.errors.iter().map(|it| format!("{}: {}", ranks(&it.ranks), it.message));
    let others = findings.jobs.iter().rev().filter(|other| other.number != findings.job);
    let others = others.map(|other| format!("--job {}: {}", other.number, describe(other)));
    let all = [
        ("Reports left out", missing.into_iter().chain(files).collect()),
        ("Not finished", unfinished(findings)),
        ("Errors", errors.collect()),
        ("Time", time(findings)),
        ("Copies", copies(findings)),
        ("Late ranks", late(findings)),
        ("Congested links", congested(findings)),
        ("Calls that went to the host MPI", passed(findings)),
        ("The race", findings.races.iter().map(standing).collect()),
        ("Other jobs in this directory", others.collect()),
    ];
    let section = |(title, all): (_, Vec<String>)| {
        let mut lines: Vec<_> = all.iter().take(MOST_LINES).map(|line| printable(line)).collect();
        let more = all.len() - lines.len();
        lines.extend((more > 0).then(|| format!("And {more} more, which --json lists.")));
        (!lines.is_empty()).then_some((title, lines))
    };
    all.into_iter().filter_map(section).collect()
}

fn describe(Listed { ranks, job, slurm_job, slurm_step, .. }: &Listed) -> String {
    let name = match (slurm_job, slurm_step, job) {
        (Some(job), Some(step), _) => format!("Slurm job {job}, step {step},"),
        (Some(job), None, _) => format!("Slurm job {job}"),
        (None, _, Some(job)) => format!("Job {job}"),
        (None, _, None) => "A job".into(),
    };
    format!("{name} with {}", counted(*ranks as u64, "rank"))
}

fn unfinished(findings: &Findings) -> Vec<String> {
    let running = &findings.unfinished_ranks;
    let first = (!running.is_empty()).then(|| {
        let who = ranks(running);
        format!("{who} wrote no final report: still running, killed, or ended without finalizing.")
    });
    first.into_iter().chain(findings.stalls.iter().map(stall)).collect()
}

fn stall(Stall { ranks: waiters, waiting }: &Stall) -> String {
    let (who, time, place) = (ranks(waiters), Seconds(waiting.seconds), waiting.place());
    let whom = waiting.awaited().unwrap_or_else(|| "its other ranks to enter it".into());
    format!("{who} had waited {time} in {place} for {whom}.")
}

fn time(findings: &Findings) -> Vec<String> {
    let time = &findings.seconds;
    let (alltoall, run) = (Seconds(time.alltoall), Seconds(time.run));
    if findings.calls_taken == 0 && findings.calls_passed == 0 {
        return vec![format!("No alltoall call was served in {run}.")];
    }
    let share = percent(time.alltoall, time.run);
    let mut lines = vec![format!("The mean rank spent {alltoall} of {run} in alltoall ({share}):")];
    let parts = [
        (time.waiting, "waiting for other ranks to enter a call"),
        (time.moving, "moving data"),
        (time.setup, "in first calls, meeting and connecting"),
        (time.passed, "in the host MPI"),
    ];
    let parts = parts.into_iter().filter(|(seconds, _)| *seconds > 0.0);
    lines.extend(parts.map(|(seconds, doing)| format!("{:>9} {doing}", Seconds(seconds))));
    let sent =
        findings.bytes_by_transport.iter().map(|(by, sum)| format!("{} by {by}", Bytes(*sum)));
    let sent = if sent.len() > 0 { format!(", and sent {}", some_of(sent)) } else { String::new() };
    lines.push(format!(
        "Over all ranks Sidestep took {}{sent}.",
        counted(findings.calls_taken, "call")
    ));
    let served: f64 = findings.sizes.iter().map(|size| size.seconds).sum();
    if let Some(size) = findings.sizes.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds)) {
        let (share, block) = (percent(size.seconds, served), Bytes(size.up_to));
        lines.push(format!(
            "Of the time in those, {share} was in calls with blocks of up to {block}."
        ));
    }
    if let [first, _, ..] = &findings.communicators[..] {
        let (name, share) = (communicator(&first.name, first.size), percent(first.seconds, served));
        lines.push(format!("The costliest communicator, with {share}, was {name}."));
    }
    if findings.blame.busy_machine {
        lines.push(
            "Ranks were short of cores. Nobody is named for that, and it can hide a cause.".into(),
        );
    }
    lines
}

fn copies(findings: &Findings) -> Vec<String> {
    let all = total(findings.bytes_by_path.values().copied()) as f64;
    let staged = findings.bytes_by_path.get("staged").filter(|bytes| **bytes > 0).map(|&bytes| {
        let share = percent(bytes as f64, all);
        format!("{share} of the bytes were staged, which takes a second copy.")
    });
    let faults = findings.page_faults;
    let are_many =
        faults >= MANY_FAULTS * findings.ranks as u64 && faults as f64 >= all / BYTES_PER_FAULT;
    let faults = are_many.then(|| {
        format!("The calls had {faults} page faults, as when receive buffers are allocated afresh.")
    });
    let mut lines: Vec<_> = staged.into_iter().chain(faults).collect();
    if !lines.is_empty() {
        lines.push("For memory from malloc, `sidestep run --shared-heap` avoids that.".into());
    }
    lines
}

fn late(findings: &Findings) -> Vec<String> {
    let line = |Late { rank, host, seconds, calls }: &Late| {
        let (all, each) = (Seconds(*seconds), Seconds(seconds / *calls as f64));
        let (who, calls) = (who(*rank, host, &[]), counted(*calls, "call"));
        format!("{who} kept its peers waiting for {all} over {calls}, or {each} a call.")
    };
    let mut late: Vec<_> = findings.blame.late.iter().collect();
    late.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let Time { waiting, alltoall, run, .. } = findings.seconds;
    let none = match waiting > (MUCH_WAITING * alltoall).max(NOTICEABLE * run) {
        false => "None.".into(),
        true => format!(
            "No rank stands out, yet {} of the time in alltoall was waiting. The ranks' work between \
             calls is uneven, and no faster exchange would shorten that.",
            percent(waiting, alltoall)
        ),
    };
    or_else(late.into_iter().map(line).collect(), &none)
}

fn congested(findings: &Findings) -> Vec<String> {
    let line = |it: &Congested| {
        let who = who(it.rank, &it.host, &it.devices);
        let (rtt, usual) = (Seconds(it.rtt_seconds), Seconds(it.usual_rtt_seconds));
        let (skips, forced) = (counted(it.skips, "skip"), counted(it.forced_sends, "forced send"));
        format!("{who} had round trips of {rtt}, where {usual} was usual; {skips}, {forced}.")
    };
    let mut congested: Vec<_> = findings.blame.congested.iter().collect();
    congested.sort_by(|a, b| b.rtt_seconds.total_cmp(&a.rtt_seconds));
    let used = |transport| findings.bytes_by_transport.contains_key(transport);
    let none = match (findings.blame.links_compared, used("verbs") || used("ucx")) {
        (true, _) => "None.",
        (false, false) => "None: Sidestep used no network.",
        (false, true) => {
            "Not known: too few round trips were timed. That takes large blocks, three nodes, \
             and SIDESTEP_FLOW other than off."
        }
    };
    or_else(congested.into_iter().map(line).collect(), none)
}

fn passed(findings: &Findings) -> Vec<String> {
    let line = |(reason, calls): (&String, &u64)| {
        let calls = counted(*calls, "call");
        match REASONS.iter().find(|(name, _)| name == reason) {
            Some((_, why)) => format!("{calls} ({reason}): {why}."),
            None => format!("{calls} ({reason})."),
        }
    };
    or_else(findings.passed_reasons.iter().map(line).collect(), "None.")
}

fn standing(Standing { ranks, call, up_to, winner, heats, seconds }: &Standing) -> String {
    let name = |entrant: &str| match entrant {
        "host" => "the host MPI".into(),
        "auto" => "Sidestep".into(),
        algorithm => format!("Sidestep's {algorithm}"),
    };
    let size = up_to.map_or(String::new(), |it| format!(" of up to {}", Bytes(it)));
    let times = seconds.iter().map(|(it, time)| format!(" {} by {}", Seconds(*time), name(it)));
    let times = times.collect::<Vec<_>>().join(",");
    let times = if times.is_empty() { times } else { format!(" A call took{times}.") };
    let (ranks, heats) = (counted(*ranks as u64, "rank"), counted(*heats, "heat"));
    format!("An {call}{size} on {ranks} goes to {}, after {heats}.{times}", name(winner))
}

fn or_else(lines: Vec<String>, none: &str) -> Vec<String> {
    if lines.is_empty() { vec![none.into()] } else { lines }
}

fn who(rank: usize, host: &Option<String>, devices: &[String]) -> String {
    match host {
        Some(host) if devices.is_empty() => format!("Rank {rank} (host {host})"),
        Some(host) => format!("Rank {rank} (host {host}, device {})", devices.join(" and ")),
        None => format!("Rank {rank}"),
    }
}

/// "Rank 3", or "Ranks 0-2 and 7".
fn ranks(ascending: &[usize]) -> String {
    let runs = ascending.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ascending.len() == 1 { "Rank" } else { "Ranks" };
    format!("{noun} {}", some_of(runs.collect::<Vec<_>>().iter()))
}

pub(super) fn communicator(name: &str, size: usize) -> String {
    match name {
        "" => format!("an unnamed one of {}", counted(size as u64, "rank")),
        name => format!("\"{name}\""),
    }
}
