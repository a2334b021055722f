//! What a rank's memory and work grow with. `--nocapture` shows the figures.

use std::time::Instant;

use super::allocator;
use super::mirror::Rank;
use crate::Settings;
use crate::args::Form;

const MIB: usize = 1 << 20;
/// The verbs transport's own test holds its send queues to this.
const SEND_QUEUES: usize = 36 * MIB;

/// A rank that has made short and long calls of both forms, and so has every peer and buffer.
#[derive(Debug)]
struct Footprint {
    /// After plain calls only, and in the end.
    links: [u64; 2],
    /// The mailbox, staging and scratch, and the peak of all other allocations.
    memory: usize,
    allocated: usize,
    operations: u64,
}

fn footprint(size: usize, long: usize) -> Footprint {
    let settings = Settings::builder().by_size("0- bruck".parse().unwrap()).build().unwrap();
    let memory = &mut vec![0; 2 * size * long];
    allocator::restart();
    let began = Instant::now();
    let mut rank = Rank::join(size, &settings);
    let joining = began.elapsed();
    let planning = rank.call(Form::Even, 8, memory);
    let partners = rank.network.usage(0).links;
    let connecting = rank.call(Form::Listed, long, memory);
    let calls = [(Form::Listed, 8), (Form::Listed, long), (Form::Even, long), (Form::Even, 8)];
    let [direct, long_direct, _, relayed] =
        calls.map(|(form, len)| (0..3).map(|_| rank.call(form, len, memory)).min().unwrap());
    let (tally, usage) = (allocator::tally(), rank.network.usage(0));
    let footprint = Footprint {
        links: [partners, usage.links],
        memory: rank.network.library_bytes(0) + tally.peak as usize,
        allocated: tally.asked,
        operations: usage.operations,
    };
    println!(
        "{size} ranks, {long} B: {footprint:?}\n  set-up {joining:.1?}, planning {planning:.1?}, \
         connecting {connecting:.1?}; 8 B relayed {relayed:.1?}, direct {direct:.1?}; \
         {long} B direct {long_direct:.1?}"
    );
    footprint
}

#[test]
fn a_rank_among_4096_stays_under_128_mib_and_grows_no_faster_than_its_team() {
    let [few, many] = [410, 4096].map(|size| footprint(size, 2048));
    assert_eq!(many.links, [46, 4095]);
    assert!(many.memory + SEND_QUEUES < 128 * MIB, "{many:?}");
    assert!(many.memory <= 10 * few.memory, "{few:?}\n{many:?}");
    // A vector may have doubled just once more.
    assert!(many.allocated <= 20 * few.allocated, "{few:?}\n{many:?}");
    assert!(many.operations <= 11 * few.operations, "{few:?}\n{many:?}");
}

#[test]
fn ten_times_the_bytes_take_no_more_memory() {
    let [short, long] = [16 << 10, 160 << 10].map(|len| footprint(128, len));
    assert!(long.memory <= short.memory + MIB / 4, "{short:?}\n{long:?}");
    assert!(long.operations <= 10 * short.operations, "{short:?}\n{long:?}");
}

#[test]
fn eager_slots_shrink_as_the_team_grows() {
    let per_peer = [4, 32, 1024, 4096]
        .map(|size| Rank::join(size, &Settings::default()).network.library_bytes(0) / (size - 1));
    assert!(per_peer.is_sorted_by(|fewer, more| fewer > more), "{per_peer:?}");
    assert!(per_peer[0] > 64 << 10 && per_peer[3] < 4 << 10, "{per_peer:?}");
}
