//! Partitions are what they say, and go away cleanly in any order.

use std::collections::BTreeSet;
use std::time::Duration;

use sidestep::gpu::{Granularity, Partition, Role, Share, ShareOptions};

use crate::ordering::{buffers, enqueue_checked};
use crate::rank::Rank;

fn sms_of(rank: &Rank, partition: &Partition) -> BTreeSet<usize> {
    let (stream, marks, mut bytes) =
        (partition.stream(Role::Compute), rank.buffer(1024), [0; 1024]);
    stream.upload(&bytes, marks.as_slice()).unwrap();
    rank.work.compute(stream, 4096, 2000, &marks);
    stream.download(marks.as_slice(), &mut bytes).unwrap();
    let sms: BTreeSet<_> = (0..bytes.len()).filter(|&id| bytes[id] != 0).collect();
    assert_eq!(sms.len(), partition.sm_count() as usize);
    sms
}

pub(crate) fn partitions_are_disjoint(rank: &mut Rank) {
    for granularity in [Granularity::Clusters, Granularity::Fine] {
        let options = ShareOptions { granularity, strict: true, ..ShareOptions::default() };
        let share = Share::new(&rank.device, options).unwrap();
        let mut smaller = BTreeSet::new();
        for sms in [2, 10, 16, 32] {
            let split = share.split(sms).unwrap();
            let [ours, theirs] = [&split.communication, &split.compute].map(|it| sms_of(rank, it));
            assert!(ours.is_disjoint(&theirs) && ours.is_superset(&smaller));
            assert!(ours.len() >= sms as usize);
            assert_eq!(ours.len() + theirs.len(), rank.device.sm_count() as usize);
            smaller = ours;
        }

        let [first, second] = [0, 1].map(|index| {
            let share = Share::new(&rank.device, ShareOptions { shares: 2, index, ..options });
            let share = share.unwrap();
            sms_of(rank, &share.communication(*share.sm_counts().last().unwrap()).unwrap())
        });
        assert!(first.is_disjoint(&second) && first.len() == second.len());
    }
}

pub(crate) fn a_hundred_cycles(rank: &mut Rank) {
    let buffers = buffers(rank, 1 << 18);
    for cycle in 0..100 {
        let split = Share::new(&rank.device, ShareOptions::default()).unwrap().split(16).unwrap();
        let (mut team, stream) = (rank.factory.team(), split.communication.stream(Role::Send));
        enqueue_checked((&mut team, &rank.work), stream, &buffers, (cycle, 1 << 18));
        if cycle % 2 == 0 { drop((split, team)) } else { drop((team, split)) }
    }
    rank.work.assert_checks(&rank.stream);
}

pub(crate) fn exit_without_close(rank: &mut Rank) {
    let split = Share::new(&rank.device, ShareOptions::default()).unwrap().split(16).unwrap();
    let (stream, buffers) = (split.communication.stream(Role::Send), buffers(rank, 1 << 20));
    rank.work.delay(stream, Duration::from_millis(100 * rank.me as u64));
    enqueue_checked((&mut rank.team, &rank.work), stream, &buffers, (0, 1 << 20));
    std::process::exit(0);
}
