//! Signals that take a receive, and that the receiver's processor sets.

use std::time::Duration;

use sidestep_transport::{Access, Await, Payload};

use crate::leaving::{assert_lost, watch, with_peer};
use crate::node::{Node, Pair, Subject, Window, pattern};

/// More than a process has receives.
const MANY: u64 = 5000;

fn signal_often(node: &mut Node, window: &Window, put: Option<Payload>, words: u64) {
    for value in 1..=MANY {
        let signal = window.signal((value % words * 8) as usize, value);
        node.post(window.link, put, signal, Await::Local);
    }
}

/// One word fits in an immediate, and a hundred do not.
pub(crate) fn a_peer_that_never_polls_holds_up_no_sender(subject: &Subject) {
    let Pair { mut origin, mut target, remote, window, .. } = Pair::new(subject, 4096);
    for words in [1, 100] {
        signal_often(&mut origin, &window, None, words);
        origin.finish();
    }
    for value in MANY - 99..=MANY {
        target.await_word(&remote, (value % 100 * 8) as usize, value);
    }
}

pub(crate) fn a_peer_without_receives_is_lost_only_once_it_dies(subject: &Subject) {
    let (mut node, local, window, mut peer) = with_peer(subject);
    // Two packets, of which only the second is refused.
    let bytes = pattern(1, 4100);
    local.write(8, &bytes);
    peer.stop();
    signal_often(&mut node, &window, window.put(8, &local, 8, bytes.len()), 1);
    watch(&mut node, window.link, Duration::from_secs(2)).unwrap();
    peer.resume();
    node.post(window.link, window.get(8, &local, 8192, bytes.len()), None, Await::Remote);
    node.finish();
    assert!(local.holds(8192, &bytes));

    peer.stop();
    signal_often(&mut node, &window, None, 1);
    watch(&mut node, window.link, Duration::from_secs(2)).unwrap();
    node.expects_failures = true;
    peer.kill();
    assert_lost(&mut node, window.link);
    node.finish();
    assert!(node.failures > 0);
}

pub(crate) fn a_loss_shows_the_signals_that_came_before_it(subject: &Subject) {
    let Pair { mut origin, mut target, remote, window, .. } = Pair::new(subject, 4096);
    let (_, back) = origin.join(&mut target);
    for value in [1, 2] {
        origin.post(window.link, None, window.signal(0, value), Await::Remote);
    }
    origin.finish();
    target.transport.lose_if_unanswered(back);
    assert_eq!(remote.word(0), 2);
    assert!(target.transport.check(back).is_err());
}

/// The memory is registered again, perhaps under the same key, before its owner polls.
pub(crate) fn a_signal_does_not_outlive_its_registration(subject: &Subject) {
    let Pair { mut origin, mut target, remote, window, .. } = Pair::new(subject, 4096);
    for value in [1, 2] {
        origin.post(window.link, None, window.signal(0, value), Await::Remote);
    }
    origin.finish();
    target.transport.deregister(remote.handle.id);
    let again = target.register(remote.at(0), remote.len, Access::ReadWrite);
    again.write(0, &[0; 8]);
    let window = origin.window(window.link, &again);
    origin.post(window.link, None, window.signal(8, 3), Await::Local);
    target.await_word(&again, 8, 3);
    assert_eq!(again.word(0), 0);
}

pub(crate) fn a_signal_sets_only_a_writable_word(subject: &Subject) {
    let cases = [
        (Access::Read, 8),
        (Access::ReadWrite, 0),
        (Access::ReadWrite, 12),
        (Access::ReadWrite, 24),
    ];
    for (access, offset) in cases {
        let Pair { mut origin, mut target, remote, window, .. } = Pair::new(subject, 64);
        let (link, back) = origin.join(&mut target);
        let part = target.register(remote.at(8), 20, access);
        let window = origin.import(link, &part.handle.key, window.address);
        origin.post(link, None, window.signal(offset, u64::MAX), Await::Remote);
        origin.finish();
        let outcome = watch(&mut target, back, Duration::from_millis(100));
        assert_eq!(outcome.is_err(), access == Access::ReadWrite, "{offset}: {outcome:?}");
        assert!(remote.holds(0, &[0; 64]), "{offset}");
    }
}
