//! Where a report goes: whole, and never over another job's.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use serde::Serialize;
use sidestep_telemetry::runs;
use sidestep_util::{StdioGuard, atomic};

use super::format::{FORMAT, Identity, Report};

/// The names of files and folders in a report directory.
pub struct Places;

impl Places {
    /// The file of `rank`.
    pub fn file(rank: usize) -> String {
        format!("rank-{rank}.json")
    }

    /// The rank whose file has this name.
    pub fn rank_of(name: &str) -> Option<usize> {
        name.strip_prefix("rank-")?.strip_suffix(".json")?.parse().ok()
    }

    /// The number of the run whose folder has this name.
    pub fn run_of(name: &str) -> Option<u64> {
        name.strip_prefix("run-")?.parse().ok()
    }
}

#[derive(Serialize)]
struct Numbered<'a> {
    format: u32,
    version: &'static str,
    #[serde(flatten)]
    report: &'a Report,
}

/// One rank's file.
pub(super) struct ReportFile {
    pub directory: PathBuf,
    /// The folder in which the rank has its file.
    pub folder: Option<PathBuf>,
}

impl ReportFile {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self { directory, folder: None }
    }

    /// A reader sees the whole file or none of it.
    pub(super) fn write(&mut self, report: &Report) -> Result<(), String> {
        let (directory, _guard) = (self.directory.clone(), StdioGuard::hold());
        let failure = |to, cause| format!("cannot {to} {directory:?} (SIDESTEP_REPORT): {cause}");
        fs::create_dir_all(&directory)
            .map_err(|cause| failure("create the report directory", cause))?;
        let numbered = Numbered { format: FORMAT, version: env!("CARGO_PKG_VERSION"), report };
        let json = serde_json::to_string_pretty(&numbered).expect("a report is plain data") + "\n";
        let path = directory.join(Places::file(report.identity.rank));
        let written = atomic::draft(&path, json.as_bytes(), 0o666)
            .and_then(|draft| self.place(&draft.into_temp_path(), &report.identity));
        written.map_err(|cause| failure("write a report in", cause))
    }

    fn place(&mut self, draft: &Path, own: &Identity) -> io::Result<()> {
        let name = Places::file(own.rank);
        // The user may have emptied the folder since the last time, and another job moved in.
        if let Some(path) = self.folder.as_ref().map(|folder| folder.join(&name))
            && owner(&path)?.as_ref() == Some(own)
        {
            return fs::rename(draft, path);
        }
        let take = |folder: &Path| {
            let path = folder.join(&name);
            if path.symlink_metadata().is_ok() || holds_another_job(folder, own) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            claim(draft, &path)
        };
        self.folder = Some(runs::claim(&self.directory, take)?.0);
        Ok(())
    }
}

/// Puts `draft` at `path`, unless something is there. Linking is atomic on NFS too.
fn claim(draft: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(draft, path).or_else(|_| {
        // Some file systems have no links. There the file is empty for a moment.
        File::create_new(path)?;
        fs::rename(draft, path)
    })
}

fn owner(path: &Path) -> io::Result<Option<Identity>> {
    match runs::peek(path) {
        Ok(file) => Ok(serde_json::from_reader(BufReader::new(file)).ok()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// Keeps the further ranks of a larger job out of an earlier job's folder.
fn holds_another_job(folder: &Path, own: &Identity) -> bool {
    let first = owner(&folder.join(Places::file(0))).ok().flatten();
    first.is_some_and(|first| (first.size, &first.job) != (own.size, &own.job))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(rank: usize, size: usize, pid: u32) -> Report {
        Report {
            identity: Identity { rank, size, pid, ..Identity::default() },
            ..Report::default()
        }
    }

    fn write_once(directory: &Path, report: &Report) -> ReportFile {
        let mut file = ReportFile::new(directory.into());
        file.write(report).unwrap();
        file
    }

    fn pid_in(path: PathBuf) -> u32 {
        owner(&path).unwrap().unwrap().pid
    }

    #[test]
    fn each_job_gets_a_folder_and_a_rank_replaces_only_its_own_file() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("new/deep");
        let mut first = write_once(&directory, &report(0, 1, 10));
        write_once(&directory, &report(0, 1, 20));
        write_once(&directory, &report(1, 2, 31));
        write_once(&directory, &report(0, 2, 30));
        first.write(&Report { calls_taken: 7, ..report(0, 1, 10) }).unwrap();

        let files = ["rank-0.json", "run-2/rank-0.json", "run-3/rank-0.json", "run-3/rank-1.json"];
        assert_eq!(files.map(|file| pid_in(directory.join(file))), [10, 20, 30, 31]);
        assert!(fs::read_to_string(directory.join(files[0])).unwrap().contains("taken\": 7"));
        assert_eq!(directory.read_dir().unwrap().count(), 3, "a draft was left");
    }

    #[test]
    fn a_job_that_moved_into_an_emptied_directory_keeps_its_place() {
        let root = tempfile::tempdir().unwrap();
        let mut first = write_once(root.path(), &report(0, 1, 10));
        fs::remove_file(root.path().join("rank-0.json")).unwrap();
        write_once(root.path(), &report(0, 1, 20));
        first.write(&report(0, 1, 10)).unwrap();
        let files = ["rank-0.json", "run-2/rank-0.json"];
        assert_eq!(files.map(|file| pid_in(root.path().join(file))), [20, 10]);
    }

    #[test]
    fn jobs_that_start_together_lose_no_file_and_show_no_part_of_one() {
        let root = tempfile::tempdir().unwrap();
        let folders = std::thread::scope(|scope| {
            let directory = root.path();
            let job = |pid| {
                let mut file = write_once(directory, &report(0, 1, pid));
                for _ in 0..20 {
                    file.write(&report(0, 1, pid)).unwrap();
                    assert!(owner(&directory.join("rank-0.json")).unwrap().is_some());
                }
                file.folder.unwrap()
            };
            [1, 2, 3, 4].map(|pid| scope.spawn(move || job(pid))).map(|job| job.join().unwrap())
        });
        assert_eq!(folders.map(|folder| pid_in(folder.join("rank-0.json"))), [1, 2, 3, 4]);
    }

    #[test]
    fn a_failed_write_names_the_path() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = ReportFile::new(file.path().into()).write(&report(0, 1, 1)).unwrap_err();
        assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    }

    #[test]
    fn the_manual_has_every_field() {
        let root = tempfile::tempdir().unwrap();
        let mut full = report(0, 1, 1);
        full.waiting.push(Default::default());
        full.communicators.push(Default::default());
        full.sizes.push(Default::default());
        full.peers.push(Default::default());
        write_once(root.path(), &full);
        let text = fs::read_to_string(root.path().join("rank-0.json")).unwrap();
        assert!(text.starts_with("{\n  \"format\": 1,"));
        let manual = include_str!("../../../docs/diagnosis.md");
        for (field, _) in text.lines().filter_map(|line| line.trim().split_once("\":")) {
            assert!(manual.contains(&format!("`{}`", &field[1..])), "the manual lacks {field}");
        }
    }
}
