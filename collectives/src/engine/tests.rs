//! Failures that take engines stepped one at a time, or a clock that the test sets.

use std::time::Duration;

use sidestep_transport::flow::Nanos;

use super::{Engine, Form, Placement, Progress};
use crate::args::{Blocks, CollArgs};
use crate::{Algorithm, Context, Error, Settings, Transports, setup};

fn settle(engine: &mut Engine) {
    while engine.progress().unwrap() == Progress::Busy {}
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
        engine.start(unsafe { CollArgs::new(Form::Even, Placement::InPlace, blocks, blocks) });
        settle(engine);
    }

    // Rank 0 has frozen, and has yet to read what rank 1 offers.
    let mut waiter = engines.pop().unwrap();
    let scratch = waiter.rounds.scratch.at(0);
    let error = (0..20).find_map(|second| {
        waiter.check_stall(&[0], Nanos::millis(1000 * second));
        waiter.progress().err()
    });
    assert!(matches!(error, Some(Error::TimedOut { .. })), "{error:?}");
    drop(waiter);
    // SAFETY: rank 0 is never stepped again.
    assert!(unsafe { contexts[1].release(scratch) }, "the scratch was freed under its reader");
}

#[test]
fn a_connection_that_fails_on_demand_names_the_pair_and_the_remedy() {
    let settings = || Settings::builder().transports(Transports::UCX).preconnect(0);
    let context = |rank| settings().node(Some(format!("node-{rank}"))).build().unwrap();
    let contexts = [0, 1, 2, 3].map(context).map(Context::new);
    let mut engines = setup::join_all(&contexts, std::thread::yield_now).unwrap();
    engines[0].wiring.invite_len = Some(8);
    let outcome = engines[0].run(CollArgs::EMPTY, &mut || {});
    let error = outcome.unwrap_err().to_string();
    let words = ["cannot reach rank 2 ", "by ucx", "SIDESTEP_PRECONNECT=4"];
    assert!(words.iter().all(|it| error.contains(it)), "{error}");
}
