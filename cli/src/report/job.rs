//! Sorts a directory's reports into jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use sidestep::raw::report::{Identity, Peer};
use sidestep_util::words::some_of;

use super::read::{self, Report, Unreadable};

/// The reports of one job.
pub(super) struct Job {
    pub size: usize,
    /// Never empty.
    pub reports: BTreeMap<usize, Report>,
    pub unreadable: Vec<Unreadable>,
    /// Its number among `all`.
    pub number: usize,
    pub all: Vec<Listed>,
}

/// One of the jobs in the directory.
#[derive(Clone, Serialize)]
pub(super) struct Listed {
    pub number: usize,
    pub ranks: usize,
    pub job: Option<String>,
    pub slurm_job: Option<String>,
    pub slurm_step: Option<String>,
    pub started_unix_ms: u64,
}

/// Reports, each with the place of its folder.
type Group = Vec<(usize, Report)>;

impl Job {
    /// What `rank` has seen of `peer`.
    pub(super) fn pair(&self, rank: usize, peer: usize) -> Option<&Peer> {
        let peers = &self.reports.get(&rank)?.peers;
        Some(&peers[peers.binary_search_by_key(&peer, |it| it.rank).ok()?])
    }

    pub(super) fn host(&self, rank: usize) -> Option<String> {
        Some(self.reports.get(&rank)?.identity.host.clone()).filter(|host| !host.is_empty())
    }
}

/// Job `number` of those in `directory`, or the newest.
pub(super) fn choose(directory: &Path, number: Option<usize>) -> Result<Job, String> {
    let read::Found { reports, mut unreadable } = read::all(directory)?;
    if reports.is_empty() && unreadable.is_empty() {
        let advice = "run the job with SIDESTEP_REPORT set to a directory";
        return Err(format!("{directory:?} holds no rank-N.json; {advice}"));
    } else if reports.is_empty() {
        let problems = unreadable.iter().map(|(_, it)| format!("{} {}", it.file, it.problem));
        return Err(format!("no report in {directory:?} can be read: {}", some_of(problems)));
    }
    let in_use: BTreeSet<_> = reports.iter().map(|(place, _)| *place).collect();

    let mut groups = sort_out(reports);
    groups.sort_by_key(|group| (start_of(group), group[0].0));
    let all: Vec<_> = (1..).zip(&groups).map(list).collect();
    let (number, n) = (number.unwrap_or(all.len()), all.len());
    if !(1..=n).contains(&number) {
        return Err(format!(
            "--job {number}: the jobs in this directory are numbered from 1 to {n}"
        ));
    }
    let group = groups.swap_remove(number - 1);
    // A folder without one readable report may be any job's.
    unreadable
        .retain(|(place, _)| !in_use.contains(place) || group.iter().any(|it| it.0 == *place));
    Ok(Job {
        size: all[number - 1].ranks,
        reports: group.into_iter().map(|(_, report)| (report.identity.rank, report)).collect(),
        unreadable: unreadable.into_iter().map(|(_, file)| file).collect(),
        number,
        all,
    })
}

/// Jobs that started together may have shared out the folders rank by rank, so a name counts first.
fn sort_out(reports: Group) -> Vec<Group> {
    let mut by_name = BTreeMap::<_, Group>::new();
    for (place, report) in reports {
        let Identity { size, job, .. } = &report.identity;
        by_name.entry((*size, job.clone())).or_default().push((place, report));
    }
    let mut groups = BTreeMap::<_, Group>::new();
    for (index, ((_, name), group)) in by_name.into_iter().enumerate() {
        let ranks: BTreeSet<_> = group.iter().map(|(_, report)| report.identity.rank).collect();
        let is_one_job = name.is_some() && ranks.len() == group.len();
        for (place, report) in group {
            let folder = (!is_one_job).then_some(place);
            groups.entry((index, folder)).or_default().push((place, report));
        }
    }
    groups.into_values().collect()
}

fn start_of(group: &Group) -> u64 {
    group.iter().map(|(_, report)| report.identity.started_unix_ms).min().unwrap_or(0)
}

fn list((number, group): (usize, &Group)) -> Listed {
    let identities = || group.iter().map(|(_, report)| &report.identity);
    Listed {
        number,
        ranks: group[0].1.identity.size,
        job: group[0].1.identity.job.clone(),
        slurm_job: identities().find_map(|it| it.slurm_job.clone()),
        slurm_step: identities().find_map(|it| it.slurm_step.clone()),
        started_unix_ms: start_of(group),
    }
}
