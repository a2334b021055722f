//! Where launches keep their files: `STORE/JOB/ATTEMPT/`. Every node of a job must see it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sidestep_util::atomic;

use crate::names::is_plain;
use crate::{Digest, InputError, Outcome, input};

pub(super) const JOB: &str = "job.json";
pub(super) const RESULT: &str = "result.json";
pub(super) const RANK_REPORTS: &str = "reports";
/// This mark holds the node's arguments for the program.
pub(super) const JOINED: &str = "joined";

pub(super) fn mark(what: &str, node_rank: usize) -> String {
    format!("nodes/{what}-{node_rank}")
}

pub(super) fn check_file(rank: usize) -> String {
    format!("checks/rank-{rank}.json")
}

/// The folder of all jobs.
#[derive(Clone, Debug)]
pub struct Store(pub PathBuf);

/// The folder of one launch. A file in it appears whole, and is never replaced.
#[derive(Clone, Debug)]
pub(super) struct Attempt(pub PathBuf);

impl Store {
    /// The result of that attempt, or of the latest.
    pub fn result(&self, job_id: &str, attempt: Option<u32>) -> Result<Outcome, InputError> {
        let absent = |what| InputError::new(&self.0, format!("there is no {what} {job_id:?}"));
        let attempt = match attempt {
            Some(number) => Some(self.attempt(job_id, number))
                .filter(|attempt| attempt.0.is_dir())
                .ok_or_else(|| absent(format!("attempt {number} of")))?,
            None => self.latest(job_id).ok_or_else(|| absent("job".into()))?,
        };
        attempt.result()
    }

    pub(super) fn latest(&self, job_id: &str) -> Option<Attempt> {
        Some(self.attempt(job_id, self.last_number(job_id)?))
    }

    /// Private, as the job's variables may hold secrets.
    pub(super) fn begin(&self, job_id: &str) -> io::Result<(Attempt, u32)> {
        fs::create_dir_all(self.job(job_id))?;
        let mut number = self.last_number(job_id).unwrap_or(0);
        loop {
            number = number.checked_add(1).ok_or(ErrorKind::AlreadyExists)?;
            let attempt = self.attempt(job_id, number);
            match DirBuilder::new().mode(0o700).create(&attempt.0) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                made => return made.map(|()| (attempt, number)),
            }
        }
    }

    fn last_number(&self, job_id: &str) -> Option<u32> {
        let entries = self.job(job_id).read_dir().ok()?.flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).max()
    }

    fn attempt(&self, job_id: &str, number: u32) -> Attempt {
        Attempt(self.job(job_id).join(number.to_string()))
    }

    /// An id that is not a plain file name is replaced by its digest.
    fn job(&self, id: &str) -> PathBuf {
        let name =
            if is_plain(id) { id.into() } else { format!("_{}", Digest::of_bytes(id).hex()) };
        path::absolute(&self.0).unwrap_or_else(|_| self.0.clone()).join(name)
    }
}

impl Attempt {
    /// Fails with `AlreadyExists` if another process was first.
    pub(super) fn publish(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().expect("it is in the attempt"))?;
        atomic::create(&path, (serde_json::to_string_pretty(value)? + "\n").as_bytes(), 0o600)
    }

    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        Ok(serde_json::from_slice(&fs::read(self.look_up(name))?)?)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.look_up(name).exists()
    }

    pub(super) fn result(&self) -> Result<Outcome, InputError> {
        if !self.has(RESULT) {
            let problem = "there is no result: the job is running, or its launch was killed";
            return Err(InputError::new(&self.0, problem));
        }
        let path = self.0.join(RESULT);
        Outcome::verify(input::read_value(&path)?)
            .ok_or_else(|| InputError::new(&path, "it does not match its result_digest"))
    }

    /// NFS remembers for a while that a file was absent, unless its folder is opened again.
    fn look_up(&self, name: &str) -> PathBuf {
        let path = self.0.join(name);
        let _ = File::open(path.parent().unwrap_or(Path::new("")));
        path
    }
}
