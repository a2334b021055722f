//! Who gets into a rendezvous that names no secret.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use sidestep_tests::*;
use tempfile::tempdir;
use tokio::net::TcpSocket;

const KEY: &str = ".sidestep-key";
const VARIABLE: &str = "SIDESTEP_RENDEZVOUS_SECRET";
const NOBODY: u32 = 65534;

pub(super) fn tests() -> Vec<Trial> {
    vec![
        Trial::test("strangers::ranks_share_a_new_home_or_a_secret", home_or_secret),
        Trial::test("strangers::another_key_is_refused", || refused_and_the_job_goes_on(None)),
        Trial::test("strangers::a_bad_key_is_an_error_on_every_rank", bad_keys),
        (Trial::test("strangers::another_user_is_refused", another_user).with_kind("needs root"))
            .with_ignored_flag(!rustix::process::geteuid().is_root()),
    ]
}

/// A size, and a port that is bound but not listened on, so that only rank 0 can take it.
struct Venue(usize, TcpSocket);

impl Venue {
    fn new(size: usize) -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind("127.0.0.1:0".parse()?)?;
        Ok(Self(size, socket))
    }

    fn rank(&self, rank: usize, home: &Path, user: Option<u32>) -> Result<Command> {
        let mut command = Command::new("timeout");
        command.env_clear().env("HOME", home).arg("120");
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.0.to_string());
        command.env("SIDESTEP_RENDEZVOUS", self.1.local_addr()?.to_string());
        if let Some(user) = user {
            command.args(["setpriv", "--clear-groups"]);
            command.args([format!("--reuid={user}"), format!("--regid={user}")]);
        }
        // Another user may not be able to search the folders above it.
        command.current_dir(build_folder()?);
        command.args(["./sidestep-bench", "--sizes", "8", "--calls", "2"]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }
}

#[track_caller]
fn refused(mut rank: Command, reason: &str) -> Result {
    let output = rank.output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{stderr}");
    assert!(stderr.contains(reason) && stderr.contains(VARIABLE), "{stderr}");
    Ok(())
}

fn finish(ranks: Vec<Child>) -> Result {
    for rank in ranks {
        let output = rank.wait_with_output()?;
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    Ok(())
}

fn home_or_secret() -> Result {
    let (venue, home) = (Venue::new(6)?, tempdir()?);
    let start = |rank| Ok(venue.rank(rank, home.path(), None)?.spawn()?);
    finish((0..6).map(start).collect::<Result<_>>()?)?;
    let key = home.path().join(KEY);
    assert_eq!((key.metadata()?.mode() & 0o777, home.path().read_dir()?.count()), (0o600, 1));

    let venue = Venue::new(2)?;
    let mut homeless = venue.rank(1, &home.path().join("absent"), None)?;
    homeless.env(VARIABLE, fs::read_to_string(key)?.trim());
    finish(vec![venue.rank(0, home.path(), None)?.spawn()?, homeless.spawn()?])
}

/// Rank 0 speaks while it still waits, and only once.
fn refused_and_the_job_goes_on(user: Option<u32>) -> Result {
    let (venue, ours, theirs) = (Venue::new(2)?, tempdir()?, tempdir()?);
    chown(&theirs, user, user)?;
    let (mut host, mut said) = (venue.rank(0, ours.path(), None)?.spawn()?, String::new());
    refused(venue.rank(1, theirs.path(), user)?, "its secret is not rank 0's")?;
    BufReader::new(host.stderr.as_mut().ok_or("no pipe")?).read_line(&mut said)?;
    assert!(said.contains("rank 1 from 127.0.0.1 was turned away") && said.contains(VARIABLE));
    refused(venue.rank(1, theirs.path(), user)?, "its secret is not rank 0's")?;
    finish(vec![host, venue.rank(1, ours.path(), None)?.spawn()?])
}

fn plant(key: &Path, text: &str, mode: u32) -> Result {
    fs::write(key, text)?;
    Ok(fs::set_permissions(key, Permissions::from_mode(mode))?)
}

fn bad_keys() -> Result {
    let (venue, home) = (Venue::new(2)?, tempdir()?);
    let key = home.path().join(KEY);
    let all_refused = |home: &Path, reason| {
        (0..2).try_for_each(|it| refused(venue.rank(it, home, None)?, reason))
    };
    all_refused(&home.path().join("absent"), "No such file")?;
    all_refused(".".as_ref(), "no home directory")?;
    for (text, mode, reason) in
        [(&*"x".repeat(32), 0o640, "other users have access"), ("\n", 0o600, "too short")]
    {
        plant(&key, text, mode)?;
        all_refused(home.path(), reason)?;
        assert_eq!(fs::read_to_string(&key)?, text);
    }
    fs::remove_file(&key)?;
    symlink("elsewhere", &key)?;
    all_refused(home.path(), "symbolic links")
}

fn another_user() -> Result {
    refused_and_the_job_goes_on(Some(NOBODY))?;

    let (venue, home) = (Venue::new(2)?, tempdir()?);
    let key = home.path().join(KEY);
    refused(venue.rank(1, home.path(), Some(NOBODY))?, "Permission denied")?;
    plant(&key, &"x".repeat(32), 0o600)?;
    chown(&key, Some(NOBODY), None)?;
    refused(venue.rank(0, home.path(), None)?, "another user owns it")
}
