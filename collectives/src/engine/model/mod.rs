//! Model checks of the signalling in shared memory, for the orderings that x86 would forgive.
//!
//! Loom runs two real engines through every schedule with a few preemptions, lets loads return
//! stale values, and fails on a data race. Each scenario must also fail once either side of a
//! signal that it rests on is relaxed, which shows that the check sees that signal.

pub(crate) mod shadow;

use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};

use loom::thread;

use self::shadow::Access;
use super::{Engine, Form, Oversubscription, Placement, Progress};
use crate::args::{Block, StoredArgs};
use crate::memory::Region;
use crate::protocol::Endpoint;
use crate::protocol::mailbox::{MAX_CHUNKS, SIGNAL, Slot};
use crate::{Algorithm, CmaMode, Context, Error, Result, Settings, Transports, setup};

const STACK: usize = 64 << 10;
/// Just over the eager limit.
const LONG: usize = 40 << 10;

/// The signals of one kind.
type Signals = fn(&Endpoint) -> Vec<Slot>;

const HEADERS: Signals = |endpoint| vec![endpoint.header_slot(0), endpoint.header_slot(1)];
const GRANT: Signals = |_| vec![Slot::GRANT];
const OFFER: Signals = |_| vec![Slot::OFFER];
const READ: Signals = |_| vec![Slot::READ];
const FILLED: Signals = |_| (0..MAX_CHUNKS).map(Slot::filled).collect();
const FREED: Signals = |_| (0..MAX_CHUNKS).map(Slot::freed).collect();
const FAREWELL: Signals = |_| vec![Slot::FAREWELL];

#[derive(Clone, Copy)]
struct Scenario {
    algorithm: Algorithm,
    /// Whether the peer can map the program's buffers.
    is_shared: bool,
    staging: usize,
    block_len: usize,
    program: fn(&mut Rank),
    /// Unless `LOOM_MAX_PREEMPTIONS` asks for a deeper check.
    preemptions: usize,
}

const STAGED: Scenario = Scenario {
    algorithm: Algorithm::Auto,
    is_shared: false,
    staging: 64 << 10,
    block_len: LONG,
    program: one_way,
    preemptions: 2,
};

impl Scenario {
    /// Requires that it holds, and that it needs both orderings of each of `signals`.
    fn rests_on(self, signals: &[Signals]) {
        self.explore(|_| Vec::new(), Access::Load);
        for (nth, &signals) in signals.iter().enumerate() {
            for access in [Access::Load, Access::Store] {
                let outcome = panic::catch_unwind(|| self.explore(signals, access));
                shadow::end();
                let Err(cause) = outcome else { panic!("{access:?} {nth} may be relaxed") };
                let message = cause.downcast_ref::<String>().map_or("", String::as_str);
                assert!(message.contains("Causality violation"), "{access:?} {nth}: {message}");
            }
        }
    }

    fn explore(self, relaxed: Signals, access: Access) {
        let settings = Settings::builder().transports(Transports::SHM).cma(CmaMode::Off);
        let settings = settings.algorithm(self.algorithm).build().unwrap();
        let contexts = AssertUnwindSafe([(); 2].map(|()| Context::new(settings.clone())));
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(self.preemptions);
        model.check(move || {
            let contexts = contexts.clone();
            spawn(move || self.run(&contexts, relaxed, access)).join().unwrap();
        });
    }

    fn run(self, contexts: &[Context], relaxed: Signals, access: Access) {
        let engines = setup::join_all(contexts, std::thread::yield_now).unwrap();
        let signals = engines.iter().flat_map(|engine| {
            let endpoint = &engine.wiring.endpoints[0];
            let word = |slot| (endpoint.incoming.body(slot).addr() - SIGNAL, access);
            relaxed(endpoint).into_iter().map(word)
        });
        shadow::begin(signals.collect());
        // A model that has failed must not be called again by a destructor.
        let mut ranks = engines.into_iter().map(|it| ManuallyDrop::new(Rank::new(it, self)));
        let (mut first, mut second) = (ranks.next().unwrap(), ranks.next().unwrap());
        let second = spawn(move || {
            (self.program)(&mut second);
            second
        });
        (self.program)(&mut first);
        let ranks = [first, second.join().unwrap()];
        shadow::end();
        drop(ranks.map(ManuallyDrop::into_inner));
    }
}

fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(STACK).spawn(run).unwrap()
}

type Memory = Box<dyn std::ops::DerefMut<Target = [u8]> + Send>;

struct Rank {
    engine: Engine,
    send: Memory,
    recv: Memory,
    /// Asking after the peer at every look would only multiply the schedules of a sound call.
    is_wary: bool,
}

impl Rank {
    fn new(mut engine: Engine, scenario: Scenario) -> Self {
        // Loom needs a yield between two looks.
        engine.oversubscription = Oversubscription::SharedCores;
        let (context, interface) = (&engine.context, &engine.wiring.rails[0].interface);
        if interface.spare_staging.is_empty() {
            let staging =
                Region::new(&context.heap().unwrap(), interface, scenario.staging).unwrap();
            drop(interface.spare_staging.push(staging));
        }
        let [send, recv] = [(); 2].map(|()| -> Memory {
            match scenario.is_shared {
                true => Box::new(crate::Buffer::zeroed(context, scenario.block_len).unwrap()),
                false => Box::new(vec![0; scenario.block_len]),
            }
        });
        Self { engine, send, recv, is_wary: false }
    }

    fn is_first(&self) -> bool {
        self.engine.rank() == 0
    }

    /// The program writes both of its buffers.
    fn fill(&mut self, value: u8) {
        for (buffer, value) in [(&mut self.send, value), (&mut self.recv, 0)] {
            shadow::note_write(buffer.as_ptr());
            buffer.fill(value);
        }
    }

    fn start(&mut self, placement: Placement, [sends, receives]: [bool; 2]) -> Progress {
        let block = |buffer: &mut Memory, is_used: bool| {
            Block::contiguous(buffer.as_mut_ptr(), buffer.len() * usize::from(is_used))
        };
        let send = block(&mut self.send, sends);
        let recv =
            if placement == Placement::InPlace { send } else { block(&mut self.recv, receives) };
        let rank = self.engine.rank();
        let blocks = |peer| if peer == rank { (Block::EMPTY, Block::EMPTY) } else { (send, recv) };
        // SAFETY: the buffers last as long as the engine, and every program sees its calls out.
        let args = unsafe { StoredArgs::listed(Form::Listed, placement, (0..2).map(blocks)) };
        self.engine.start(args.get())
    }

    fn finish(&mut self, mut progress: Progress) -> Result<()> {
        while progress != Progress::Done {
            progress = self.engine.progress()?;
            if progress == Progress::Idle {
                if self.is_wary {
                    self.engine.check_peers();
                }
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Each rank sends `value` plus its rank.
    fn exchange(&mut self, placement: Placement, ways: [bool; 2], value: u8) -> Result<()> {
        let rank = self.engine.rank() as u8;
        self.fill(value + rank);
        let progress = self.start(placement, ways);
        let outcome = self.finish(progress);
        let received = if placement == Placement::InPlace { &self.send } else { &self.recv };
        if outcome.is_ok() && ways[1] {
            assert!(received[..] == vec![value + 1 - rank; received.len()], "wrong bytes");
        }
        self.fill(0);
        outcome
    }
}

fn one_way(rank: &mut Rank) {
    rank.exchange(Placement::Separate, [rank.is_first(), !rank.is_first()], 10).unwrap();
}

#[test]
fn two_header_slots_suffice() {
    let program = |rank: &mut Rank| {
        for value in [10, 20, 30] {
            rank.exchange(Placement::Separate, [true; 2], value).unwrap();
        }
    };
    Scenario { block_len: 8, program, ..STAGED }.rests_on(&[HEADERS]);
}

#[test]
fn a_put_lands_between_its_grant_and_its_signal() {
    Scenario { algorithm: Algorithm::Put, is_shared: true, ..STAGED }.rests_on(&[GRANT, FILLED]);
}

#[test]
fn a_get_ends_before_its_block_is_reused() {
    Scenario { algorithm: Algorithm::Get, is_shared: true, ..STAGED }.rests_on(&[OFFER, READ]);
}

#[test]
fn a_ring_is_refilled_only_on_credit() {
    // Three chunks, through a ring of two.
    Scenario { staging: 256 << 10, block_len: 129 << 10, ..STAGED }.rests_on(&[FILLED, FREED]);
}

#[test]
fn a_swap_in_place_overwrites_only_what_has_gone() {
    let program = |rank: &mut Rank| rank.exchange(Placement::InPlace, [true; 2], 10).unwrap();
    Scenario { program, preemptions: 1, ..STAGED }.rests_on(&[FILLED, FREED]);
}

#[test]
fn a_farewell_fails_only_the_calls_that_its_writer_missed() {
    let program = |rank: &mut Rank| {
        rank.is_wary = true;
        rank.exchange(Placement::Separate, [true; 2], 10).unwrap();
        if rank.is_first() {
            return rank.engine.leave();
        }
        let error = rank.exchange(Placement::Separate, [true; 2], 20).unwrap_err();
        assert!(matches!(&error, Error::PeerLeft { peer } if peer.rank() == 0), "{error}");
    };
    Scenario { block_len: 8, program, ..STAGED }.rests_on(&[FAREWELL]);
}

#[test]
fn a_failed_call_has_its_buffer_back_when_it_returns() {
    let program = |rank: &mut Rank| {
        rank.is_wary = true;
        if rank.is_first() {
            // It may be through before the peer fails.
            return drop(rank.exchange(Placement::Separate, [true, false], 10));
        }
        rank.fill(0);
        rank.start(Placement::Separate, [false, true]);
        if rank.engine.progress().unwrap() != Progress::Done {
            rank.engine.give_up();
            rank.finish(Progress::Busy).unwrap_err();
        }
        rank.fill(0);
    };
    Scenario { algorithm: Algorithm::Put, is_shared: true, program, ..STAGED }.rests_on(&[FILLED]);
}
