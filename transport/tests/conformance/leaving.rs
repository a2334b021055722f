//! Peers that die, pause or close, and closing ourselves.

use std::time::{Duration, Instant};
use std::{mem, thread};

use sidestep_transport::{Await, Error, LinkId, Medium};

use crate::connecting::assert_works;
use crate::node::{Area, Node, Pair, Subject, Window, pattern, until};
use crate::process::{PEER_AREA, Peer, allow_output, flood};

const LOSS_DEADLINE: Duration = Duration::from_secs(20);
/// What the contract adds to that where only the peer's process could answer.
pub(crate) const SILENCE: Duration = Duration::from_secs(30);

/// Polls and asks as the contract says a caller should, for up to `limit`.
pub(crate) fn watch(node: &mut Node, link: LinkId, limit: Duration) -> Result<(), Error> {
    let start = Instant::now();
    while start.elapsed() < limit {
        node.transport.check(link)?;
        for _ in 0..50 {
            node.poll();
            thread::sleep(Duration::from_millis(2));
        }
    }
    Ok(())
}

/// Gives the reason.
#[track_caller]
pub(crate) fn assert_lost(node: &mut Node, link: LinkId) -> String {
    let outcome = watch(node, link, LOSS_DEADLINE);
    let Err(loss @ Error::Lost(_)) = outcome else { panic!("{outcome:?}") };
    assert!(node.transport.check(link).is_err(), "a lost link stays lost");
    loss.to_string()
}

/// A node whose link to a child process has carried a round trip.
pub(crate) fn with_peer(subject: &Subject) -> (Node, Area, Window, Peer) {
    let mut peer = Peer::spawn();
    let mut node = Node::open(subject);
    let window = peer.join(&mut node);
    let local = node.area(PEER_AREA);
    node.post(window.link, window.put(0, &local, 0, 8), None, Await::Remote);
    node.finish();
    (node, local, window, peer)
}

pub(crate) fn a_killed_idle_peer_is_noticed(subject: &Subject) {
    let (mut node, _, window, mut peer) = with_peer(subject);
    watch(&mut node, window.link, Duration::from_millis(200)).unwrap();
    peer.kill();
    assert_lost(&mut node, window.link);
}

pub(crate) fn a_peer_killed_before_any_traffic_is_noticed(subject: &Subject) {
    // UCX logs a connection that is refused.
    allow_output();
    let mut peer = Peer::spawn();
    let mut node = Node::open(subject);
    let window = peer.join(&mut node);
    peer.kill();
    if subject.medium == Medium::Fabric {
        let _ = watch(&mut node, window.link, SILENCE);
    }
    assert_lost(&mut node, window.link);
}

/// UCX's own thread acknowledges our half of the wire-up, but only polling sends the peer's last
/// message. We are left waiting with nothing in flight, so no timer of UCX's runs.
pub(crate) fn a_peer_killed_halfway_through_wire_up_is_noticed(subject: &Subject) {
    let mut peer = Peer::spawn_exiting();
    let mut node = Node::open(subject);
    let (id, invitation) = peer.swap_invitations(&mut node);
    // By connecting last we become the side that waits for that message.
    thread::sleep(Duration::from_secs(3));
    let link = node.transport.connect(id, &invitation).unwrap().id;
    peer.kill();
    let _ = watch(&mut node, link, SILENCE);
    assert_lost(&mut node, link);
}

pub(crate) fn a_killed_peer_ends_every_operation_and_spares_other_links(subject: &Subject) {
    let (mut node, local, window, mut peer) = with_peer(subject);
    let mut bystander = Node::open(subject);
    let (link, _) = node.join(&mut bystander);
    node.expects_failures = true;
    peer.stop();
    flood(&mut node, &local, &window);
    (0..100).for_each(|_| node.poll());
    peer.kill();
    assert_lost(&mut node, window.link);
    node.finish();

    // Shared memory outlives its owner, so there an operation may still succeed.
    let before = node.failures;
    node.post(window.link, window.put(8, &local, 8, 8), window.signal(0, 1), Await::Remote);
    node.finish();
    assert!(node.failures == before + 1 || window.import.mapping.is_some());
    node.transport.unimport(window.import.id);

    node.expects_failures = false;
    node.transport.check(link).unwrap();
    let remote = bystander.area(PEER_AREA);
    let window = node.window(link, &remote);
    assert_works(&mut Pair { origin: node, target: bystander, local, remote, window }, 1);
}

/// The survivor finds the dead peer's puts and gets still waiting, and cannot answer them.
pub(crate) fn a_peer_killed_while_sending_is_survived(subject: &Subject) {
    let (mut node, local, window, mut peer) = with_peer(subject);
    if subject.medium == Medium::Memory {
        // UCX's shared memory leaks the answers that it could not send, and says so at the end.
        allow_output();
    }
    peer.flood(&local);
    until("the flood", || {
        node.poll();
        local.word(0) != 0
    });
    thread::sleep(Duration::from_millis(3));
    peer.kill();
    assert_lost(&mut node, window.link);

    let bytes = pattern(1, local.len);
    local.write(0, &bytes);
    (0..1000).for_each(|_| node.poll());
    assert!(local.holds(0, &bytes));
}

pub(crate) fn peers_may_leave_at_different_times_without_any_traffic(subject: &Subject) {
    let [mut first, mut second, mut last] = [(); 3].map(|()| Node::open(subject));
    first.join(&mut second);
    let links = [last.join(&mut first).0, last.join(&mut second).0];
    drop(first);
    thread::sleep(Duration::from_millis(100));
    drop(second);
    for link in links {
        assert_lost(&mut last, link);
    }
}

fn outlast_a_stop(subject: &Subject, pause: Duration) {
    let (mut node, local, window, peer) = with_peer(subject);
    let bytes = pattern(1, 1000);
    local.write(8, &bytes);
    peer.stop();
    flood(&mut node, &local, &window);
    watch(&mut node, window.link, pause).unwrap();
    peer.resume();
    node.finish();
    node.post(window.link, window.get(8, &local, PEER_AREA / 2, 1000), None, Await::Remote);
    node.finish();
    assert!(local.holds(PEER_AREA / 2, &bytes));
    node.transport.check(window.link).unwrap();
}

pub(crate) fn a_stopped_peer_is_not_lost(subject: &Subject) {
    outlast_a_stop(subject, Duration::from_millis(1500));
}

pub(crate) fn a_peer_stopped_for_a_minute_is_not_lost(subject: &Subject) {
    outlast_a_stop(subject, Duration::from_secs(65));
}

pub(crate) fn dropping_delivers_what_was_posted(subject: &Subject) {
    let (mut origin, mut target) = (Node::open(subject), Node::open(subject));
    let (link, back) = origin.join(&mut target);
    let (local, remote) = (origin.area(1 << 20), target.area(1 << 20));
    let window = origin.window(link, &remote);
    let bytes = pattern(1, local.len - 8);
    local.write(8, &bytes);
    origin.post(link, window.put(8, &local, 8, bytes.len()), window.signal(0, 1), Await::Local);
    drop(origin);
    target.await_word(&remote, 0, 1);
    assert!(remote.holds(8, &bytes));
    assert_lost(&mut target, back);
}

pub(crate) fn dropping_does_not_wait_for_ever(subject: &Subject) {
    let (mut node, local, window, mut peer) = with_peer(subject);
    peer.stop();
    flood(&mut node, &local, &window);
    let start = Instant::now();
    drop(node);
    assert!(start.elapsed() < LOSS_DEADLINE);

    // The gets that the peer now answers must go nowhere.
    let bytes = pattern(1, local.len);
    local.write(0, &bytes);
    peer.resume();
    thread::sleep(Duration::from_millis(200));
    assert!(local.holds(0, &bytes));
    assert!(peer.is_alive());
}

pub(crate) fn nothing_lands_after_a_drop(subject: &Subject) {
    let mut pair = Pair::new(subject, 100_000);
    assert_works(&mut pair, 1);
    let Pair { mut origin, target, local, remote, window } = pair;
    drop(target);
    // Plain stores cannot be revoked, so there only a caller that has seen the loss is bound.
    if window.import.mapping.is_none() {
        origin.expects_failures = true;
        local.write(0, &pattern(2, local.len));
        origin.post(window.link, window.put(0, &local, 0, local.len), None, Await::Remote);
    }
    assert_lost(&mut origin, window.link);
    origin.finish();
    assert_eq!(origin.failures, usize::from(origin.expects_failures));
    assert!(remote.holds(0, &pattern(1, remote.len)));
}

/// `isolate` checks the exit status, and that nothing is printed.
pub(crate) fn exiting_without_a_drop_is_quiet(subject: &Subject) {
    let mut pair = Pair::new(subject, PEER_AREA);
    assert_works(&mut pair, 1);
    flood(&mut pair.origin, &pair.local, &pair.window);
    mem::forget(pair);
}
