//! A private installation of the command, with small C programs and libraries around it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub(crate) const LIBRARY: &str = "libsidestep_mpi.so";

pub(crate) struct Install {
    root: TempDir,
    command: PathBuf,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Install {
    /// The command in `bin`, and a library in `lib`.
    pub(crate) fn new() -> Self {
        let install = Self::bare("bin");
        install.add_library("lib");
        install
    }

    /// Only the command, in `directory`.
    pub(crate) fn bare(directory: &str) -> Self {
        let root = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let command = root.path().join(directory).join("sidestep");
        fs::create_dir_all(command.parent().unwrap()).unwrap();
        // A copy would be open for writing while other tests fork, and so "busy" to exec.
        fs::hard_link(env!("CARGO_BIN_EXE_sidestep"), &command).unwrap();
        Self { root, command }
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(relative)
    }

    /// The command only needs a file that loads, so these tests do not wait for the real one.
    pub(crate) fn add_library(&self, directory: &str) -> PathBuf {
        self.shared_library(&format!("{directory}/{LIBRARY}"), "int marker;")
    }

    pub(crate) fn shared_library(&self, name: &str, source: &str) -> PathBuf {
        self.compile(name, source, &["-shared", "-fPIC"])
    }

    pub(crate) fn compile(&self, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (input, output) = (self.path("source.c"), self.path(name));
        fs::create_dir_all(output.parent().unwrap()).unwrap();
        fs::write(&input, source).unwrap();
        let status = Command::new("cc").args(flags).arg(input).arg("-o").arg(&output).status();
        assert!(status.unwrap().success(), "cannot compile {name}");
        output
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn run(&self, words: &str) -> Outcome {
        finish(&mut self.sidestep(words))
    }

    /// The command, with nothing of the tester's environment but `PATH`.
    pub(crate) fn sidestep(&self, words: &str) -> Command {
        let mut command = Command::new(&self.command);
        command.args(words.split_whitespace());
        command.current_dir(self.path("")).env_clear().env("PATH", "/usr/bin:/bin");
        command
    }
}

pub(crate) fn finish(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    Outcome {
        status: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

#[track_caller]
pub(crate) fn assert_documented(object: &Value, manual: &str) {
    for field in object.as_object().unwrap().keys() {
        assert!(manual.contains(&format!("`{field}`")), "the manual lacks {field}");
    }
}

impl Outcome {
    /// Asserts the status, and parses stdout.
    #[track_caller]
    pub(crate) fn json(&self, status: i32) -> Value {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub(crate) fn clean_json(&self) -> Value {
        serde_json::from_str(self.clean_output()).unwrap()
    }

    /// Asserts the status, that stdout is empty, and that stderr holds `text`.
    #[track_caller]
    pub(crate) fn assert_refused(&self, status: i32, text: &str) {
        assert!(self.status == Some(status) && self.stdout.is_empty(), "{self:?}");
        assert!(self.stderr.contains(text), "{self:?}");
    }

    /// Asserts the status, and that stderr is one line of Sidestep's that holds `text`.
    #[track_caller]
    pub(crate) fn assert_said(&self, status: i32, text: &str) {
        let stderr = &self.stderr;
        assert_eq!((self.status, stderr.lines().count()), (Some(status), 1), "{stderr}");
        assert!(stderr.starts_with("sidestep: ") && stderr.contains(text), "{stderr}");
    }

    /// The output of a run that succeeded without a word on stderr.
    #[track_caller]
    pub(crate) fn clean_output(&self) -> &str {
        assert_eq!((self.status, self.stderr.as_str()), (Some(0), ""));
        self.stdout.trim_end_matches('\n')
    }
}
