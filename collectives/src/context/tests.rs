//! Teams on a transport that uses the freedom which the trait gives it.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sidestep_transport::shm::Shm;
use sidestep_transport::{
    Access, Completion, Export, Import, Key, Limits, Link, LinkId, LocalId, Operation, RemoteId,
    Result, Transport,
};

use super::*;
use crate::{Team, Transports, setup};

/// An adapter with little room: each poll starts one operation, and the rest wait in order.
struct Cramped {
    inner: Shm,
    backlog: VecDeque<Operation>,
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

    unsafe fn export(&mut self, start: NonNull<u8>, len: usize, access: Access) -> Result<Export> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.export(start, len, access) }
    }

    fn unexport(&mut self, local: LocalId) {
        self.inner.unexport(local);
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
            // SAFETY: the promise that came with `post`.
            unsafe { self.inner.post(operation) };
        }
        self.inner.poll(completions);
    }

    fn check(&mut self, link: LinkId) -> Result<()> {
        self.inner.check(link)
    }
}

fn cramped_context() -> Context {
    let context = Context::new(Settings::builder().transports(Transports::VERBS).build().unwrap());
    let inner = Shm::open(context.heap().unwrap().clone()).unwrap();
    let port = Port::new(Kind::Verbs, Box::new(Cramped { inner, backlog: VecDeque::new() }));
    context.0.ports[Kind::Verbs as usize].get_or_init(|| Ok(Arc::new(port)));
    context
}

#[test]
fn a_farewell_arrives_though_its_rank_makes_no_further_call() {
    const RANKS: usize = 4;
    let endings: [fn(Team) -> Option<Team>; 3] = [
        |_dropped| None,
        |mut refused| refused.alltoall(&[0u8], &mut [0]).err().map(|_| refused),
        |mut failed| failed.alltoall(&[0u8; RANKS], &mut []).err().map(|_| failed),
    ];
    for end in endings {
        let contexts: Vec<_> = (0..RANKS).map(|_| cramped_context()).collect();
        let engines = setup::join_all(&contexts, thread::yield_now).unwrap();
        let mut teams = engines.into_iter().map(|engine| Team::new(Box::new(engine)));
        let _kept = end(teams.next().unwrap());

        // The last rank's farewell is the last in the backlog.
        let (mut last, (sender, outcome)) = (teams.next_back().unwrap(), mpsc::channel());
        thread::spawn(move || sender.send(last.alltoall_in_place(&mut [0u8; RANKS])));
        let outcome = outcome.recv_timeout(Duration::from_secs(20)).expect("the call hangs");
        assert!(outcome.unwrap_err().to_string().starts_with("rank 0 "));
    }
}
