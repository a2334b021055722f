//! Gives a forked child a snapshot of the heap, since shared pages have no copy-on-write.
//!
//! The parent copies the resident pages. That is a snapshot only if no other thread uses them before
//! the kernel has forked, and no thread can be stopped unnoticed. So the parent watches, and the child
//! waits for its verdict. Where a copy is spoilt or would not fit, the heap turns private for good,
//! and the kernel does the rest.

use std::cell::{Cell, UnsafeCell};
use std::os::fd::OwnedFd;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{Pid, WaitOptions, waitpid};
use sidestep_util::{Blocked, StdioGuard, lock, warn};

use crate::blocks::{ARENAS, Packer};
use crate::mappings::{Protections, Watch};
use crate::obstacle::Obstacle;
use crate::segments::Segments;
use crate::{gate, huge, process, snapshot};

/// Why a child could have no snapshot, from a heap that could not turn private either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// A copy would not fit, or would not do for a stack.
    NoRoom,
    /// Another thread has spoilt the copy.
    InUse,
}

impl Refusal {
    /// Names the cause, the first time.
    pub fn explain(self) {
        static IS_SAID: AtomicBool = AtomicBool::new(false);
        let cause = match self {
            Self::NoRoom => "there is no room to copy it, or it has held a stack",
            Self::InUse => "other threads keep using it",
        };
        if !IS_SAID.swap(true, Ordering::Relaxed) {
            warn(format_args!(
                "fork fails, as a child could have no snapshot of the shared heap: {cause}, and a \
                 device or a peer may hold its pages. Use posix_spawn, or leave out --shared-heap"
            ));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    First,
    Second,
    /// glibc forks by itself, as in `daemon`, and nothing can make it try again or fail.
    Only,
}

thread_local! {
    static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::Only) };
    static REFUSAL: Cell<Option<Refusal>> = const { Cell::new(None) };
}

/// `MPI_Alloc_mem` alone promises a child no more than a copy, and has no hold on `fork`.
static SERVES_MALLOC: AtomicBool = AtomicBool::new(false);

/// What lasts from before a fork until after it.
struct Forking {
    _arenas: [MutexGuard<'static, Packer>; ARENAS.len()],
    segments: MutexGuard<'static, Segments>,
    _collapsing: MutexGuard<'static, ()>,
    outcome: Result<Copied, Refusal>,
    /// The child's handlers would write to the parent's heap.
    _signals: Blocked,
}

#[derive(Default)]
struct Copied {
    protections: Protections,
    /// With the parent's and the child's end of the way for the verdict.
    watch: Option<(Watch, (OwnedFd, OwnedFd))>,
}

struct Slot(UnsafeCell<Option<Forking>>);

// SAFETY: only the thread that holds the segments' lock uses it.
unsafe impl Sync for Slot {}

static FORKING: Slot = Slot(UnsafeCell::new(None));

/// Registers the handlers, once. Those registered later see the heap as they would glibc's.
pub fn watch_forks(serves_malloc: bool) {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Ordering::Relaxed) {
        SERVES_MALLOC.store(serves_malloc, Ordering::Relaxed);
        // SAFETY: the handlers' library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}

/// Gives what glibc's `fork` does. A handler cannot make that fail, so a child without a snapshot
/// ends before it has run any of the program.
pub fn fork_with(fork: impl Fn() -> libc::pid_t) -> Result<libc::pid_t, Refusal> {
    let mut segments = Segments::lock();
    segments.shrink_cache(0);
    if !snapshot::can_copy(&segments) && !snapshot::make_private(&mut segments) {
        return Err(Refusal::NoRoom);
    }
    drop(segments);
    let attempt = |attempt| {
        ATTEMPT.set(attempt);
        let child = fork();
        ATTEMPT.set(Attempt::Only);
        let Some(refusal) = REFUSAL.take().filter(|_| child > 0) else { return Ok(child) };
        let _ = retry_on_intr(|| waitpid(Pid::from_raw(child), WaitOptions::empty()));
        Err(refusal)
    };
    attempt(Attempt::First).or_else(|_| attempt(Attempt::Second))
}

extern "C" fn before() {
    let _signals = Blocked::handled();
    let _arenas = ARENAS.each_ref().map(|arena| lock(&arena.packer));
    let (mut segments, _collapsing) = (Segments::lock(), lock(&huge::COLLAPSING));
    segments.shrink_cache(0);
    let outcome = prepare(&mut segments);
    // SAFETY: this thread holds the segments' lock.
    unsafe {
        *FORKING.0.get() = Some(Forking { _arenas, segments, _collapsing, outcome, _signals })
    };
}

fn prepare(segments: &mut Segments) -> Result<Copied, Refusal> {
    let must_watch = SERVES_MALLOC.load(Ordering::Relaxed) && process::has_other_threads();
    let must_succeed = must_watch && ATTEMPT.get() != Attempt::First;
    if segments.shared().next().is_none() || must_succeed && snapshot::make_private(segments) {
        return Ok(Copied::default());
    }
    copy(segments, must_watch).or_else(|refusal| {
        snapshot::drop_copies(segments);
        snapshot::make_private(segments).then(Copied::default).ok_or(refusal)
    })
}

fn copy(segments: &mut Segments, must_watch: bool) -> Result<Copied, Refusal> {
    if !snapshot::can_copy(segments) {
        return Err(Refusal::NoRoom);
    }
    let begin = || {
        let (_guard, flags) = (StdioGuard::hold(), SocketFlags::CLOEXEC);
        Watch::begin().zip(socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok())
    };
    let watch = must_watch.then(|| begin().ok_or(Refusal::NoRoom)).transpose()?;
    snapshot::copy(segments).ok_or(Refusal::NoRoom)?;
    let protections = Protections::read();
    // Looking now spares most programs a child that they never asked for.
    match watch {
        Some((watch, _)) if !watch.is_undisturbed() => Err(Refusal::InUse),
        watch => Ok(Copied { protections, watch }),
    }
}

extern "C" fn in_parent() {
    // SAFETY: this thread has held the segments' lock since `before`.
    let Some(mut forking) = (unsafe { (*FORKING.0.get()).take() }) else { return };
    REFUSAL.set(match &forking.outcome {
        Ok(Copied { watch: Some((watch, (to_child, _))), .. }) => {
            let is_sound = watch.is_undisturbed();
            let is_told = rustix::io::write(to_child, &[is_sound.into()]).is_ok();
            (!is_sound || !is_told).then_some(Refusal::InUse)
        }
        outcome => outcome.as_ref().err().copied(),
    });
    snapshot::drop_copies(&mut forking.segments);
}

extern "C" fn in_child() {
    // SAFETY: as in the parent.
    let Some(mut forking) = (unsafe { (*FORKING.0.get()).take() }) else { return };
    let Ok(Copied { protections, watch }) = &mut forking.outcome else { end_child(true) };
    if let Some((_, (to_child, from_parent))) = watch.take() {
        drop(to_child);
        let mut is_sound = [0];
        if retry_on_intr(|| rustix::io::read(&from_parent, &mut is_sound)) != Ok(1)
            || is_sound == [0]
        {
            end_child(true);
        }
    }
    if !snapshot::install(&mut forking.segments) {
        end_child(false);
    }
    protections.restore();
    gate::close_in_child();
    forking.segments.stop(Obstacle::Forked);
    (forking.segments.file, forking.segments.on_release) = (None, None);
}

/// Going on would write to the parent's memory.
fn end_child(parent_knows: bool) -> ! {
    let text = b"sidestep: a forked child ends, as it could have no snapshot of the shared heap\n";
    // SAFETY: both are async-signal-safe.
    unsafe {
        if !parent_knows || ATTEMPT.get() == Attempt::Only {
            libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
        }
        libc::_exit(127)
    }
}
