//! The first round: who is here, and whether there will be a team.
//!
//! Every rank reads the same hellos, so every rank comes to the same outcome.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use sidestep_transport::{Kind, ProcessId};

use super::Vote;
use super::messages::{Hello, Obstacle};
use crate::schedule::Nodes;
use crate::select::Oversubscription;
use crate::select::Roster;
use crate::{Context, Error, Member, Reason, Result};

pub(super) fn hello(context: &Context, world_rank: usize, vote: Vote) -> Hello {
    static VOTES: AtomicU64 = AtomicU64::new(0);
    let settings = context.settings();
    let id = context.id();
    let mut obstacle = id.as_ref().err().map(Obstacle::new);
    let (host, machine, pid, cores) = match context.simulated_host() {
        Some(host) => (host.into(), host.into(), 0, Vec::new()),
        None => {
            let host = sidestep_util::hostname();
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
            // Out of descriptors, this rank would seem to be on a machine of its own.
            if let Err(cause) = &boot
                && !matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
            {
                obstacle = Some(Obstacle::new(format!("cannot read the boot id: {cause}")));
            }
            (host.clone(), boot.unwrap_or(host), std::process::id(), allowed_cores())
        }
    };
    let memlock =
        getrlimit(Resource::Memlock).current.filter(|_| context.simulated_host().is_none());
    let vote = match vote {
        Vote::Join => missing_transports(context).next().map_or(Vote::Join, Vote::Fail),
        vote => vote,
    };
    Hello {
        vote,
        shared: settings.shared().into_iter().map(|(name, value)| (name.into(), value)).collect(),
        id: id.map_or(0, |id| id.0),
        serial: VOTES.fetch_add(1, Ordering::Relaxed),
        world_rank,
        machine,
        host,
        pid,
        node: settings.node().map(Into::into),
        cores,
        memlock,
        rdma_objection: context.rdma_objection(),
        needs_all_links: context.needs_all_links().load(Ordering::Relaxed),
        obstacle,
    }
}

pub(super) fn count(rank: usize, hellos: &[Hello]) -> Result<Roster> {
    let members: Vec<_> = hellos.iter().enumerate().map(member).collect();
    let declined = || {
        hellos.iter().filter_map(|hello| match hello.vote {
            Vote::Decline(reason) => Some(reason),
            _ => None,
        })
    };
    // Switching Sidestep off must work even where the rest of its settings are wrong.
    if declined().any(|reason| reason == Reason::Disabled) {
        return Err(Error::Declined(Reason::Disabled));
    }
    for (hello, member) in hellos.iter().zip(&members) {
        if let Vote::Fail(cause) = &hello.vote {
            return Err(Error::Setup { member: member.clone(), cause: cause.clone() });
        }
    }
    for (hello, member) in hellos.iter().zip(&members) {
        let mut settings = hellos[0].shared.iter().zip(&hello.shared);
        if let Some(((variable, first), (_, other))) =
            settings.find(|(first, other)| first != other)
        {
            return Err(Error::SettingsDiffer {
                variable: variable.clone(),
                ranks: Box::new([members[0].clone(), member.clone()]),
                values: [first.clone(), other.clone()],
            });
        }
    }
    if let Some(reason) = declined().next() {
        return Err(Error::Declined(reason));
    }

    let own = &hellos[rank];
    let is_on_machine = |hello: &Hello| hello.machine == own.machine;
    let neighbours = || hellos.iter().filter(|hello| is_on_machine(hello));
    let rivals = ranks_per_core(neighbours().filter(|other| share_a_core(own, other)));
    let on_machine = ranks_per_core(neighbours().filter(|other| !other.cores.is_empty()));
    Ok(Roster {
        // A process's id is random, and an odd factor keeps its teams' hashes apart.
        hash: (hellos[0].id as u64 ^ hellos[0].serial).wrapping_mul(0x9e37_79b9_7f4a_7c15).max(1),
        rank,
        members,
        ids: hellos.iter().map(|hello| ProcessId(hello.id)).collect(),
        on_machine: hellos.iter().map(is_on_machine).collect(),
        nodes: Nodes::new(hellos.iter().map(|hello| (&hello.machine, &hello.node))),
        ranks_per_core: rivals,
        machine_oversubscription: Oversubscription::of(on_machine),
        least_memlock: hellos.iter().filter_map(|hello| hello.memlock).min(),
        rdma_objection: hellos.iter().find_map(|hello| hello.rdma_objection),
        needs_all_links: hellos.iter().any(|hello| hello.needs_all_links),
    })
}

fn member((rank, hello): (usize, &Hello)) -> Member {
    Member { rank, world_rank: hello.world_rank, host: Arc::from(&*hello.host), pid: hello.pid }
}

/// A transport that was asked for by name must open, whether or not a team needs it. This says
/// why each does not.
pub fn missing_transports(context: &Context) -> impl Iterator<Item = String> {
    let transports = context.settings().transports();
    let named =
        Kind::ALL.into_iter().filter(move |&kind| !transports.is_auto() && transports.allows(kind));
    named.filter_map(|kind| {
        let cause = context.interface(kind).err()?;
        Some(format!("SIDESTEP_TRANSPORT names {kind}, which is not available: {cause}"))
    })
}

fn allowed_cores() -> Vec<u64> {
    let mut words = Vec::new();
    if let Ok(cores) = sched_getaffinity(None) {
        for core in (0..CpuSet::MAX_CPU).filter(|&core| cores.is_set(core)) {
            words.resize(core / 64 + 1, 0);
            words[core / 64] |= 1 << (core % 64);
        }
    }
    words
}

fn share_a_core(one: &Hello, other: &Hello) -> bool {
    one.cores.iter().zip(&other.cores).any(|(ones, others)| ones & others != 0)
}

/// How many of these ranks go to each of the cores that they have together.
fn ranks_per_core<'a>(ranks: impl Iterator<Item = &'a Hello>) -> u32 {
    let (mut rivals, mut cores) = (0, Vec::new());
    for rank in ranks {
        rivals += 1;
        cores.resize(cores.len().max(rank.cores.len()), 0);
        cores.iter_mut().zip(&rank.cores).for_each(|(all, theirs)| *all |= theirs);
    }
    let cores: u32 = cores.iter().map(|word: &u64| word.count_ones()).sum();
    u32::div_ceil(rivals, cores.max(1))
}
