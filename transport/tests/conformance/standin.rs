//! What only the stand-in adapter can show, and that it refuses what a real one would.

use sidestep_transport::{Access, Await, Error, ProcessId};

use crate::leaving::assert_lost;
use crate::node::{Node, Pair, Subject};

/// The subject's adapter has 8 queue pairs.
pub(crate) fn running_out_of_queue_pairs_is_named(subject: &Subject) {
    let [mut first, mut second] = [(); 2].map(|()| Node::open(subject));
    assert_eq!(first.transport.capacity().unwrap().max_qp, 8);
    (0..5).for_each(|peer| drop(first.transport.invite(ProcessId(peer)).unwrap()));
    (0..3).for_each(|peer| drop(second.transport.invite(ProcessId(peer)).unwrap()));
    let outcome = second.transport.invite(ProcessId(3));
    let Err(Error::Unavailable(text)) = outcome else { panic!("{outcome:?}") };
    assert!(text.contains("its 8 (max_qp)"), "{text}");
    drop(first);
    second.transport.invite(ProcessId(3)).unwrap();
}

pub(crate) fn a_put_needs_a_live_key_to_a_writable_range(subject: &Subject) {
    for (access, len, is_live) in
        [(Access::Read, 32, true), (Access::ReadWrite, 33, true), (Access::ReadWrite, 32, false)]
    {
        let Pair { mut origin, mut target, local, remote, window } = Pair::new(subject, 64);
        let part = target.register(remote.at(0), 32, access);
        let window = origin.window(window.link, &part);
        if !is_live {
            target.transport.deregister(part.handle.id);
        }
        local.write(0, &[1; 64]);
        origin.expects_failures = true;
        origin.post(window.link, window.put(0, &local, 0, len), None, Await::Remote);
        assert!(assert_lost(&mut origin, window.link).contains("remote key"));
        assert!(remote.holds(0, &[0; 64]));
    }
}

fn work_requests() -> u64 {
    #[repr(C)]
    struct Counts([u64; 3]);
    // SAFETY: the library is loaded already, and that is the signature in `standin.h`.
    unsafe {
        let library = libloading::Library::new("libibverbs.so.1").unwrap();
        library.get::<extern "C" fn() -> Counts>(b"standin_counts").unwrap()().0[0]
    }
}

/// A word's first signal takes another, and so does a put that adaptive routing may spread.
pub(crate) fn a_short_put_and_its_signal_are_one_work_request(subject: &Subject) {
    let Pair { mut origin, mut target, local, remote, window } = Pair::new(subject, 16 << 10);
    for (value, (len, expected)) in (1..).zip([(8, 2), (8, 1), (0, 1), (8192, 1), (8193, 2)]) {
        let (before, put) = (work_requests(), window.put(8, &local, 8, len));
        origin.post(window.link, put, window.signal(0, value), Await::Local);
        origin.finish();
        target.await_word(&remote, 0, value);
        assert_eq!(work_requests() - before, expected, "{len} bytes");
    }
}
