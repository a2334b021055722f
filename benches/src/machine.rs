//! Which ranks share a machine, and whether its cores and memory suffice.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::available_parallelism;

use rustix::thread::{CpuSet, sched_getaffinity};
use sidestep_util::units::Bytes;

use crate::failure::Refusal;
use crate::job::{Job, fingerprint};

const MASK_WORDS: usize = CpuSet::MAX_CPU / 64;

pub(crate) struct Resources {
    pub(crate) machines: usize,
    pub(crate) oversubscribed: bool,
    needed_on_machine: u64,
    needed_in_cgroup: u64,
    cgroup: Option<MemoryCgroup>,
}

impl Resources {
    /// Collective. `needed` is the size of this rank's buffers.
    pub(crate) fn gather(job: &Job, needed: usize) -> Self {
        // Containers have host names of their own, but share the kernel's boot id.
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
        let machine =
            boot.map_or_else(|| fingerprint(rustix::system::uname().nodename()), fingerprint);
        let cgroup = MemoryCgroup::tightest();
        let cgroup_id = cgroup.map_or(0, |cgroup| cgroup.id);

        let ranks = job.gather([machine, cgroup_id, needed as u64]);
        let masks = job.gather(affinity());
        let here = || ranks.iter().zip(&masks).filter(|([other, ..], _)| *other == machine);
        let need = |sum: u64, ([.., needed], _): (&[u64; 3], _)| sum.saturating_add(*needed);
        let oversubscribed =
            share_cores(here().map(|(_, mask)| mask)) || exceeds_quota(here().count());
        Self {
            machines: ranks.iter().map(|[machine, ..]| machine).collect::<BTreeSet<_>>().len(),
            oversubscribed: job.any(oversubscribed),
            needed_on_machine: here().fold(0, need),
            needed_in_cgroup: here().filter(|([_, id, _], _)| *id == cgroup_id).fold(0, need),
            cgroup,
        }
    }

    /// Linux would grant the memory, and kill the job when it is touched.
    pub(crate) fn check_memory(&self) -> Result<(), Refusal> {
        let check = |needed, limit, available: Option<u64>| match available {
            // A tenth is left for MPI and Sidestep themselves.
            Some(available) if needed > available - available / 10 => {
                Err(Refusal::Memory { needed: Bytes(needed), limit, available: Bytes(available) })
            }
            _ => Ok(()),
        };
        check(self.needed_on_machine, "the available memory", available_memory())?;
        check(self.needed_in_cgroup, "the cgroup's limit", self.cgroup.map(|cgroup| cgroup.limit))
    }
}

/// The cores that this rank may run on; all of them if the kernel does not say.
fn affinity() -> [u64; MASK_WORDS] {
    let Ok(set) = sched_getaffinity(None) else { return [u64::MAX; MASK_WORDS] };
    std::array::from_fn(|word| {
        (0..64).map(|bit| u64::from(set.is_set(64 * word + bit)) << bit).sum()
    })
}

/// Whether more ranks are confined to some cores than there are of those cores.
fn share_cores<'a>(masks: impl Iterator<Item = &'a [u64; MASK_WORDS]>) -> bool {
    let cores = |mask: &[u64; MASK_WORDS]| mask.iter().map(|word| word.count_ones()).sum::<u32>();
    let mut union = [0; MASK_WORDS];
    let mut ranks_by_mask = BTreeMap::<_, u32>::new();
    for mask in masks {
        union.iter_mut().zip(mask).for_each(|(all, word)| *all |= word);
        *ranks_by_mask.entry(mask).or_default() += 1;
    }
    ranks_by_mask.values().sum::<u32>() > cores(&union)
        || ranks_by_mask.iter().any(|(mask, &ranks)| ranks > cores(mask))
}

/// Whether a cgroup's CPU quota, which std counts and the affinity mask does not, is too small.
fn exceeds_quota(ranks: usize) -> bool {
    let (Ok(usable), Ok(set)) = (available_parallelism(), sched_getaffinity(None)) else {
        return false;
    };
    usable.get() < ranks.min(set.count() as usize)
}

fn available_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

#[derive(Clone, Copy, Debug)]
struct MemoryCgroup {
    id: u64,
    limit: u64,
}

impl MemoryCgroup {
    fn tightest() -> Option<Self> {
        Self::tightest_in(
            Path::new("/sys/fs/cgroup"),
            &fs::read_to_string("/proc/self/cgroup").ok()?,
        )
    }

    /// Slurm sets the limit on the job, some levels above the task's own cgroup.
    fn tightest_in(root: &Path, memberships: &str) -> Option<Self> {
        let hierarchies = memberships.lines().filter_map(|line| {
            match line.split_once(':')?.1.split_once(":/")? {
                ("", path) => Some((root.to_owned(), path, "memory.max")),
                ("memory", path) => Some((root.join("memory"), path, "memory.limit_in_bytes")),
                _ => None,
            }
        });
        let limits = hierarchies.flat_map(|(mount, path, file)| {
            Path::new(path)
                .ancestors()
                .filter_map(move |level| Self::read(&mount.join(level), file))
        });
        // Among equals the outermost counts, as it holds the most ranks.
        limits.reduce(|inner, outer| if inner.limit < outer.limit { inner } else { outer })
    }

    fn read(directory: &Path, file: &str) -> Option<Self> {
        let limit = fs::read_to_string(directory.join(file)).ok()?.trim().parse().ok()?;
        Some(Self { id: directory.metadata().ok()?.ino(), limit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binding_each_rank_to_its_own_core_is_not_oversubscription() {
        let oversubscribed = |masks: &[u64]| {
            let widen = |&low| std::array::from_fn(|word| if word == 0 { low } else { 0 });
            share_cores(masks.iter().map(widen).collect::<Vec<_>>().iter())
        };
        assert!(!oversubscribed(&[0b01, 0b10]) && !oversubscribed(&[0b11, 0b11]));
        assert!(oversubscribed(&[0b01, 0b10, 0b11]) && oversubscribed(&[0b0001, 0b0001, 0b1110]));
    }

    #[test]
    fn the_tightest_limit_above_a_cgroup_is_found() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "4096\n"),
            ("job/task/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9999\n"),
            ("memory/job/memory.limit_in_bytes", "1024\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limit =
            |memberships| MemoryCgroup::tightest_in(root.path(), memberships).map(|c| c.limit);
        assert_eq!(limit("0::/job/task\n"), Some(4096));
        assert_eq!(limit("5:cpu:/\n4:memory:/job/task\n0::/\n"), Some(1024));
        assert_eq!(limit("0::/\n"), None);
    }
}
