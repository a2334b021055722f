//! Calls whose blocks go through other ranks, and links that are made on demand.

use std::sync::{Barrier, Mutex};

use sidestep::{Context, raw};

use super::*;

/// A plain alltoall of blocks of `len`, or with `is_listed` the same as an alltoallv.
#[derive(Clone, Copy, Debug)]
struct Even {
    len: usize,
    in_place: bool,
    is_listed: bool,
}

impl Even {
    fn make(self, number: usize, team: &mut Team) {
        let (rank, size) = (team.rank(), team.size());
        let image = |ends: &dyn Fn(usize) -> (usize, usize)| -> Vec<u8> {
            let block = |(from, to): (usize, usize)| {
                (0..self.len).map(move |i| (i % 251 + 31 * from + 7 * to + number) as u8)
            };
            (0..size).map(ends).flat_map(block).collect()
        };
        let send = image(&|peer| (rank, peer));
        let mut recv = if self.in_place { send.clone() } else { vec![GUARD; send.len()] };
        let blocks: Vec<_> = (0..size).map(|peer| peer * self.len..(peer + 1) * self.len).collect();
        match (self.is_listed, self.in_place) {
            (false, false) => team.alltoall(&send, &mut recv),
            (false, true) => team.alltoall_in_place(&mut recv),
            (true, false) => team.alltoallv(&send, &blocks, &mut recv, &blocks),
            (true, true) => team.alltoallv_in_place(&mut recv, &blocks),
        }
        .unwrap();
        assert!(recv == image(&|peer| (peer, rank)), "rank {rank} is wrong after call {number}");
    }
}

fn even_calls() -> impl Strategy<Value = Vec<Even>> {
    let len = prop_oneof![1 => Just(0), 4 => 1..100usize, 2 => 100..40_000usize];
    let call = (len, any::<bool>(), prop::bool::weighted(0.3));
    let call = call.prop_map(|(len, in_place, is_listed)| Even { len, in_place, is_listed });
    prop::collection::vec(call, 1..6)
}

fn check_relayed(settings: SettingsBuilder, size: usize, calls: &[Even]) {
    let plain = calls.iter().filter(|call| !call.is_listed).count();
    on_each(settings, size, |mut team| {
        calls.iter().enumerate().for_each(|(number, call)| call.make(number, &mut team));
        assert_eq!(team.counters().calls_relayed, plain as u64);
    });
}

fn relaying() -> impl Strategy<Value = Algorithm> {
    prop::sample::select(&[Algorithm::Bruck, Algorithm::Node])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16, max_shrink_iters: 20, rng_seed: RngSeed::Fixed(2), ..Default::default()
    })]

    #[test]
    fn they_arrive_over_shared_memory(
        size in 2..31usize,
        calls in even_calls(),
        algorithm in relaying(),
    ) {
        check_relayed(shm().algorithm(algorithm), size, &calls);
    }

    #[test]
    fn they_arrive_over_ucx(size in 2..9usize, calls in even_calls(), algorithm in relaying()) {
        let settings = Settings::builder().transports(Transports::UCX).preconnect(0);
        check_relayed(settings.algorithm(algorithm), size, &calls);
    }
}

#[test]
fn blocks_longer_than_the_scratch_go_in_slices() {
    let call = Even { len: (3 << 20) + 5, in_place: true, is_listed: false };
    check_relayed(shm().algorithm(Algorithm::Bruck), 4, &[call]);
}

#[test]
fn one_rank_with_other_lengths_fails_them_all_and_no_peers_block_is_written() {
    const SIZE: usize = 11;
    for algorithm in [Algorithm::Bruck, Algorithm::Node] {
        on_each(shm().algorithm(algorithm), SIZE, |mut team| {
            let len = if team.rank() == 4 { 24 } else { 16 };
            let mut recv = vec![GUARD; SIZE * len];
            let error = team.alltoall(&vec![1u8; SIZE * len], &mut recv).unwrap_err().to_string();
            assert!(
                ["rank 4", "16 bytes", "24 bytes"].iter().all(|it| error.contains(it)),
                "{error}"
            );
            recv.drain(team.rank() * len..(team.rank() + 1) * len);
            assert!(recv.iter().all(|&byte| byte == GUARD));
        });
    }
}

#[test]
fn an_alltoallv_among_relayed_alltoalls_is_an_error() {
    const SIZE: usize = 11;
    on_each(shm().algorithm(Algorithm::Bruck), SIZE, |mut team| {
        let blocks: Vec<_> = (0..SIZE).map(|peer| peer..peer + 1).collect();
        let outcome = match team.rank() {
            4 => team.alltoallv_in_place(&mut [0u8; SIZE], &blocks),
            _ => team.alltoall_in_place(&mut [0u8; SIZE]),
        };
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("made different calls"), "{error}");
    });
}

/// Set-up's messages among threads, by receiver and sender.
struct Board<'a> {
    rank: usize,
    size: usize,
    shared: &'a (Mutex<Vec<Vec<Vec<u8>>>>, Barrier),
}

impl raw::Bootstrap for Board<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, outgoing: Vec<Vec<u8>>) -> sidestep::Result<Vec<Vec<u8>>> {
        let (inboxes, barrier) = self.shared;
        inboxes.lock().unwrap().iter_mut().zip(outgoing).for_each(|(to, it)| to[self.rank] = it);
        barrier.wait();
        let incoming = inboxes.lock().unwrap()[self.rank].clone();
        barrier.wait();
        Ok(incoming)
    }
}

/// Five ranks on three nodes, which UCX joins.
fn on_nodes(algorithm: Algorithm, run: impl Fn(Team) + Sync) {
    let (nodes, size) = (["a", "b", "a", "c", "a"], 5);
    let shared = &(Mutex::new(vec![vec![Vec::new(); size]; size]), Barrier::new(size));
    let settings = shm().transports(Transports::SHM | Transports::UCX).algorithm(algorithm);
    thread::scope(|scope| {
        for (rank, node) in nodes.into_iter().enumerate() {
            let (context, run) =
                (Context::new(settings.clone().node(Some(node.into())).build().unwrap()), &run);
            let mut board = Board { rank, size, shared };
            scope.spawn(move || run(raw::join_without_host(&context, &mut board).unwrap()));
        }
    });
}

#[test]
fn one_huge_block_goes_in_parts_and_costs_about_its_bytes() {
    const HUGE: usize = (4 << 20) + 3;
    for (algorithm, in_place) in [(Algorithm::Bruck, false), (Algorithm::Node, true)] {
        let call = |huge| {
            let lens = |from| {
                (0..5).map(|to| if (from, to) == (1, 4) { huge } else { from * to }).collect()
            };
            Call { lens: (0..5).map(lens).collect(), in_place, shared: vec![[false; 2]; 5] }
        };
        on_nodes(algorithm, |mut team| {
            for (number, huge) in [7, 7, HUGE, 50_000, 0].into_iter().enumerate() {
                call(huge).make(number, &mut team);
            }
            let (counters, most) = (team.counters(), 2 * HUGE as u64 + (1 << 20));
            assert_eq!(counters.calls_relayed, 5);
            assert!(counters.bytes_by_path.values().sum::<u64>() < most, "{counters:?}");
        });
    }
}

#[test]
fn both_ends_of_a_relayed_block_name_lengths_that_differ() {
    on_nodes(Algorithm::Node, |mut team| {
        let blocks: Vec<_> = (0..5).map(|peer| 8 * peer..8 * peer + 8).collect();
        let (mut recv, mut expected) = ([GUARD; 40], blocks.clone());
        expected[2].end -= usize::from(team.rank() == 3);
        let outcome = team.alltoallv(&[1u8; 40], &blocks, &mut recv, &expected);
        if let 2 | 3 = team.rank() {
            let error = outcome.unwrap_err().to_string();
            assert_eq!(error, "rank 2 sends 8 bytes to rank 3, which expects 7 bytes");
            assert!(team.rank() == 2 || recv[16..24] == [GUARD; 8]);
        }
    });
}
