//! The automatic choice: that it is a good one, and that ranks which differ in it all fail.

use sidestep_transport::flow::Nanos;
use sidestep_transport::sim::{Model, Node, Random, Sharing};

use crate::args::Placement;
use crate::sim::call::{Call, Ending, Entry, Program};
use crate::sim::cluster::State;
use crate::sim::{Scenario, Sweep, automatic_choice};
use crate::{Algorithm, Error, Settings};

/// With the costs of `schedule/estimate.rs`.
fn scenario((ranks, ranks_per_node): (usize, usize), algorithm: Algorithm) -> Scenario {
    let node = Node {
        sharing: Sharing::Posted,
        delay: Nanos(80),
        copy_rate: 8.0 * 7.34e9,
        copy_time: Nanos(3),
        post_time: Nanos(135),
        notice_time: Nanos(75),
    };
    let (rate, delay, operation_time) = (200e9, Nanos(950), Nanos(10));
    let network =
        Model { ranks, ranks_per_node, rate, delay, operation_time, node, ..Model::default() };
    let settings = Settings::builder().algorithm(algorithm).preconnect(0).build().unwrap();
    Scenario { network, settings, block: 2048, warm_up: 0, calls: 1, ..Scenario::default() }
}

#[test]
fn auto_is_within_a_tenth_of_the_best() {
    use Algorithm::{Auto, Bruck, Direct, Node};
    for shape in [(40, 1), (44, 8), (48, 48)] {
        let mut sweeps =
            [Auto, Direct, Bruck, Node].map(|it| Sweep::new(&scenario(shape, it)).unwrap());
        for block in [8, 512] {
            let times = sweeps.each_mut().map(|sweep| sweep.time(block).unwrap().time.0);
            assert!(times.iter().all(|time| 10 * times[0] <= 11 * time), "{shape:?}: {times:?}");
        }
    }
}

#[test]
fn ranks_that_choose_differently_all_get_an_error() {
    use Algorithm::{Bruck, Direct};
    let random = &mut Random::new(1);
    let cases = [
        ((40, 1), [(8, Bruck), (2048, Direct)], 8),
        ((45, 8), [(8, Bruck), (2048, Direct)], 8),
        ((40, 40), [(8, Bruck), (2048, Direct)], 2),
    ];
    for (shape @ (ranks, _), choices, runs) in cases {
        let scenario = scenario(shape, Algorithm::Auto);
        for (len, algorithm) in choices {
            assert_eq!(automatic_choice(&scenario.network, len), algorithm, "{shape:?}, {len} B");
        }
        for _ in 0..runs {
            let mut cluster = scenario.cluster().unwrap();
            // One rank, one stretch or all but one.
            let (first, count) =
                (random.within(0..=ranks), random.pick(&[1, ranks / 2, ranks - 1]));
            let len = |rank| choices[usize::from((rank + first) % ranks < count)].0;
            let entry = |_| Entry { pause: Nanos(random.up_to(20_000)), is_refused: false };
            let entries: Vec<_> = (0..ranks).map(entry).collect();
            // An earlier call leaves the team connected to its partners, or to everybody.
            let earlier = choices[random.within(0..=1)].0;
            let mut calls = vec![Call::plain(Placement::Separate, entries.clone(), |_| earlier)];
            calls.push(Call::plain(Placement::Separate, entries, len));
            cluster.run(&Program { calls, ending: Ending::Stay }, &mut |_| {}).unwrap();
            let has_failed = |it: &State| matches!(it, State::Failed(Error::LengthMismatch { .. }));
            assert!(cluster.states().all(has_failed));
        }
    }
}
