//! A call sees its stream's earlier work, later work sees its result, and the host does not wait.

use std::fs::{self, File};
use std::ptr;
use std::time::Duration;

use sidestep::Team;
use sidestep::gpu::{
    Controller, ControllerOptions, DeviceBuffer, Role, Share, ShareOptions, Stream, Trace,
};

use crate::rank::{Rank, Workload, seed};

/// Enqueues a fill, a call and a check, and waits for none of them.
pub(crate) fn enqueue_checked(
    (team, work): (&mut Team, &Workload),
    stream: &Stream,
    buffers: &[DeviceBuffer; 2],
    (call, len): (usize, usize),
) {
    let (me, size) = (team.rank(), team.size());
    let [send, recv] = buffers.each_ref().map(|it| it.as_slice().slice(0..size * len).unwrap());
    let nth = |peer: usize| peer * len..(peer + 1) * len;
    let is_in_place = call % 3 == 2;
    let from = if is_in_place { recv } else { send };
    (0..size).for_each(|to| work.fill(stream, from.slice(nth(to)).unwrap(), seed(call, me, to)));
    match is_in_place {
        true => team.alltoall_in_place_on(stream, recv).unwrap(),
        false => team.alltoall_on(stream, send, recv).unwrap(),
    }
    for from in 0..size {
        work.check(stream, recv.slice(nth(from)).unwrap(), seed(call, from, me));
    }
}

pub(crate) fn buffers(rank: &Rank, len: usize) -> [DeviceBuffer; 2] {
    [(); 2].map(|()| rank.buffer(rank.size * len))
}

pub(crate) fn calls_follow_their_streams(rank: &mut Rank) {
    let lanes = [(); 2].map(|()| (rank.device.stream().unwrap(), buffers(rank, 1 << 20)));
    for call in 0..24 {
        let (stream, buffers) = &lanes[(call / 2 + call * rank.me / 3) % 2];
        if call % rank.size == rank.me {
            rank.work.delay(stream, Duration::from_millis(3));
        }
        let len = [100, 1 << 20, 4096, 4096][call % 4];
        enqueue_checked((&mut rank.team, &rank.work), stream, buffers, (call, len));
    }
    lanes.iter().for_each(|(stream, _)| rank.work.assert_checks(stream));
}

pub(crate) fn borrowed_streams(rank: &mut Rank) {
    const PER_THREAD: usize = 2;
    let share = Share::new(&rank.device, ShareOptions::default()).unwrap();
    let (partition, buffers) = (share.communication(16).unwrap(), buffers(rank, 1 << 19));
    let (green, whole) = (partition.stream(Role::Send).as_raw(), rank.device.sm_count());
    let streams = [
        (ptr::null_mut(), whole),
        (ptr::without_provenance_mut(PER_THREAD), whole),
        (green, partition.sm_count()),
    ];
    for (raw, sms) in streams {
        // SAFETY: the streams outlive the loop.
        let stream = unsafe { Stream::borrow_raw(&rank.device, raw) }.unwrap();
        assert_eq!(stream.sm_count(), sms);
        for call_and_len in [(0, 64), (1, 1 << 19), (2, 64)] {
            enqueue_checked((&mut rank.team, &rank.work), &stream, &buffers, call_and_len);
        }
        rank.work.assert_checks(&stream);
    }
}

/// The first calls set everything up, and even they must not wait.
pub(crate) fn returns_before_the_gpu_has_begun(rank: &mut Rank) {
    let buffers = buffers(rank, 8 << 20);
    rank.barrier();
    rank.work.delay(&rank.stream, Duration::from_secs(4));
    let delay = rank.stream.record().unwrap();
    for call_and_len in [(0, 8 << 20), (1, 64), (2, 8 << 20)] {
        enqueue_checked((&mut rank.team, &rank.work), &rank.stream, &buffers, call_and_len);
        assert!(!delay.is_done().unwrap(), "call {call_and_len:?} waited for the GPU");
    }
    rank.work.assert_checks(&rank.stream);
}

pub(crate) fn a_trace_moves_the_team(rank: &mut Rank) {
    let trace = Some(Trace::parse("step,num_sms\n0,8\n3,32\n6,16\n").unwrap());
    let options = ControllerOptions { trace, ..ControllerOptions::default() };
    let mut controller = Controller::new(&rank.device, &options).unwrap();
    let path = rank.founder.files.folder.join(format!("operations-{}", rank.me));
    controller.log_operations(File::create(&path).unwrap()).unwrap();
    let buffers = buffers(rank, 4 << 20);
    for call in 0..9 {
        let len = if call % 2 == 0 { 4 << 20 } else { 256 };
        let enqueue = |stream: &Stream| {
            enqueue_checked((&mut rank.team, &rank.work), stream, &buffers, (call, len));
        };
        controller.run(Role::Send, "alltoall", &[len as u64], enqueue).unwrap();
    }
    assert_eq!(controller.switch_count(), 3);
    controller.close().unwrap();
    rank.work.assert_checks(&rank.stream);
    let log = fs::read_to_string(path).unwrap();
    let sms = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["sm_count"].clone();
    assert_eq!(log.lines().map(sms).collect::<Vec<_>>(), [8, 8, 8, 32, 32, 32, 16, 16, 16]);
}
