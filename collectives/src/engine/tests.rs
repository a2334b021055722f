//! Failures that take engines stepped one at a time, or a clock that the test sets.

use std::time::Duration;

use sidestep_transport::flow::Nanos;

use super::{Engine, EngineHandle, Options};
use crate::args::{Blocks, CollArgs, Form, Placement};
use crate::protocol::Tag;
use crate::{Algorithm, Context, Error, Settings, Transports, setup};

/// Adds a tag to every rank of a team.
pub(crate) fn add_tag(engines: &mut [Engine]) {
    let invited: Vec<_> = engines.iter_mut().map(|it| it.invite_to_tag().unwrap()).collect();
    for (rank, engine) in engines.iter_mut().enumerate() {
        let invites: Vec<_> = invited.iter().map(|(_, invites)| invites[rank].clone()).collect();
        engine.accept_tag(invited[rank].0, &invites).unwrap();
        engine.open_tag(invited[rank].0);
    }
}

#[test]
fn a_thread_calls_on_its_own_tag_while_the_team_waits_for_a_late_rank() {
    const LEN: usize = 300 << 10;
    let contexts = [(); 2].map(|()| Context::new(Settings::default()));
    let swap = |rank: u8, run: &mut dyn FnMut(CollArgs<'_>) -> crate::Result<()>| {
        let mut data = vec![rank; 2 * LEN];
        let blocks = Blocks::dense(data.as_mut_ptr(), LEN);
        // SAFETY: the data outlasts the call, which blocks.
        run(unsafe { CollArgs::new(Form::Even, Placement::InPlace, blocks, blocks) }).unwrap();
        assert!(data.iter().enumerate().all(|(at, &it)| usize::from(it) == at / LEN));
    };
    let rank = |engine: Engine| {
        let mut team = EngineHandle::new(Box::new(engine));
        let (rank, tag) = (team.rank as u8, team.open_tag(&mut || {}).unwrap());
        std::thread::scope(|scope| {
            let beside = scope.spawn(|| (0..5).for_each(|_| swap(rank, &mut |args| tag.run(args))));
            // Rank 0 is in its call all the while that rank 1 waits for the thread.
            if rank == 1 {
                beside.join().unwrap();
            }
            swap(rank, &mut |args| team.run(args, &mut || {}));
        });
        assert_eq!(team.peek(Engine::counters).bytes_by_transport["shm"], 6 * LEN as u64);
        drop(team);
        assert!(tag.run(CollArgs::EMPTY).unwrap_err().to_string().contains("dropped"));
    };
    let engines = setup::join_all(&contexts, std::thread::yield_now).unwrap();
    std::thread::scope(|scope| engines.into_iter().for_each(|it| drop(scope.spawn(|| rank(it)))));
}

#[test]
fn a_failure_leaves_the_other_tags_call_alone() {
    const LEN: usize = 300 << 10;
    let settings = |transports| Settings::builder().transports(transports).build().unwrap();
    for settings in [Transports::SHM, Transports::UCX].map(settings) {
        let contexts = [(); 2].map(|()| Context::new(settings.clone()));
        let mut data = [0, 1].map(|rank| vec![rank; 2 * LEN]);
        let mut engines = setup::join_all(&contexts, std::thread::yield_now).unwrap();
        add_tag(&mut engines);
        for (engine, data) in engines.iter_mut().zip(&mut data) {
            let blocks = Blocks::dense(data.as_mut_ptr(), LEN);
            // SAFETY: the data outlives the engines.
            let args = unsafe { CollArgs::new(Form::Even, Placement::InPlace, blocks, blocks) };
            engine.start(Tag(1), args, Options::default());
            engine.progress();
        }
        engines[0].refuse(Tag::DEFAULT, Error::InvalidArgument("bad".into()).into());
        engines[1].start(Tag::DEFAULT, CollArgs::EMPTY, Options::default());
        while engines.iter().any(|it| it.tags().any(|tag| it.test(tag).is_none())) {
            engines.iter_mut().for_each(|it| _ = (it.progress(), it.check_peers()));
        }
        assert!(matches!(engines[1].test(Tag::DEFAULT), Some(Err(Error::PeerFailed { .. }))));
        engines.iter().for_each(|engine| engine.test(Tag(1)).unwrap().unwrap());
        assert!(data.iter().all(|it| (0..2 * LEN).all(|at| usize::from(it[at]) == at / LEN)));
    }
}

#[test]
fn a_refusal_behind_a_request_reaches_the_peer_by_the_end_of_that_request() {
    let reports = tempfile::tempdir().unwrap();
    let settings = Settings::builder().report(Some(reports.path().into())).build().unwrap();
    let contexts = [(); 2].map(|()| Context::new(settings.clone()));
    let mut engines = setup::join_all(&contexts, std::thread::yield_now).unwrap();
    let (mut late, mut early) = (engines.remove(1), EngineHandle::new(Box::new(engines.remove(0))));
    let mut request = early.start(CollArgs::EMPTY);
    early.refuse(Error::InvalidArgument("bad".into()));
    assert!(late.start(Tag::DEFAULT, CollArgs::EMPTY, Options::default()));
    request.wait().unwrap();

    late.start(Tag::DEFAULT, CollArgs::EMPTY, Options::default());
    late.check_peers();
    assert!(matches!(late.check(), Err(Error::PeerFailed { .. })));
}

#[test]
fn a_relayed_call_times_out_on_a_frozen_peer_and_leaves_it_the_scratch() {
    const LEN: usize = 1 << 20;
    let settings = Settings::builder().transports(Transports::SHM).algorithm(Algorithm::Bruck);
    let settings = settings.timeout(Some(Duration::from_secs(1))).build().unwrap();
    let contexts = [(); 2].map(|()| Context::new(settings.clone()));
    let mut data = [(); 2].map(|()| vec![1u8; 2 * LEN]);
    let mut engines = setup::join_all(&contexts, std::thread::yield_now).unwrap();
    for (engine, data) in engines.iter_mut().zip(&mut data) {
        let blocks = Blocks::dense(data.as_mut_ptr(), LEN);
        // SAFETY: the data outlives the engines.
        let args = unsafe { CollArgs::new(Form::Even, Placement::InPlace, blocks, blocks) };
        engine.start(Tag::DEFAULT, args, Options::default());
        while engine.progress() {}
    }

    // Rank 0 has frozen, and has yet to read what rank 1 offers.
    let mut waiter = engines.pop().unwrap();
    let scratch = waiter.ops[0].relay.shuffle.scratch.at(0);
    let error = (0..20).find_map(|second| {
        waiter.watch_peers(Nanos::millis(1000 * second));
        waiter.progress();
        waiter.test(Tag::DEFAULT)?.err()
    });
    assert!(matches!(error, Some(Error::TimedOut { .. })), "{error:?}");
    drop(waiter);
    // SAFETY: rank 0 is never stepped again.
    let was_kept = unsafe { contexts[1].registry().release(scratch) };
    assert!(was_kept, "the scratch was freed under its reader");
}

#[test]
fn a_connection_that_fails_on_demand_names_the_pair_and_the_remedy() {
    let settings = || Settings::builder().transports(Transports::UCX).preconnect(0);
    let context = |rank| settings().node(Some(format!("node-{rank}"))).build().unwrap();
    let contexts = [0, 1, 2, 3].map(context).map(Context::new);
    let mut engines = setup::join_all(&contexts, std::thread::yield_now).unwrap();
    engines[0].ops[0].relay.invite_len = Some(8);
    let outcome = EngineHandle::new(Box::new(engines.remove(0))).run(CollArgs::EMPTY, &mut || {});
    let error = outcome.unwrap_err().to_string();
    let words = ["cannot reach rank 2 ", "by ucx", "SIDESTEP_PRECONNECT=4"];
    assert!(words.iter().all(|it| error.contains(it)), "{error}");
}
