//! A call sees its stream's earlier work, later work sees its result, and the host does not wait.

use std::fs::{self, File};
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::cuStreamCreate;
use sidestep::Team;
use sidestep::gpu::{
    Controller, ControllerOptions, DeviceBuffer, Role, Share, ShareOptions, Stream, Trace,
};

use crate::memory::ok;
use crate::rank::{Rank, Rng, Workload, seed};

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

/// The streams outnumber the GPU's hardware queues, where a wait ahead of its signal would hang.
pub(crate) fn many_streams_and_two_teams(rank: &mut Rank) {
    const LONGEST: usize = 300_000;
    let share = Share::new(&rank.device, ShareOptions::default()).unwrap();
    let partition = share.communication(8 << (rank.me % 2)).unwrap();
    let green = Role::ALL.map(|role| partition.stream(role).clone());
    let streams = green.into_iter().chain((0..6).map(|_| rank.device.stream().unwrap()));
    let lanes: Vec<_> = streams.map(|stream| (stream, buffers(rank, LONGEST))).collect();
    let mut second = rank.factory.team();
    let (mut shared, mut own) = (Rng(1), Rng(seed(0, rank.me, 0)));
    for call in 0..150 {
        let (stream, buffers) = &lanes[own.below(lanes.len())];
        if own.below(20) == 0 {
            rank.work.delay(stream, Duration::from_millis(1));
        }
        let team = if shared.below(2) == 0 { &mut rank.team } else { &mut second };
        let len = [100, 4096, LONGEST][shared.below(3)];
        enqueue_checked((team, &rank.work), stream, buffers, (call, len));
    }
    lanes.iter().for_each(|(stream, _)| rank.work.assert_checks(stream));
}

/// Such a stream is empty, and yet its next work must wait for the legacy default stream's.
pub(crate) fn a_blocking_stream_follows_the_default(rank: &mut Rank) {
    let (_current, mut raw) = (rank.device.enter().unwrap(), ptr::null_mut());
    // SAFETY: there is room for the stream, which is never destroyed.
    let [blocking, default] = unsafe {
        ok(cuStreamCreate(&raw mut raw, 0));
        [raw.cast(), ptr::null_mut()].map(|raw| Stream::borrow_raw(&rank.device, raw).unwrap())
    };
    let (me, buffers) = (rank.me, buffers(rank, 64));
    let [send, recv] = buffers.each_ref().map(|buffer| buffer.as_slice());
    let nth = |peer: usize| peer * 64..(peer + 1) * 64;
    let [filling, calling] = if me == 1 { [&default, &blocking] } else { [&rank.stream; 2] };
    for call in 0..3 {
        rank.work.delay(filling, Duration::from_millis(if me == 1 { 50 } else { 0 }));
        for to in 0..rank.size {
            rank.work.fill(filling, send.slice(nth(to)).unwrap(), seed(call, me, to));
        }
        rank.team.alltoall_on(calling, send, recv).unwrap();
        for from in 0..rank.size {
            rank.work.check(calling, recv.slice(nth(from)).unwrap(), seed(call, from, me));
        }
        rank.work.assert_checks(calling);
    }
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

/// Even the first calls, which set everything up, and those that follow a free must not wait.
pub(crate) fn returns_before_the_gpu_has_begun(rank: &mut Rank) {
    for _ in 0..2 {
        calls_on_fresh_buffers_return_at_once(rank);
        rank.barrier();
    }
}

fn calls_on_fresh_buffers_return_at_once(rank: &mut Rank) {
    let buffers = buffers(rank, 8 << 20);
    let share = Share::new(&rank.device, ShareOptions::default()).unwrap();
    let green = share.communication(16).unwrap().stream(Role::Send).clone();
    rank.barrier();
    rank.work.delay(&rank.stream, Duration::from_secs(3));
    let delay = rank.stream.record().unwrap();
    for stream in [&rank.stream, &green] {
        stream.wait_for(&rank.stream).unwrap();
        for call_and_len in [(0, 8 << 20), (1, 64), (2, 8 << 20)] {
            enqueue_checked((&mut rank.team, &rank.work), stream, &buffers, call_and_len);
            assert!(!delay.is_done().unwrap(), "{call_and_len:?} on {stream:?} waited for the GPU");
        }
    }
    rank.work.assert_checks(&green);
}

pub(crate) fn a_trace_moves_the_team(rank: &mut Rank) {
    let trace = Some(Trace::parse("step,num_sms\n0,8\n3,32\n6,16\n").unwrap());
    let options = ControllerOptions { trace, ..ControllerOptions::default() };
    let mut controller = Controller::new(&rank.device, &options).unwrap();
    let path = rank.factory.files.folder.join(format!("operations-{}", rank.me));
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
