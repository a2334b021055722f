//! One team's requests in flight. Any thread may drive them, one at a time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use sidestep_transport::flow::Nanos;

use super::Persistent;
use super::thread::ProgressThread;
use crate::engine::{AbortOnUnwind, Engine, Pause, Progress, Spin};
use crate::{Error, Result};

/// As in a blocking call.
const WAITER_SPIN: Nanos = Nanos::micros(50);
const IDLE_LOOKS_PER_HELP: u32 = 8;
/// Stands for whichever request is the last.
pub(crate) const ALL: u64 = u64::MAX;

pub(crate) struct Queue {
    state: Mutex<State>,
    /// Threads that wait for the lock. Whoever drives makes way for them, as the lock is not fair.
    contenders: AtomicU32,
    has_jobs: AtomicBool,
    /// Drives the host MPI and the other teams.
    idle: fn(),
    pid: u32,
    pub thread: ProgressThread,
}

#[derive(Default)]
struct State {
    /// Here at least while there are jobs.
    engine: Option<Box<Engine>>,
    jobs: VecDeque<Job>,
    /// Requests are numbered from 1, and end in order.
    ended: u64,
    /// The first request that failed. A team stays failed, so the later ones fail alike.
    failure: Option<(u64, Error)>,
    next_check: Option<Nanos>,
    idle_looks: u32,
}

struct Job {
    entry: Entry,
    afterwards: Afterwards,
}

pub(crate) enum Entry {
    /// The engine's open call.
    Open,
    Waiting(Persistent),
    /// A call that was not made, for its bad arguments.
    Refusal(Error),
}

/// What follows a job's end. It runs other people's code, and so never under the lock.
#[derive(Default)]
struct Afterwards {
    waker: Option<Waker>,
    /// The buffers of a dropped request.
    orphans: Option<Box<dyn Send>>,
}

impl Drop for Afterwards {
    fn drop(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

pub(crate) struct Locked<'a> {
    queue: &'a Queue,
    state: MutexGuard<'a, State>,
    /// Dropped after the guard.
    due: Vec<Afterwards>,
}

impl Queue {
    pub(crate) fn new(has_thread: bool, idle: fn()) -> Result<Arc<Self>> {
        let queue = Arc::new(Self {
            state: Mutex::default(),
            contenders: AtomicU32::new(0),
            has_jobs: AtomicBool::new(false),
            idle,
            pid: std::process::id(),
            thread: ProgressThread::new(has_thread),
        });
        if has_thread {
            ProgressThread::start(&queue)?;
        }
        Ok(queue)
    }

    /// Waits for one step of the engine at most.
    pub(crate) fn lock(&self) -> Locked<'_> {
        self.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            self.contenders.fetch_sub(1, Relaxed);
            Locked { queue: self, state, due: Vec::new() }
        })
    }

    pub(crate) fn try_lock(&self) -> Option<Locked<'_>> {
        let state = (!self.is_contended()).then(|| self.state.try_lock().ok())??;
        Some(Locked { queue: self, state, due: Vec::new() })
    }

    pub(crate) fn has_jobs(&self) -> bool {
        self.has_jobs.load(Relaxed)
    }

    /// Whether this process is a fork of the one whose requests these are.
    pub(crate) fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }

    /// Does what can be done now, and gives the request's outcome if it is over.
    pub(crate) fn look(&self, number: u64, spin: Spin) -> Option<Result<()>> {
        let mut locked = self.lock();
        locked.drive(number, spin);
        let outcome = locked.outcome(number);
        locked.state.idle_looks = locked.state.idle_looks.wrapping_add(1);
        let helps = locked.state.idle_looks.is_multiple_of(IDLE_LOOKS_PER_HELP);
        drop(locked);
        if outcome.is_none() && helps {
            (self.idle)();
        }
        outcome
    }

    pub(crate) fn wait(&self, number: u64) -> Result<()> {
        let (mut spin, mut first_yield) = (Spin::from_now(WAITER_SPIN), None);
        loop {
            if let Some(outcome) = self.look(number, spin) {
                return outcome;
            }
            spin = Spin::after_progress(WAITER_SPIN);
            let pause = self.lock().state.engine.as_ref().map(|it| it.pause(&mut first_yield));
            pause.unwrap_or(Pause::Yield).take();
        }
    }

    #[cold]
    pub(crate) fn take_engine_back(&self) -> Box<Engine> {
        // The engine remembers a failure.
        let _ = self.wait(ALL);
        self.lock().take_idle_engine().expect("only the team adds jobs or takes the engine")
    }

    /// Fails the requests that still need a peer, and drops the engine if it is here.
    pub(crate) fn close(&self) {
        self.thread.stop();
        let mut locked = self.lock();
        while locked.drive(ALL, Spin::NONE) {}
        if !locked.state.jobs.is_empty() {
            let error = Error::InvalidArgument("the team was dropped during this call".into());
            let first = locked.state.ended + 1;
            locked.state.failure.get_or_insert((first, error));
            locked.engine().give_up();
        }
        drop(locked);
        let _ = self.wait(ALL);
        let engine = self.lock().take_idle_engine();
        drop(engine);
    }

    fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }
}

impl Locked<'_> {
    pub(crate) fn engine(&mut self) -> &mut Engine {
        self.state.engine.as_mut().expect("the engine has been lent")
    }

    /// For how long a full budget of segments keeps the network busy, once that is known.
    pub(crate) fn queued_time(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.state.engine.as_ref()?.flow()?.estimate()?.0))
    }

    pub(crate) fn take_idle_engine(&mut self) -> Option<Box<Engine>> {
        self.state.jobs.is_empty().then(|| self.state.engine.take())?
    }

    /// Takes an engine over in the middle of a call, and gives that request's number.
    pub(crate) fn adopt(&mut self, engine: Box<Engine>) -> u64 {
        self.state.engine = Some(engine);
        self.push(Entry::Open)
    }

    pub(crate) fn push(&mut self, entry: Entry) -> u64 {
        self.state.jobs.push_back(Job { entry, afterwards: Afterwards::default() });
        self.queue.has_jobs.store(true, Relaxed);
        self.state.ended + self.state.jobs.len() as u64
    }

    pub(crate) fn outcome(&self, number: u64) -> Option<Result<()>> {
        self.is_over(number).then(|| match &self.state.failure {
            Some((first, error)) if *first <= number => Err(error.clone()),
            _ => Ok(()),
        })
    }

    /// Wakes `waker`, and no earlier one, at the end of a request that is not over.
    pub(crate) fn wake_at_end(&mut self, number: u64, waker: Waker) {
        let earlier = self.job(number).afterwards.waker.replace(waker);
        let waker = &self.job(number).afterwards.waker;
        if earlier.as_ref().zip(waker.as_ref()).is_some_and(|(a, b)| !a.will_wake(b)) {
            self.due.push(Afterwards { waker: earlier, orphans: None });
        }
    }

    /// Drops `orphans` at the end of a request that is not over.
    pub(crate) fn keep_until_end(&mut self, number: u64, orphans: Box<dyn Send>) {
        self.job(number).afterwards.orphans = Some(orphans);
    }

    /// Steps until request `number` is over, nothing has moved for the length of `spin`, or others
    /// need the lock released. Says whether anything moved.
    pub(crate) fn drive(&mut self, number: u64, mut spin: Spin) -> bool {
        let guard = AbortOnUnwind;
        let mut has_moved = false;
        while !self.is_over(number) {
            let is_idle = !self.step();
            has_moved |= !is_idle;
            let must_yield = self.queue.is_contended() || !self.due.is_empty();
            if is_idle && (must_yield || !spin.goes_on(self.engine())) {
                let State { engine, next_check, .. } = &mut *self.state;
                engine.iter_mut().for_each(|engine| engine.watch_peers(next_check));
                break;
            } else if must_yield {
                break;
            } else if !is_idle {
                spin.restart();
            }
        }
        std::mem::forget(guard);
        has_moved
    }

    fn is_over(&self, number: u64) -> bool {
        number <= self.state.ended || self.state.jobs.is_empty()
    }

    fn job(&mut self, number: u64) -> &mut Job {
        let place = number - self.state.ended - 1;
        &mut self.state.jobs[place as usize]
    }

    /// Advances the open call, and when that ends opens the next. Says whether anything moved.
    fn step(&mut self) -> bool {
        let mut progress = self.engine().progress();
        loop {
            match progress {
                Ok(Progress::Idle) => return false,
                Ok(Progress::Busy) => return true,
                Ok(Progress::Done) => self.end_first(None),
                Err(error) => self.end_first(Some(error)),
            }
            let Some(next) = self.state.jobs.front_mut() else { return true };
            progress = match std::mem::replace(&mut next.entry, Entry::Open) {
                Entry::Waiting(call) => Ok(self
                    .engine()
                    .with_registrations(&call.registrations, |it| it.start(call.args.get()))),
                Entry::Refusal(error) => Err(self.engine().refuse(error)),
                Entry::Open => unreachable!("only the first job is open"),
            };
        }
    }

    fn end_first(&mut self, error: Option<Error>) {
        let state = &mut *self.state;
        state.ended += 1;
        state.next_check = None;
        if let Some(error) = error {
            state.failure.get_or_insert((state.ended, error));
        }
        let Job { afterwards, .. } = state.jobs.pop_front().expect("a job was open");
        if afterwards.waker.is_some() || afterwards.orphans.is_some() {
            self.due.push(afterwards);
        }
        if state.jobs.is_empty() {
            self.queue.has_jobs.store(false, Relaxed);
            self.queue.thread.set_awaited(false);
        }
    }
}
