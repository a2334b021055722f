//! Links that come late, and links that come in thousands.

use std::{env, fs};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidestep_transport::{Await, ProcessId};

use crate::node::{Node, Pair, Subject, pattern, until};
use crate::process::allow_output;

const LEN: usize = 128 << 10;

/// Each step of a late connection has traffic in flight and polls around it. The first side to
/// connect stays silent until the other has, as the contract asks.
pub(crate) fn links_are_made_late_while_others_carry_traffic(subject: &Subject) {
    let mut pair = Pair::new(subject, LEN);
    let mut round = 0;
    let mut amid_traffic = |late: &mut Node, step: &mut dyn FnMut(&mut Node, &mut Node)| {
        let Pair { origin, target, local, remote, window } = &mut pair;
        round += 1;
        let bytes = pattern(round, LEN);
        local.write(0, &bytes);
        for at in (0..LEN).step_by(LEN / 8) {
            origin.post(window.link, window.put(at, local, at, LEN / 8), None, Await::Remote);
        }
        step(origin, late);
        until("completions", || {
            [&mut *origin, &mut *target, &mut *late].into_iter().for_each(Node::poll);
            origin.is_idle() && late.is_idle()
        });
        assert!(remote.holds(0, &bytes));
    };

    for _ in 0..2 {
        let late = &mut Node::open(subject);
        let (mut from_old, mut from_late, mut links) = (Vec::new(), Vec::new(), [None; 2]);
        amid_traffic(late, &mut |old, late| from_old = old.transport.invite(late.id).unwrap());
        amid_traffic(late, &mut |old, late| {
            from_late = late.transport.invite(old.id).unwrap();
            links[1] = Some(late.transport.connect(old.id, &from_old).unwrap().id);
        });
        amid_traffic(late, &mut |old, late| {
            links[0] = Some(old.transport.connect(late.id, &from_late).unwrap().id);
        });
        let mut areas = Vec::new();
        amid_traffic(late, &mut |old, late| {
            areas = vec![late.area(8), old.area(8)];
            for ((node, link), area) in [old, late].into_iter().zip(links).zip(&areas) {
                let window = node.window(link.unwrap(), area);
                node.post(window.link, None, window.signal(0, 7), Await::Remote);
            }
        });
        amid_traffic(late, &mut |old, late| {
            late.await_word(&areas[0], 0, 7);
            old.await_word(&areas[1], 0, 7);
        });
    }
}

fn resident_bytes() -> usize {
    let sizes = fs::read_to_string("/proc/self/statm").unwrap();
    sizes.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

/// Both ends of every link are in this process. `CONFORMANCE_LINKS=4095` gives the full figure.
pub(crate) fn a_link_takes_little_memory(subject: &Subject) {
    /// 96 MiB over the peers of one rank among 4,096.
    const MOST_PER_END: usize = 24 << 10;
    const WARM_LINKS: usize = 160;
    let links = env::var("CONFORMANCE_LINKS").map_or(400, |links| links.parse().unwrap());
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    allow_output();

    let at_start = resident_bytes();
    let Pair { mut origin, mut target, local, remote, .. } = Pair::new(subject, LEN);
    local.write(0, &pattern(1, LEN));
    let mut windows = Vec::new();
    let [warm, full] = [WARM_LINKS, links].map(|links| {
        for index in windows.len()..links {
            (origin.id, target.id) = (ProcessId(index as u128), ProcessId(index as u128));
            let (there, back) = origin.join(&mut target);
            windows.push((origin.window(there, &remote), target.window(back, &local)));
            origin.post(there, None, None, Await::Remote);
            origin.finish_with(&mut target);
        }
        // As in an alltoall of small blocks: a message each way on every link, all at once.
        for (index, (there, back)) in windows.iter().enumerate() {
            let (payload, word) = (LEN - 512, index * 8);
            let put = there.put(payload, &local, payload, 256);
            origin.post(there.link, put, there.signal(word, 1), Await::Remote);
            let put = back.put(payload + 256, &remote, payload + 256, 256);
            target.post(back.link, put, back.signal(word, 1), Await::Remote);
        }
        until("completions", || {
            origin.poll();
            target.poll();
            let is_signalled = |index| remote.word(index * 8) + local.word(index * 8) == 2;
            origin.is_idle() && target.is_idle() && (0..links).all(is_signalled)
        });
        resident_bytes()
    });
    let per_end = full.saturating_sub(warm) / (links - WARM_LINKS) / 2;
    println!("{links} links: {} KiB an end, and {per_end} B for one more", (full - at_start) >> 11);
    assert!(per_end <= MOST_PER_END);
}
