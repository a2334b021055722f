//! Puts, gets, signals and their completions.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use sidestep_transport::Await;

use crate::node::{Pair, Subject, pattern, until};

const SIZES: [usize; 12] = [1, 7, 8, 63, 220, 513, 4096, 8192, 8193, 65_536, 100_003, 1 << 20];

pub(crate) fn puts_and_gets_move_exactly_their_bytes(subject: &Subject) {
    const GUARD: usize = 61;
    let Pair { mut origin, mut target, local, remote, window } =
        Pair::new(subject, (1 << 20) + 2 * GUARD);
    for (seed, len) in (0..).zip(SIZES) {
        let bytes = pattern(seed, len);
        let guarded = [&[0; GUARD], &bytes[..], &[0; GUARD]].concat();
        local.write(0, &pattern(99, guarded.len()));
        local.write(3, &bytes);
        origin.post(window.link, window.put(GUARD, &local, 3, len), None, Await::Remote);
        origin.finish_with(&mut target);
        assert!(remote.holds(0, &guarded), "a put of {len} bytes");

        for completion in [Await::Local, Await::Remote] {
            local.write(0, &vec![0; guarded.len()]);
            origin.post(window.link, window.get(GUARD, &local, GUARD, len), None, completion);
            origin.finish_with(&mut target);
            assert!(local.holds(0, &guarded), "a get of {len} bytes");
        }
    }
}

pub(crate) fn signals_follow_earlier_puts(subject: &Subject) {
    race_signals(subject, 120, true);
}

/// It polls only once the sender has its completions.
pub(crate) fn signals_follow_earlier_puts_to_a_peer_that_does_not_poll(subject: &Subject) {
    race_signals(subject, 24, false);
}

/// A reader on another thread inspects everything at the moment that it sees the last signal.
fn race_signals(subject: &Subject, rounds: u64, polls_early: bool) {
    const PIECES: usize = 3;
    let size = |round: u64| SIZES[round as usize % SIZES.len()].min(200_000);
    let Pair { mut origin, mut target, local, remote, window } =
        Pair::new(subject, PIECES * 200_000);
    // Another registration, since a transport might order only within one.
    let words = target.area(16);
    let flags = origin.window(window.link, &words);
    let (sent, inspected) = (AtomicU64::new(0), AtomicU64::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 1..=rounds {
                let bytes = pattern(round, PIECES * size(round));
                until("a signal", || {
                    if polls_early || sent.load(SeqCst) == round {
                        target.poll();
                    }
                    words.word(8) == round
                });
                assert!(remote.holds(bytes.len() - 1, &bytes[bytes.len() - 1..]), "round {round}");
                assert_eq!(words.word(0), !round, "an earlier signal");
                assert!(remote.holds(0, &bytes), "round {round}");
                inspected.store(round, SeqCst);
            }
        });
        for round in 1..=rounds {
            let len = size(round);
            local.write(0, &pattern(round, PIECES * len));
            let piece = |index: usize| window.put(index * len, &local, index * len, len);
            origin.post(window.link, piece(0), None, Await::Local);
            origin.post(window.link, piece(1), flags.signal(0, !round), Await::Local);
            if round % 5 < 2 {
                origin.post(window.link, piece(2), flags.signal(8, round), Await::Local);
            } else {
                origin.post(window.link, piece(2), None, Await::Local);
                origin.post(window.link, None, flags.signal(8, round), Await::Local);
            }
            origin.finish();
            sent.store(round, SeqCst);
            until("the reader", || inspected.load(SeqCst) == round);
        }
    });
}

pub(crate) fn empty_operations_complete_and_write_nothing(subject: &Subject) {
    let Pair { mut origin, mut target, local, remote, window } = Pair::new(subject, 64);
    local.write(0, &pattern(1, 64));
    for completion in [Await::Remote, Await::Local] {
        for offset in [0, 64] {
            origin.post(window.link, window.put(offset, &local, offset, 0), None, completion);
            origin.post(window.link, window.get(offset, &local, offset, 0), None, completion);
            origin.finish_with(&mut target);
        }
    }
    assert!(remote.holds(0, &[0; 64]) && local.holds(0, &pattern(1, 64)));

    let (nothing, signal) = (window.put(0, &local, 0, 0), window.signal(8, u64::MAX));
    origin.post(window.link, nothing, signal, Await::Remote);
    origin.finish_with(&mut target);
    target.await_word(&remote, 8, u64::MAX);
    assert!(remote.holds(0, &[0; 8]) && remote.holds(16, &[0; 48]));
}

pub(crate) fn many_queued_posts_each_complete_once(subject: &Subject) {
    const POSTS: usize = 5000;
    const PIECE: usize = 600;
    let Pair { mut origin, mut target, local, remote, window } = Pair::new(subject, POSTS * PIECE);
    let words = target.area(POSTS * 8);
    let flags = origin.window(window.link, &words);
    let bytes = pattern(1, local.len);
    local.write(0, &bytes);
    let signalled = |index: &usize| index.is_multiple_of(7) || *index == POSTS - 1;
    for index in 0..POSTS {
        let signal = flags.signal(index * 8, index as u64 + 1).filter(|_| signalled(&index));
        let completion = if index % 3 == 0 { Await::Remote } else { Await::Local };
        let put = window.put(index * PIECE, &local, index * PIECE, PIECE);
        origin.post(window.link, put, signal, completion);
    }
    origin.finish_with(&mut target);
    target.await_word(&words, (POSTS - 1) * 8, POSTS as u64);
    assert!(remote.holds(0, &bytes));
    assert!((0..POSTS).filter(signalled).all(|index| words.word(index * 8) == index as u64 + 1));
    (0..1000).for_each(|_| origin.poll());
}

/// The first round is the link's first traffic. The last is more than a socket's buffers hold.
pub(crate) fn local_completion_needs_no_further_call_from_either_side(subject: &Subject) {
    const PIECE: usize = 1 << 20;
    let Pair { mut origin, mut target, local, remote, window } = Pair::new(subject, 8 + 8 * PIECE);
    for (round, len) in (1..).zip([8, 8192, 8 * PIECE]) {
        let bytes = pattern(round, len);
        local.write(8, &bytes);
        for at in (0..len).step_by(PIECE) {
            let put = window.put(8 + at, &local, 8 + at, PIECE.min(len));
            origin.post(window.link, put, None, Await::Local);
        }
        origin.post(window.link, None, window.signal(0, round), Await::Local);
        origin.finish();
        local.write(8, &vec![0; len]);
        until("the last bytes", || remote.word(len).to_ne_bytes() == bytes[len - 8..]);
        target.await_word(&remote, 0, round);
        assert!(remote.holds(8, &bytes), "{len} bytes");
    }
}

/// It sees Rust's allocations only.
pub(crate) fn warm_posts_do_not_allocate(subject: &Subject) {
    let Pair { mut origin, mut target, local, window, .. } = Pair::new(subject, 8 + 8192);
    let mut burst = |posts| {
        for _ in 0..posts {
            origin.post(window.link, window.put(8, &local, 8, 8192), None, Await::Remote);
            let (put, signal) = (window.put(8, &local, 8, 8), window.signal(0, 1));
            origin.post(window.link, put, signal, Await::Local);
        }
        origin.finish_with(&mut target);
    };
    (0..3).for_each(|_| burst(32));
    let before = ALLOCATIONS.get();
    (0..50).for_each(|_| burst(2));
    assert_eq!(ALLOCATIONS.get(), before);
}

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: `GlobalAlloc` is never asked for a layout of size 0.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: `alloc` took the block from the system's allocator, with this layout.
        unsafe { System.dealloc(start, layout) }
    }
}
