//! Runs a small checked allreduce, between threads and between a launcher's ranks.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sidestep::{Context, Settings, Team, Transports};
use sidestep_fabric::honesty::Traffic;

use super::{Finding, Place};
use crate::fabric::probe;

/// Enough to go beyond the eager path.
const BLOCK_BYTES: usize = 64 << 10;
const MOST_BYTES: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(super) fn alone(settings: &Settings, offline: bool) -> Finding {
    let builder = probe::unrecorded(settings.clone());
    let builder = if offline { builder.transports(Transports::SHM) } else { builder };
    let tested = within_time(move || {
        let teams = Team::threads(2, builder.build()?)?;
        let ranks: Vec<_> = teams.into_iter().map(|team| thread::spawn(|| test(team))).collect();
        let ranks = ranks.into_iter().map(|rank| rank.join().map_err(|_| "a rank panicked")?);
        ranks.reduce(Result::and).expect("there are two")
    });
    const CHECK: &str = "self_test";
    const FIX: &str = "mend the findings above, or unset SIDESTEP_TRANSPORT";
    match tested {
        Ok(traffic) => Finding::ok(CHECK, success("2 threads", &traffic)),
        Err(error) => Finding::problem(CHECK, error, FIX),
    }
}

pub(super) fn across(settings: &Settings, place: Option<&Place>, offline: bool) -> Finding {
    const CHECK: &str = "across_ranks";
    if offline {
        return Finding::skipped(CHECK, "--offline");
    }
    let Some(place) = place.filter(|place| place.size > 1) else {
        return Finding::skipped(CHECK, "start the doctor with mpirun, srun or torchrun for this");
    };
    let Some(rendezvous) = place.rendezvous() else {
        let fix = "set MASTER_ADDR to the first node's name: -x with Open MPI, -genv with MPICH";
        return Finding::problem(CHECK, "not tested, as mpirun does not say where rank 0 is", fix);
    };
    let builder = probe::unrecorded(settings.clone());
    let tested = within_time(move || {
        let context = Context::new(builder.build()?);
        test(Team::from_rendezvous(&rendezvous?.timeout(TIMEOUT / 2), &context)?)
    });
    let traffic = match tested {
        Ok(traffic) => traffic,
        Err(error) => {
            let fix = "check that every node reaches rank 0 and shares a home or \
                       SIDESTEP_RENDEZVOUS_SECRET with it, and the other nodes' findings";
            return Finding::problem(CHECK, error, fix);
        }
    };
    let detail = success(&format!("{} ranks", place.size), &traffic);
    if traffic.tcp_bytes() == 0 {
        return Finding::ok(CHECK, detail);
    }
    Finding::warning(
        CHECK,
        format!("{detail}, which used TCP and not RDMA"),
        "if the nodes have adapters, mend their ports. If not, the host MPI keeps a program's calls \
         until Sidestep proves faster, or SIDESTEP_TRANSPORT=shm,ucx is set",
    )
}

fn test(mut team: Team) -> Result<Traffic, Failure> {
    let bytes = MOST_BYTES.min(BLOCK_BYTES * team.size());
    let probe = probe::allreduce(&mut team, bytes, 0, false)?;
    if probe.is_correct { Ok(probe.traffic) } else { Err("the sums are wrong".into()) }
}

fn success(who: &str, traffic: &Traffic) -> String {
    format!("{who} got the right sums over {}", Vec::from_iter(traffic.transports()).join(" and "))
}

/// A hang is a finding too.
fn within_time(
    work: impl FnOnce() -> Result<Traffic, Failure> + Send + 'static,
) -> Result<Traffic, Failure> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || drop(sender.send(work())));
    receiver.recv_timeout(TIMEOUT).map_err(|_| format!("it did not end within {TIMEOUT:?}"))?
}
