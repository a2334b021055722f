//! The secret of a job that names none: a private file in the user's home.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

use super::handshake::random_nonce;
use crate::{Error, Result, Secret};

/// In no XDG folder, as sites point those at each node's own disk.
pub(super) const FILE_NAME: &str = ".sidestep-key";

const SHORTEST: usize = 16;
const LONGEST: u64 = 4096;

/// Reads the user's key, which the first rank to miss it makes.
pub(super) fn of_user() -> Result<Secret> {
    let key = match std::env::home_dir().filter(|home| home.is_absolute()) {
        Some(home) => read_or_make(&home)
            .map_err(|cause| format!("cannot use the key {:?}: {cause}", home.join(FILE_NAME))),
        None => Err("there is no home directory to hold a key".into()),
    };
    key.map_err(|cause| {
        Error::Bootstrap(format!(
            "{cause}. To do without that file, set SIDESTEP_RENDEZVOUS_SECRET to the same random \
             text on every rank"
        ))
    })
}

fn read_or_make(home: &Path) -> io::Result<Secret> {
    let (path, _guard) = (home.join(FILE_NAME), sidestep_util::StdioGuard::hold());
    match read(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            // Another rank may have won, and NFS may report a link that it made as a failure.
            let key = format!("{:032x}\n", u128::from_ne_bytes(random_nonce()?));
            let made = sidestep_util::atomic::create(&path, key.as_bytes(), 0o600);
            read(&path).or_else(|cause| made.and(Err(cause)))
        }
        found => found,
    }
}

fn read(path: &Path) -> io::Result<Secret> {
    // Where others can write, a link could lead to a file whose text they know.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let (found, mut text) = (file.metadata()?, Vec::new());
    let fault = if !found.is_file() {
        "it is not a file"
    } else if found.uid() != geteuid().as_raw() {
        "another user owns it"
    } else if found.mode() & 0o077 != 0 {
        "other users have access to it; remove it, and the next job makes a private one"
    } else {
        file.take(LONGEST).read_to_end(&mut text)?;
        match text.trim_ascii() {
            key if key.len() >= SHORTEST => return Ok(Secret::new(key)),
            _ => "it is too short; remove it, and the next job makes a new one",
        }
    };
    Err(io::Error::other(fault))
}

#[test]
fn ranks_that_race_all_get_one_key_and_leave_one_file() {
    let race = |_| {
        let (home, start) = (tempfile::tempdir().unwrap(), std::sync::Barrier::new(16));
        let rank = || {
            start.wait();
            read_or_make(home.path()).unwrap()
        };
        let keys = std::thread::scope(|scope| {
            [(); 16].map(|()| scope.spawn(rank)).map(|rank| rank.join().unwrap())
        });
        assert!(keys.iter().all(|key| *key == keys[0]));
        assert_eq!(home.path().read_dir().unwrap().count(), 1);
        keys[0].0.clone()
    };
    assert_eq!((0..5).map(race).collect::<std::collections::BTreeSet<_>>().len(), 5);
}
