//! Runs a case's ranks in child processes, so that a crash or a hang ends only that case.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use sidestep::raw::{self, Bootstrap, Candidate};
use sidestep::{Context, Settings, Team, Transports};

use crate::rank::{Body, Rank};

/// The seconds that a case may take, unless `GPU_TEST_SECONDS` says otherwise.
const TIME_LIMIT: u64 = 60;
/// A rank leaves a file of this name before it kills itself.
pub(crate) const KILL_MARKER: &str = "killed";

#[derive(Clone, Copy)]
pub(crate) enum Ranks {
    Threads(usize),
    Processes(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Node,
    /// One node, but the last rank's stream has fewer SMs, so that no process copies for the others.
    Unequal,
    /// Every pair is as if on two nodes.
    Ucx,
    /// The even ranks are on one node and the odd ranks on another.
    TwoNodes,
}

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub name: &'static str,
    pub body: Body,
    pub ranks: Ranks,
    pub route: Route,
}

impl Case {
    pub(crate) fn title(&self) -> String {
        let (Self { name, route, .. }, size) = (self, self.size());
        let kind = if self.is_threads() { "threads" } else { "processes" };
        format!("{name}::{route:?}::{size}_{kind}").to_lowercase()
    }

    pub(crate) fn is_threads(&self) -> bool {
        matches!(self.ranks, Ranks::Threads(_))
    }

    fn size(&self) -> usize {
        let (Ranks::Threads(size) | Ranks::Processes(size)) = self.ranks;
        size
    }

    /// Gives what the ranks printed.
    pub(crate) fn run(&self) -> Result<String, String> {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("log");
        let output = File::options().create(true).append(true).open(&log).unwrap();
        let start = |rank: usize| {
            Command::new(env::current_exe().unwrap())
                .args(["child", &self.title(), &rank.to_string()])
                .arg(folder.path())
                .env("UCX_NET_DEVICES", "lo")
                .env("UCX_TLS", "tcp,self")
                .stdout(output.try_clone().unwrap())
                .stderr(output.try_clone().unwrap())
                .spawn()
                .unwrap()
        };
        let mut children: Vec<_> =
            (0..if self.is_threads() { 1 } else { self.size() }).map(start).collect();
        let outcome = await_all(&mut children, folder.path());
        for child in &mut children {
            let _ = (child.kill(), child.wait());
        }
        let log = fs::read_to_string(log).unwrap();
        outcome.map(|()| log.clone()).map_err(|problem| format!("{problem}\n{log}"))
    }

    fn serve(self, rank: usize, folder: &Path) {
        let settings = Settings::builder();
        let settings = match self.route {
            Route::Node | Route::Unequal => settings.transports(Transports::SHM),
            Route::Ucx => settings.transports(Transports::UCX),
            Route::TwoNodes => settings
                .transports(Transports::SHM | Transports::UCX)
                .node(Some((rank % 2).to_string())),
        };
        let context = Context::new(settings.build().unwrap());
        let files = Files { folder: folder.into(), rank, size: self.size(), round: 0 };
        (self.body)(&mut Rank::new(self, TeamFactory { context, files }));
    }
}

fn await_all(children: &mut [Child], folder: &Path) -> Result<(), String> {
    let limit = env::var("GPU_TEST_SECONDS").map_or(TIME_LIMIT, |text| text.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(limit);
    while Instant::now() < deadline {
        let mut are_done = true;
        for (index, child) in children.iter_mut().enumerate() {
            match child.try_wait().unwrap() {
                None => are_done = false,
                Some(status) if status.success() => {}
                Some(status) if status.signal() == Some(9) && folder.join(KILL_MARKER).exists() => {
                }
                Some(status) => return Err(format!("process {index} ended with {status}")),
            }
        }
        if are_done {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(20));
    }
    Err(format!("it did not end within {limit} s"))
}

/// Plays this process's part in a case, if it was started for one.
pub(crate) fn serve_if_child<'a>(mut cases: impl Iterator<Item = &'a Case>) -> bool {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [first, title, rank, folder] = &arguments[..] else { return false };
    let Some(&case) = cases.find(|case| first == "child" && case.title() == *title) else {
        return false;
    };
    // Unwinding would wait for ranks that are waiting for this one.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        process::abort();
    }));
    match case.ranks {
        Ranks::Processes(_) => case.serve(rank.parse().unwrap(), folder.as_ref()),
        Ranks::Threads(size) => thread::scope(|scope| {
            (0..size).for_each(|rank| drop(scope.spawn(move || case.serve(rank, folder.as_ref()))));
        }),
    }
    true
}

/// Forms one team after another.
pub(crate) struct TeamFactory {
    context: Context,
    pub files: Files,
}

impl TeamFactory {
    pub(crate) fn team(&mut self) -> Team {
        let rank = self.files.rank;
        raw::join(
            &self.context,
            &mut self.files,
            Candidate { world_rank: rank, ..Candidate::default() },
        )
        .unwrap()
    }
}

/// Each message is a file.
pub(crate) struct Files {
    pub folder: PathBuf,
    rank: usize,
    size: usize,
    round: usize,
}

impl Bootstrap for Files {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, outgoing: Vec<Vec<u8>>) -> sidestep::Result<Vec<Vec<u8>>> {
        self.round += 1;
        let path = |from: usize, to: usize| self.folder.join(format!("{}-{from}-{to}", self.round));
        for (peer, message) in outgoing.iter().enumerate() {
            let draft = path(self.rank, peer).with_extension("draft");
            fs::write(&draft, message).unwrap();
            fs::rename(draft, path(self.rank, peer)).unwrap();
        }
        let receive = |peer| loop {
            match fs::read(path(peer, self.rank)) {
                Ok(message) => return message,
                Err(_) => thread::sleep(Duration::from_micros(200)),
            }
        };
        Ok((0..self.size).map(receive).collect())
    }
}
