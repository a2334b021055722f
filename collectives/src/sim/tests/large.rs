//! Teams that are too large for random schedules.

use sidestep_transport::flow::Nanos;
use sidestep_transport::sim::{Model, Recovery, Target};

use crate::sim::{Scenario, measure};

/// Among this many ranks a step looks only at the peers that have news.
#[test]
fn many_ranks_move_ranges_and_name_a_dead_one() {
    for (recovery, target) in [(Recovery::Pause, Target::Adapter), (Recovery::Tcp, Target::Cpu)] {
        let network =
            Model { ranks: 40, nodes_per_rack: 8, train: 8, recovery, target, ..Model::default() };
        let scenario = Scenario {
            network,
            block: 32 << 10,
            spread: 1.0,
            late_ranks: 3,
            warm_up: 0,
            calls: 2,
            dead_rank: Some(7),
            dies_after: Nanos::micros(1),
            ..Scenario::default()
        };
        let measured = measure(&scenario, &mut |_| {}).unwrap();
        assert!(!measured.moved_bytes);
        assert!(measured.calls.iter().all(|(took, bound)| took >= bound), "{measured:?}");
        let errors = measured.aftermath.unwrap().errors;
        assert_eq!(errors.len(), 39);
        assert!(errors.iter().all(|error| error.to_string().starts_with("rank 7 (host node-7")));
    }
}
