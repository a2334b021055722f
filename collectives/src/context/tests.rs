//! Teams on a transport that uses the freedom which the trait gives it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sidestep_transport::shm::Shm;
use sidestep_transport::ucx::Ucx;
use sidestep_transport::{
    Access, Completion, Import, Key, Limits, Link, LinkId, LocalId, MemoryHandle, Operation,
    RemoteId, Result, Transport,
};

use sidestep_transport::shm::Heap;
use sidestep_transport::{Kind, ProcessId};
use std::ptr::NonNull;
use std::sync::Arc;

use super::*;
use crate::args::{Block, StoredArgs};
use crate::args::{Form, Placement};
use crate::engine::Options;
use crate::memory::{Interface, Registry};
use crate::protocol::Tag;
use crate::{Error, Settings, SettingsBuilder, Team, Transports, setup};

thread_local! {
    /// How often this thread has asked after a link.
    static CHECKS: Cell<usize> = const { Cell::new(0) };
}

/// An adapter with little room: each poll starts one operation, and the rest wait in order.
struct Cramped {
    inner: Box<dyn Transport>,
    backlog: VecDeque<Operation>,
    /// How many registrations it has made, and how many it has ended.
    registrations: Arc<[AtomicUsize; 2]>,
}

impl Transport for Cramped {
    fn limits(&self) -> Limits {
        self.inner.limits()
    }

    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn adapter(&self) -> String {
        self.inner.adapter()
    }

    fn invite(&mut self, peer: ProcessId) -> Result<Vec<u8>> {
        self.inner.invite(peer)
    }

    fn connect(&mut self, peer: ProcessId, invitation: &[u8]) -> Result<Link> {
        self.inner.connect(peer, invitation)
    }

    unsafe fn register(
        &mut self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<MemoryHandle> {
        self.registrations[0].fetch_add(1, Relaxed);
        // SAFETY: the memory stays registered with `inner` just as long as with this.
        unsafe { self.inner.register(start, len, access) }
    }

    fn deregister(&mut self, local: LocalId) {
        self.registrations[1].fetch_add(1, Relaxed);
        self.inner.deregister(local);
    }

    fn import(&mut self, link: LinkId, key: &Key) -> Result<Import> {
        self.inner.import(link, key)
    }

    fn unimport(&mut self, remote: RemoteId) {
        self.inner.unimport(remote);
    }

    unsafe fn post(&mut self, operation: Operation) {
        self.backlog.push_back(operation);
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if let Some(operation) = self.backlog.pop_front() {
            // SAFETY: the operation has not completed, so its memory is as it was when posted.
            unsafe { self.inner.post(operation) };
        }
        self.inner.poll(completions);
    }

    fn check(&mut self, link: LinkId) -> Result<()> {
        CHECKS.set(CHECKS.get() + 1);
        self.inner.check(link)
    }
}

fn cramped_context(settings: SettingsBuilder) -> Context {
    let open = |heap| Shm::open(heap).unwrap();
    context_on(settings, open, Arc::default())
}

fn context_on<T: Transport + 'static>(
    settings: SettingsBuilder,
    open: impl FnOnce(Arc<Heap>) -> T,
    registrations: Arc<[AtomicUsize; 2]>,
) -> Context {
    let heap = Arc::new(Heap::new().unwrap());
    let cramped =
        Cramped { inner: Box::new(open(heap.clone())), backlog: VecDeque::new(), registrations };
    let interface = Interface::new(Kind::Verbs, Box::new(cramped), false);
    let registry = Registry::with(ProcessId::fresh().unwrap(), heap, vec![interface]);
    Context::with(
        settings.transports(Transports::VERBS).build().unwrap(),
        Platform::local(),
        registry,
    )
}

#[test]
fn a_close_message_arrives_though_its_rank_makes_no_further_call() {
    const RANKS: usize = 4;
    let endings: [fn(Team) -> Option<Team>; 3] = [
        |_dropped| None,
        |mut refused| refused.alltoall(&[0u8], &mut [0]).err().map(|_| refused),
        |mut failed| failed.alltoall(&[0u8; RANKS], &mut []).err().map(|_| failed),
    ];
    for end in endings {
        let contexts: Vec<_> = (0..RANKS).map(|_| cramped_context(Settings::builder())).collect();
        let engines = setup::join_all(&contexts, thread::yield_now).unwrap();
        let mut teams = engines.into_iter().map(|engine| Team::new(Box::new(engine)));
        let _kept = end(teams.next().unwrap());

        // The last rank's close message is the last in the backlog.
        let (mut last, (sender, outcome)) = (teams.next_back().unwrap(), mpsc::channel());
        thread::spawn(move || sender.send(last.alltoall_in_place(&mut [0u8; RANKS])));
        let outcome = outcome.recv_timeout(Duration::from_secs(20)).expect("the call hangs");
        assert!(outcome.unwrap_err().to_string().starts_with("rank 0 "));
    }
}

#[test]
fn a_team_that_fails_while_connecting_probes_no_half_made_link() {
    let settings = |rank| Settings::builder().node(Some(format!("node-{rank}"))).preconnect(0);
    let contexts: Vec<_> = (0..6).map(settings).map(cramped_context).collect();
    let mut byte = [0u8];
    let byte = Block::contiguous(byte.as_mut_ptr(), 1);
    let mut engines = setup::join_all(&contexts, thread::yield_now).unwrap();
    // Ranks 0 and 3 meet in the invitations' last round, so only they never connect.
    for (rank, engine) in engines.iter_mut().enumerate() {
        let sent = |peer| if (rank, peer) == (0, 3) { byte } else { Block::EMPTY };
        // SAFETY: the byte outlives the engines.
        let args = unsafe {
            StoredArgs::listed(
                Form::Listed,
                Placement::Separate,
                (0..6).map(|to| (sent(to), Block::EMPTY)),
            )
        };
        engine.start(Tag::DEFAULT, args.get(), Options::default());
    }
    for _ in 0..contexts.len() {
        (0..100).for_each(|_| engines.iter_mut().for_each(|engine| _ = engine.progress()));
        engines.iter_mut().for_each(|engine| engine.check_peers());
    }
    for engine in &mut engines {
        while engine.progress() {}
        assert!(matches!(engine.test(Tag::DEFAULT), Some(Err(Error::LengthMismatch { .. }))));
    }

    CHECKS.set(0);
    drop(engines);
    assert_eq!(CHECKS.get(), 0);
    let kept: Vec<_> = contexts.iter().map(|context| context.retired_teams()).collect();
    assert_eq!(kept, [0, 1, 1, 0, 1, 1]);
}

#[test]
fn plans_and_registered_memory_are_registered_once() {
    const LEN: usize = 2 * (100 << 10);
    let registrations = [(); 2].map(|()| Arc::<[AtomicUsize; 2]>::default());
    let contexts = registrations.clone().map(|registrations| {
        context_on(Settings::builder(), |_| Ucx::open().unwrap(), registrations)
    });
    let engines = setup::join_all(&contexts, thread::yield_now).unwrap();
    let rank = |mut team: Team| {
        let (registrations, context) = (&registrations[team.rank()], &contexts[team.rank()]);
        let news = || registrations.each_ref().map(|count| count.swap(0, Relaxed));
        let (mut send, mut recv) = (vec![1u8; LEN], vec![0; LEN]);
        let call = |team: &mut Team, send: &[u8], recv: &mut [u8]| {
            recv.fill(0);
            team.alltoall(send, recv).unwrap();
            assert!(recv == send);
        };
        // The first call makes the staging.
        call(&mut team, &send, &mut recv);
        news();
        (0..3).for_each(|_| call(&mut team, &send, &mut recv));
        assert_eq!(news(), [6, 6]);

        let mut plan = team.plan_alltoall(send, recv).unwrap();
        for step in 2..5 {
            plan.send_mut().fill(step);
            plan = team.start(plan).wait().unwrap();
            assert!(plan.recv() == plan.send());
        }
        assert_eq!(news(), [2, 0]);
        (send, recv) = plan.into_buffers();
        assert_eq!(news(), [0, 2]);

        // SAFETY: the vector outlives the registration.
        let registered =
            unsafe { Registered::new(context, NonNull::from(&mut recv[..]).cast(), LEN) };
        (0..3).for_each(|_| call(&mut team, &send, &mut recv));
        assert_eq!(news(), [4, 3]);
        drop(registered);
        call(&mut team, &send, &mut recv);
        assert_eq!(news(), [2, 3]);
    };
    thread::scope(|scope| {
        for engine in engines {
            scope.spawn(|| rank(Team::new(Box::new(engine))));
        }
    });
}
