//! Nonblocking, persistent and awaited calls.
//!
//! A thread that waits drives every rank in the process, so the tests of who drives what are those
//! of the C API, whose ranks are processes.

use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::time::Duration;

use sidestep::{Buffer, Request};

use super::*;

const LONG: usize = 300_000;

#[derive(Clone, Copy, Debug)]
enum Form {
    Blocking,
    Waited,
    Tested,
    Awaited,
    Persistent,
    Dropped,
    Forgotten,
}

const FORMS: [Form; 7] = {
    use Form::*;
    [Blocking, Waited, Tested, Awaited, Persistent, Dropped, Forgotten]
};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn library_copy(team: &Team, bytes: &[u8]) -> Buffer<u8> {
    let mut buffer = team.alloc(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

/// What sees a call out and checks it.
type Ending = Box<dyn FnOnce()>;

fn ending<B: Send>(
    form: Form,
    mut request: Request<B>,
    check: impl FnOnce(B) + 'static,
) -> Option<Ending> {
    match form {
        Form::Dropped => drop(request),
        Form::Forgotten => std::mem::forget(request),
        Form::Awaited => return Some(Box::new(|| check(block_on(request).unwrap()))),
        _ => {
            return Some(Box::new(move || {
                while matches!(form, Form::Tested) && !request.test() {
                    thread::yield_now();
                }
                check(request.wait().unwrap());
            }));
        }
    }
    None
}

impl Call {
    fn start(&self, number: usize, form: Form, team: &mut Team) -> Option<Ending> {
        let rank = team.rank();
        let (sent, send_blocks) = self.image(number, |peer| (rank, peer));
        let (expected, recv_blocks) = self.image(number, |peer| (peer, rank));
        let empty = vec![GUARD; expected.len()];
        let check = move |got: &[u8]| assert!(got == expected, "rank {rank}, call {number}");
        match form {
            Form::Blocking => {
                self.make(number, team);
                None
            }
            _ if self.in_place => {
                let request = team.start_alltoallv_in_place(sent, &send_blocks);
                ending(form, request, move |data| check(&data))
            }
            Form::Persistent => {
                let plan = team.plan_alltoallv(sent, &send_blocks, empty, &recv_blocks).unwrap();
                ending(form, team.start(plan), move |plan| check(plan.recv()))
            }
            _ if self.shared[rank][1] => {
                let recv = library_copy(team, &empty);
                let request = team.start_alltoallv(sent, &send_blocks, recv, &recv_blocks);
                ending(form, request, move |(_, recv)| check(&recv))
            }
            _ => {
                let send = library_copy(team, &sent);
                let request = team.start_alltoallv(send, &send_blocks, empty, &recv_blocks);
                ending(form, request, move |(_, recv)| check(&recv))
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, max_shrink_iters: 50, rng_seed: RngSeed::Fixed(1), ..Default::default()
    })]

    #[test]
    fn any_forms_meet_and_end_in_any_order(
        (first, second) in (2..5usize).prop_flat_map(|size| (calls(size), calls(size))),
        choices in any::<[[(prop::sample::Index, u8); 6]; 4]>(),
        transports in prop::sample::select(&[Transports::SHM, Transports::UCX]),
        has_thread in any::<bool>(),
    ) {
        let calls = [first, second].concat();
        let settings = Settings::builder().transports(transports).progress_thread(has_thread);
        on_each(settings, calls[0].lens.len(), |mut team| {
            let choices = &choices[team.rank()];
            let endings = calls.iter().zip(choices).enumerate().filter_map(|(number, (call, choice))| {
                Some((choice.1, call.start(number, *choice.0.get(&FORMS), &mut team)?))
            });
            let mut endings: Vec<_> = endings.collect();
            endings.sort_by_key(|(turn, _)| *turn);
            endings.into_iter().for_each(|(_, end)| end());
            // Dropping the team would fail the calls that nobody waits for.
            team.alltoall::<u8>(&[], &mut []).unwrap();
        });
    }
}

fn pair() -> [Team; 2] {
    Team::threads(2, shm().build().unwrap()).unwrap().try_into().unwrap()
}

fn start(team: &mut Team, len: usize) -> Request<(Vec<u8>, Vec<u8>)> {
    team.start_alltoall(vec![team.rank() as u8 + 1; 2 * len], vec![0; 2 * len])
}

fn transposed(len: usize) -> Vec<u8> {
    [vec![1; len], vec![2; len]].concat()
}

#[test]
fn starting_and_testing_wait_for_nobody() {
    let [mut early, mut late] = pair();
    let mut requests = [8, LONG, 0].map(|len| start(&mut early, len));
    assert!(requests.iter_mut().all(|request| !request.test()));
    assert_eq!(early.counters().bytes_by_path["eager"], 8);

    for len in [8, LONG, 0] {
        assert!(start(&mut late, len).wait().unwrap().1 == transposed(len));
    }
    for (request, len) in requests.into_iter().zip([8, LONG, 0]).rev() {
        assert!(request.wait().unwrap().1 == transposed(len));
    }
}

#[test]
fn a_plan_serves_many_calls_and_only_its_team() {
    on_each(shm(), 2, |mut team| {
        let mut plan = team.plan_alltoall(vec![0usize; 2], team.alloc(2).unwrap()).unwrap();
        for step in 0..100 {
            plan.send_mut().fill(2 * step + team.rank());
            plan = team.start(plan).wait().unwrap();
            assert_eq!(plan.recv(), [2 * step, 2 * step + 1]);
        }
        let (outcome, plan) = pair()[0].start(plan).finish();
        assert_eq!(outcome.unwrap_err().to_string(), "the plan was made by another team");
        assert_eq!(plan.into_buffers().1[..], [198, 199]);
    });
}

#[test]
fn a_dropped_request_keeps_its_buffers_until_the_peer_has_written() {
    let [mut early, mut late] = pair();
    let recv = early.alloc::<u8>(2 * LONG).unwrap();
    let address = recv.as_ptr();
    drop(early.start_alltoall(vec![1; 2 * LONG], recv));
    let bystander = early.alloc::<u8>(2 * LONG).unwrap();

    assert!(start(&mut late, LONG).wait().unwrap().1 == transposed(LONG));
    let last = start(&mut late, 0);
    early.alltoall::<u8>(&[], &mut []).unwrap();
    last.wait().unwrap();
    assert!(bystander.iter().all(|&byte| byte == 0));
    // Another test's thread may be the one that frees it.
    let is_reused = || early.alloc::<u8>(2 * LONG).unwrap().as_ptr() == address;
    assert!((0..20_000).any(|_| is_reused() || {
        thread::sleep(Duration::from_millis(1));
        false
    }));
}

#[test]
fn bad_arguments_fail_the_team_after_the_requests_ahead() {
    let [mut early, mut late] = pair();
    let good = start(&mut early, LONG);
    let (outcome, data) = early.start_alltoall_in_place(vec![7u8; 3]).finish();
    assert!(outcome.unwrap_err().to_string().starts_with("`data` has 3 values"));
    assert_eq!(data, [7; 3]);
    let behind = start(&mut early, 8);

    assert!(start(&mut late, LONG).wait().unwrap().1 == transposed(LONG));
    let error = start(&mut late, 8).wait().unwrap_err();
    assert!(matches!(&error, Error::PeerFailed { peer, .. } if peer.rank() == 0), "{error}");
    assert!(behind.wait().unwrap_err().to_string().starts_with("`data` has 3 values"));
    assert!(good.wait().unwrap().1 == transposed(LONG));
}

#[test]
fn dropping_a_team_fails_its_requests_and_releases_the_peers() {
    for forgets in [false, true] {
        let [mut early, mut late] = pair();
        let mut request = start(&mut early, LONG);
        let waker = &mut Context::from_waker(Waker::noop());
        assert!(Pin::new(&mut request).poll(waker).is_pending());
        let request = if forgets { (std::mem::forget(request), None).1 } else { Some(request) };
        drop(early);
        if let Some(request) = request {
            let error = block_on(request).unwrap_err();
            assert_eq!(error.to_string(), "the team was dropped during this call");
        }
        let error = start(&mut late, LONG).wait().unwrap_err();
        assert!(matches!(&error, Error::PeerLeft { peer, .. } if peer.rank() == 0), "{error}");
    }
}

#[test]
fn a_thread_that_waits_keeps_no_other_from_starting() {
    let [mut early, mut late] = pair();
    let first = start(&mut early, LONG);
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(first.wait()));
    assert!(outcome.recv_timeout(Duration::from_millis(20)).is_err());
    let second = start(&mut early, 8);

    let theirs = [LONG, 8].map(|len| start(&mut late, len));
    assert!(outcome.recv().unwrap().unwrap().1 == transposed(LONG));
    assert_eq!(second.wait().unwrap().1, transposed(8));
    theirs.into_iter().for_each(|request| drop(request.wait().unwrap()));
}
