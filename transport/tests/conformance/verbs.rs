//! What only an RDMA port could get wrong. The faults need `scripts/rxe` with at least 3 ranks.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use rustix::fs::{FlockOperation, flock};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};
use sidestep_transport::verbs::{Options, Verbs};
use sidestep_transport::{Access, Await, Error, ProcessId, Transport};

use crate::connecting::assert_works;
use crate::leaving::assert_lost;
use crate::node::{Allocator, Node, Pair, Subject, ordinary_memory, pattern, until};

pub(crate) fn open() -> (Box<dyn Transport>, Allocator) {
    (Box::new(Verbs::open(&Options::default()).unwrap()), ordinary_memory())
}

fn on(device: &str) -> Options {
    Options { device: Some(device.into()), ..Default::default() }
}

/// A pair from rxe1 to rxe2, whose packets cross the bridge.
fn across(subject: &Subject, len: usize) -> Pair {
    fn open<const RANK: usize>() -> (Box<dyn Transport>, Allocator) {
        (Box::new(Verbs::open(&on(&format!("rxe{RANK}"))).unwrap()), ordinary_memory())
    }
    let [origin, target] =
        [open::<1>, open::<2>].map(|open| Node::open(&Subject { open, ..*subject }));
    Pair::between(origin, target, len)
}

/// Sole use of the links of ranks 1 and 2. Rank 2's is mended afterwards.
pub(crate) struct Cable(#[expect(dead_code, reason = "it holds the lock")] File);

impl Cable {
    pub(crate) fn take() -> Self {
        let lock = File::create(env::temp_dir().join("sidestep-cable.lock")).unwrap();
        flock(&lock, FlockOperation::LockExclusive).unwrap();
        Self(lock)
    }

    pub(crate) fn set(&self, fault: &str) {
        let status = Command::new("rxe-link").arg("2").args(fault.split(' ')).status();
        assert!(status.expect("this case needs scripts/rxe").success());
    }

    fn plug_in(&self) {
        // Starting `rxe-link` takes seconds in a busy guest, by which a brief outage is a long one.
        let flags = libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_MULTICAST;
        fs::write("/sys/class/net/port2/flags", flags.to_string()).unwrap();
        until("the port", || Verbs::open(&on("rxe2")).is_ok());
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.set("clear");
        self.plug_in();
    }
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

fn refusal(options: Options) -> String {
    match Verbs::open(&options).map(|verbs| verbs.describe()) {
        Err(Error::Unavailable(text)) => text,
        other => panic!("{other:?}"),
    }
}

/// Signalled puts of many sizes, each checked the moment that its signal shows, and read back.
fn survive(subject: &Subject, fault: &str) {
    const SLOT: usize = 64 << 10;
    const SLOTS: usize = 24;
    let cable = Cable::take();
    let Pair { mut origin, mut target, local, remote, window } = across(subject, SLOTS * SLOT);
    let (copy, link) = (origin.area(local.len), window.link);
    cable.set(fault);
    for round in 1..=3 {
        let bytes = pattern(round, local.len);
        local.write(0, &bytes);
        let slots = (0..SLOTS).map(|slot| (slot * SLOT, (SLOT - 8) >> (slot % 12)));
        for (at, len) in slots.clone() {
            let put = window.put(at + 8, &local, at + 8, len);
            origin.post(link, put, window.signal(at, round), Await::Local);
        }
        for (at, len) in slots.clone() {
            until("a signal", || {
                origin.poll();
                target.poll();
                origin.transport.check(link).unwrap();
                remote.word(at) == round
            });
            assert!(remote.holds(at + 8, &bytes[at + 8..][..len]));
            origin.post(link, window.get(at + 8, &copy, at + 8, len), None, Await::Remote);
        }
        origin.finish();
        assert!(slots.into_iter().all(|(at, len)| copy.holds(at + 8, &bytes[at + 8..][..len])));
    }
}

pub(crate) fn packet_loss_costs_no_data(subject: &Subject) {
    survive(subject, "loss 1%");
}

pub(crate) fn reordering_costs_no_data(subject: &Subject) {
    survive(subject, "delay 2ms reorder 5%");
}

pub(crate) fn a_brief_outage_is_outlasted(subject: &Subject) {
    let cable = Cable::take();
    let mut pair = across(subject, 4096);
    assert_works(&mut pair, 1);
    cable.set("down");
    pair.origin.post(pair.window.link, None, pair.window.signal(0, 7), Await::Remote);
    thread::sleep(Duration::from_millis(1500));
    pair.target.poll();
    assert_ne!(pair.remote.word(0), 7);
    cable.plug_in();
    pair.origin.finish();
    pair.target.await_word(&pair.remote, 0, 7);
}

pub(crate) fn a_link_that_stays_down_is_lost_at_both_ends(subject: &Subject) {
    let cable = Cable::take();
    let mut pair = across(subject, 4096);
    assert_works(&mut pair, 1);
    let Pair { origin, target, window, .. } = &mut pair;
    let (link, back) = origin.join(target);
    cable.set("down");
    origin.expects_failures = true;
    // More than a send queue holds.
    (0..200).for_each(|_| origin.post(link, None, window.signal(0, 7), Await::Remote));
    target.transport.check(back).unwrap();

    let ends = ["rxe1 port 1 GID", "10.77.0.2", "rxe2 port 1 GID", "10.77.0.3"];
    assert_mentions(&assert_lost(origin, link), &[&ends[..], &["stopped answering"]].concat());
    assert_mentions(&assert_lost(target, back), &["own port is down"]);
    origin.finish();
    assert_eq!(origin.failures, 200);
}

pub(crate) fn nothing_lands_after_a_loss(subject: &Subject) {
    let cable = Cable::take();
    let Pair { mut origin, mut target, local, remote, window } = across(subject, 4096);
    let (link, back) = origin.join(&mut target);
    cable.set("loss 100%");
    assert_mentions(&assert_lost(&mut target, back), &["never answered", "SIDESTEP_DEVICE"]);

    // The origin has asked nothing, so it still believes in the link.
    cable.set("clear");
    origin.expects_failures = true;
    local.write(0, &pattern(1, local.len));
    origin.post(link, window.put(0, &local, 0, local.len), None, Await::Remote);
    origin.finish();
    assert_eq!(origin.failures, 1);
    assert!(remote.holds(0, &[0; 4096]));
}

pub(crate) fn a_closed_peer_is_known_without_a_timeout(subject: &Subject) {
    let Pair { mut origin, target, window, .. } = Pair::new(subject, 4096);
    drop(target);
    assert_mentions(&origin.transport.check(window.link).unwrap_err().to_string(), &["closed"]);
}

pub(crate) fn a_port_that_cannot_be_had_says_what_to_do(_: &Subject) {
    let cable = Cable::take();
    assert_mentions(&refusal(on("mlx9")), &["\"mlx9\"", "SIDESTEP_DEVICE", "rxe0", "rxe1"]);
    assert_mentions(&refusal(Options { port: Some(2), ..on("rxe1") }), &["rxe1 has no port 2"]);
    assert_mentions(
        &refusal(Options { gid_index: Some(9), ..on("rxe1") }),
        &["rxe1 port 1 has no GID 9", "SIDESTEP_GID_INDEX", "(RoCE v2, 10.77.0.2)"],
    );
    cable.set("down");
    until("the port to go down", || Verbs::open(&on("rxe2")).is_err());
    assert_mentions(&refusal(on("rxe2")), &["rxe2 port 1 is down", "rdma link"]);
}

pub(crate) fn a_failure_to_connect_names_both_ends(_: &Subject) {
    let mut ipv4 = Verbs::open(&on("rxe0")).unwrap();
    let mut link_local = Verbs::open(&Options { gid_index: Some(0), ..on("rxe1") }).unwrap();
    let invitation = link_local.invite(ProcessId(1)).unwrap();
    let outcome = ipv4.connect(ProcessId(2), &invitation);
    let Err(Error::Unreachable(text)) = outcome else { panic!("{outcome:?}") };
    assert_mentions(&text, &["rxe0 port 1 GID", "10.77.0.1", "rxe1 port 1 GID 0", "IPv6"]);
}

pub(crate) fn the_local_rank_picks_the_device(_: &Subject) {
    let _cable = Cable::take();
    for rank in 0..3 {
        // SAFETY: the case has its process to itself, and no other thread reads the environment.
        unsafe { env::set_var("OMPI_COMM_WORLD_LOCAL_RANK", rank.to_string()) };
        assert_eq!(open().0.adapter(), format!("rxe{rank}:1"));
    }
}

pub(crate) fn a_tiny_memlock_limit_suffices_and_a_refusal_is_named(subject: &Subject) {
    let limit = |bytes| Rlimit { current: Some(bytes), ..getrlimit(Resource::Memlock) };
    setrlimit(Resource::Memlock, limit(64 << 10)).unwrap();
    let mut pair = Pair::new(subject, 8192);
    let large = ordinary_memory()(1 << 20);
    // SAFETY: the memory is never freed.
    let outcome = unsafe { pair.origin.transport.register(large, 1 << 20, Access::ReadWrite) };
    assert!(
        matches!(outcome, Err(Error::Memlock { bytes: 0x10_0000, limit: 65536 })),
        "{outcome:?}"
    );
    assert_works(&mut pair, 1);

    setrlimit(Resource::Memlock, limit(0)).unwrap();
    let outcome = Verbs::open(&Options::default()).and_then(|mut verbs| verbs.invite(ProcessId(1)));
    assert!(matches!(outcome, Err(Error::Memlock { limit: 0, .. })), "{outcome:?}");
}

/// A tight limit makes the completion queue smaller than the send queues together.
pub(crate) fn many_links_share_a_small_completion_queue(subject: &Subject) {
    const LINKS: usize = 600;
    let before = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(128 << 10), ..before }).unwrap();
    let (mut origin, mut target) = (Node::open(subject), Node::open(subject));
    setrlimit(Resource::Memlock, before).unwrap();

    let remote = target.area(LINKS * 8);
    let windows = Vec::from_iter((0..LINKS).map(|index| {
        (origin.id, target.id) = (ProcessId(index as u128), ProcessId(index as u128));
        let (link, _) = origin.join(&mut target);
        origin.window(link, &remote)
    }));
    for (index, window) in windows.iter().enumerate() {
        for value in 1..=4 {
            origin.post(window.link, None, window.signal(index * 8, value), Await::Remote);
        }
    }
    origin.finish();
    (0..LINKS).for_each(|index| target.await_word(&remote, index * 8, 4));
}

pub(crate) fn a_forked_child_reads_the_data_and_disturbs_nothing(subject: &Subject) {
    let mut pair = Pair::new(subject, 100_000);
    assert_works(&mut pair, 1);
    let received = pattern(1, pair.remote.len);
    // SAFETY: the child only reads, drops the transports and exits.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        thread::sleep(Duration::from_millis(300));
        let has_data = pair.remote.holds(0, &received);
        drop(pair);
        // SAFETY: it ends the process.
        unsafe { libc::_exit((!has_data).into()) }
    };
    // Writing while the child lives is what would part this process from its pinned pages.
    assert_works(&mut pair, 2);
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_works(&mut pair, 3);
}
