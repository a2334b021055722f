//! What a rank says about its run: a JSON file, and one line.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::Counters;

/// Rises when a field is removed or changes its meaning.
const FORMAT: u32 = 1;

/// One rank's account of its run. `docs/settings.md` describes the file.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// The world rank.
    pub rank: usize,
    /// The number of ranks in the world.
    pub size: usize,
    /// Alltoall calls that Sidestep served.
    pub calls_taken: u64,
    /// Alltoall calls that went to the host MPI.
    pub calls_passed: u64,
    /// The passed calls, by reason.
    pub passed_reasons: BTreeMap<&'static str, u64>,
    /// Time spent in alltoall calls.
    pub alltoall_seconds: f64,
    /// The length of the run.
    pub run_seconds: f64,
    /// The sum over all of this rank's teams.
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Serialize)]
struct Numbered<'a> {
    format: u32,
    version: &'static str,
    #[serde(flatten)]
    report: &'a Report,
}

/// Why a report was not written.
#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    /// The directory could not be made.
    #[error("cannot create the report directory {0:?} (SIDESTEP_REPORT): {1}")]
    Directory(PathBuf, io::Error),
    /// The file could not be written.
    #[error("cannot write the report {0:?} (SIDESTEP_REPORT): {1}")]
    File(PathBuf, io::Error),
}

impl Report {
    /// Writes `rank-N.json` in `directory`, creating that if need be. A reader sees the whole
    /// file or none of it.
    pub fn write(&self, directory: impl AsRef<Path>) -> Result<(), ReportError> {
        let directory = directory.as_ref();
        fs::create_dir_all(directory)
            .map_err(|cause| ReportError::Directory(directory.into(), cause))?;
        let path = directory.join(format!("rank-{}.json", self.rank));
        // Random, since jobs in different containers may share a directory and a process id.
        let nonce = RandomState::new().hash_one(self.rank);
        let draft = directory.join(format!(".rank-{}.{nonce:x}.tmp", self.rank));
        self.write_new(&draft).and_then(|()| fs::rename(&draft, &path)).map_err(|cause| {
            let _ = fs::remove_file(&draft);
            ReportError::File(path, cause)
        })
    }

    fn write_new(&self, path: &Path) -> io::Result<()> {
        let numbered =
            Numbered { format: FORMAT, version: env!("CARGO_PKG_VERSION"), report: self };
        let mut json = serde_json::to_vec_pretty(&numbered)?;
        json.push(b'\n');
        File::create_new(path)?.write_all(&json)
    }

    /// The line that ends a run, without its newline.
    pub fn summary(&self) -> String {
        let Self { rank, size, calls_taken, calls_passed, .. } = self;
        let who = format!("sidestep: rank {rank} of {size}");
        let run = duration(self.run_seconds);
        if calls_taken + calls_passed == 0 {
            return format!("{who}: no alltoall calls in the {run} run (0 taken, 0 passed)");
        }
        let calls = if *calls_taken == 1 { "call" } else { "calls" };
        let transports = self.counters.bytes_by_transport.keys().map(|name| (*name).to_owned());
        let reasons = self.passed_reasons.iter().map(|(reason, n)| format!("{reason}: {n}"));
        format!(
            "{who}: {calls_taken} alltoall {calls} taken{}, {calls_passed} passed to the host MPI{}; \
             alltoall was {} of the {run} run",
            in_brackets(transports.collect()),
            in_brackets(reasons.collect()),
            share(self.alltoall_seconds, self.run_seconds),
        )
    }
}

fn in_brackets(items: Vec<String>) -> String {
    if items.is_empty() { String::new() } else { format!(" ({})", items.join(", ")) }
}

fn share(part: f64, whole: f64) -> String {
    // Calls from several threads overlap, so their sum can exceed the run.
    match if whole > 0.0 { (100.0 * part / whole).min(100.0) } else { 0.0 } {
        ..0.1 => "under 0.1%".into(),
        percent => format!("{percent:.1}%"),
    }
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn busy() -> Report {
        let mut team = Counters { skips: 2, ..Counters::default() };
        team.bytes_by_transport.extend([("ucx", 5), ("shm", 10)]);
        team.skips_by_peer.insert(3, 2);
        let mut counters = team.clone();
        counters.add(&team);
        Report {
            rank: 0,
            size: 4,
            calls_taken: 120,
            calls_passed: 2,
            passed_reasons: [("only_tcp", 2)].into(),
            alltoall_seconds: 1.0,
            run_seconds: 8.0,
            counters,
        }
    }

    fn names_in(directory: &Path) -> Vec<std::ffi::OsString> {
        directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    #[test]
    fn the_file_replaces_an_older_one_and_holds_what_the_manual_says() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("new/deep");
        Report::default().write(&directory).unwrap();
        busy().write(&directory).unwrap();
        assert_eq!(names_in(&directory), ["rank-0.json"]);

        let text = fs::read(directory.join("rank-0.json")).unwrap();
        let file: Value = serde_json::from_slice(&text).unwrap();
        assert_eq!((&file["format"], &file["skips"]), (&json!(1), &json!(4)));
        assert_eq!(file["bytes_by_transport"], json!({"shm": 20, "ucx": 10}));
        assert_eq!(file["skips_by_peer"], json!({"3": 4}));
        let manual = include_str!("../../docs/settings.md");
        for field in file.as_object().unwrap().keys() {
            assert!(manual.contains(&format!("`{field}`")), "docs/settings.md lacks {field}");
        }
    }

    #[test]
    fn a_failed_write_names_the_path_and_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("rank-0.json")).unwrap();
        let message = busy().write(root.path()).unwrap_err().to_string();
        assert!(message.contains("rank-0.json") && message.contains("directory"), "{message}");
        assert_eq!(names_in(root.path()), ["rank-0.json"]);

        fs::write(root.path().join("file"), "").unwrap();
        assert!(matches!(busy().write(root.path().join("file")), Err(ReportError::Directory(..))));
    }

    #[test]
    fn the_summary_tells_what_was_done_even_if_nothing() {
        assert_eq!(
            busy().summary(),
            "sidestep: rank 0 of 4: 120 alltoall calls taken (shm, ucx), 2 passed to the host MPI \
             (only_tcp: 2); alltoall was 12.5% of the 8.0 s run"
        );
        let idle = Report { size: 2, run_seconds: 0.25, ..Report::default() };
        assert_eq!(
            idle.summary(),
            "sidestep: rank 0 of 2: no alltoall calls in the 250.0 ms run (0 taken, 0 passed)"
        );
        assert_eq!([share(1.0, 0.0), share(9.0, 3.0)], ["under 0.1%", "100.0%"]);
    }
}
