//! Watches mappings, and vouches that their pages are the same as before.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;
use sidestep_transport::shm::is_filtered;
use sidestep_util::BareThread;

use super::changes::Changes;
use super::maps;
use super::userfaultfd::{self, Event, Status, Userfaultfd};

/// How often a caller yields to the watching thread before it does without the cache.
const PATIENCE: usize = 4;
/// How often the mappings are searched, while the program keeps moving them, before giving up.
const MOST_SWEEPS: usize = 1000;

/// Unless [`stop`](Self::stop) succeeds, its thread lives on: the program would hang without it.
pub(super) struct Watcher {
    file: Userfaultfd,
    changes: &'static Changes,
    /// Two pages of our own, for probes. Unmapping them ends the thread.
    pub scratch: Range<usize>,
    thread: ManuallyDrop<BareThread>,
}

/// Some pages that are being watched.
pub(super) struct Watch {
    pub slot: usize,
    /// Their part of each mapping.
    pieces: Vec<Range<usize>>,
}

impl Watcher {
    /// `reaper` is unparked when watched pages change.
    pub(super) fn start(changes: &'static Changes, reaper: Thread) -> io::Result<Self> {
        let (len, rights) = (2 * page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }?;
        let scratch = start.expose_provenance()..start.addr() + len;
        let started = Userfaultfd::open(&scratch).and_then(|file| {
            let (number, end) = (file.as_raw_fd()?, scratch.clone());
            let isolated = Arc::new(OnceLock::new());
            let told = isolated.clone();
            let thread = BareThread::spawn(c"sidestep-watch", move || {
                if *told.get_or_init(|| isolate(number)) {
                    // SAFETY: only this thread could close it, in its own table.
                    serve(unsafe { BorrowedFd::borrow_raw(number) }, changes, &reaper, &end);
                }
            })?;
            if !isolated.wait() {
                return Err(io::Error::other("its thread cannot have descriptors of its own"));
            }
            Ok(Self { file, changes, scratch: scratch.clone(), thread: ManuallyDrop::new(thread) })
        });
        started.inspect_err(|_| unmap(&scratch))
    }

    /// Whether the program may have a `userfaultfd`, which could not watch what ours does.
    pub(super) fn has_rival(&self) -> bool {
        self.file.has_rival().unwrap_or(true)
    }

    /// Pin the pages only after this.
    pub(super) fn watch(&self, slot: usize, pages: &Range<usize>) -> io::Result<Watch> {
        if self.has_rival() {
            return Err(io::Error::other("the program uses userfaultfd itself"));
        }
        // To watch part of a mapping would split it, and `mremap` refuses to grow two as one.
        let mappings = maps::private(pages)?;
        for mapping in &mappings {
            if self.status(mapping) != Status::Watched {
                // Once it is watched, an older watch of these addresses would look sound again.
                self.changes.invalidate(mapping);
            }
            self.file.register(mapping)?;
        }
        self.changes.follow(slot, pages);
        let clip = |it: &Range<usize>| it.start.max(pages.start)..it.end.min(pages.end);
        let watch = Watch { slot, pieces: mappings.iter().map(clip).collect() };
        if self.is_unchanged(&watch) != Some(true) || self.changes.was_discarded(pages) {
            return Err(io::Error::other("the program is changing it, or has discarded it"));
        }
        // Another thread may have mapped a file there before the watch began.
        maps::private(pages).map(|_| watch)
    }

    /// `None` while an event that might tell is on its way.
    ///
    /// The kernel is asked, as an address is free for reuse before its event comes, and `shmat`
    /// replaces a mapping with no event at all.
    pub(super) fn is_unchanged(&self, watch: &Watch) -> Option<bool> {
        for piece in &watch.pieces {
            match self.status(piece) {
                Status::Watched => {}
                Status::Unwatched => return Some(false),
                Status::Pending => return None,
            }
        }
        Some(self.changes.is_intact(watch.slot))
    }

    /// As the kernel's, but an event is pending until it has been noted.
    fn status(&self, pages: &Range<usize>) -> Status {
        for _ in 0..PATIENCE {
            let status = self.file.status(pages);
            if status != Status::Pending && self.changes.version().is_some() {
                return status;
            }
            thread::yield_now();
        }
        Status::Pending
    }

    pub(super) fn stop(self) -> io::Result<()> {
        if is_filtered() {
            return Err(io::Error::other("a seccomp filter has come"));
        }
        self.unregister_all()?;
        self.file.register(&self.scratch)?;
        unmap(&self.scratch);
        drop(ManuallyDrop::into_inner(self.thread));
        Ok(())
    }

    /// Closing the file is not enough, as a forked child may hold it open. Nor is a list of what
    /// was registered, as mappings grow and move.
    fn unregister_all(&self) -> io::Result<()> {
        for _ in 0..MOST_SWEEPS {
            let (before, mut is_clean) = (self.changes.version(), true);
            for mapping in maps::within(&(0..usize::MAX))? {
                let first = mapping.pages.start..mapping.pages.start + page_size();
                match self.status(&first) {
                    // Registering again is refused if it is another's, and unregistering is not.
                    Status::Watched if self.file.register(&first).is_ok() => {
                        let _checked_by_the_next_sweep = self.file.unregister(&mapping.pages);
                        is_clean = false;
                    }
                    Status::Pending => is_clean = false,
                    _ => {}
                }
            }
            let is_quiet = self.status(&self.scratch) == Status::Unwatched;
            if is_clean && is_quiet && before.is_some() && before == self.changes.version() {
                return Ok(());
            }
        }
        Err(io::Error::other("the program keeps changing its mappings"))
    }
}

/// Gives this thread a descriptor table with only `kept`, which the program then cannot close.
fn isolate(kept: RawFd) -> bool {
    // SAFETY: the first call unshares the table, so both close only copies.
    unsafe {
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE) == 0
            && libc::syscall(libc::SYS_close_range, 0, kept - 1, 0) == 0
    }
}

/// It must not allocate, free or lock: the thread that waits for it may be inside `free`.
fn serve(file: BorrowedFd<'_>, changes: &Changes, reaper: &Thread, end: &Range<usize>) {
    let mut has_ended = false;
    while !has_ended {
        userfaultfd::wait(file);
        let is_news = changes.noting(|| match userfaultfd::read(file) {
            Some(Event::Unmapped(pages)) => {
                has_ended = pages == *end;
                changes.invalidate(&pages)
            }
            Some(Event::Moved(from, to)) => changes.invalidate(&from) | changes.invalidate(&to),
            Some(Event::Discarding(pages)) => {
                changes.discard(&pages);
                changes.invalidate(&pages)
            }
            None => false,
        });
        if is_news {
            reaper.unpark();
        }
    }
}

fn unmap(scratch: &Range<usize>) {
    // SAFETY: the pages are ours, and nothing points into them.
    let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(scratch.start), scratch.len()) };
}
