//! The two ways to part the heap from a child's: copying it, and making it private.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::mm::{self, MapFlags, MremapFlags};
use rustix::process::{Resource, getrlimit};
use sidestep_util::memory;

use crate::file::{File, PIECE, at};
use crate::mappings::Protections;
use crate::obstacle::Obstacle;
use crate::page_map::{self, GRANULE};
use crate::segments::{self, Segments};
use crate::{gate, process};

static HOLDS_A_THREAD: AtomicBool = AtomicBool::new(false);

/// The program offers `stack` to a thread. glibc keeps the thread's record there, and a child
/// rewrites that before any handler could give it a copy.
pub fn note_stack(stack: *const u8) {
    HOLDS_A_THREAD.fetch_or(page_map::owns(stack), Ordering::Relaxed);
}

/// The most that copies would hold.
fn resident(segments: &Segments) -> usize {
    File::of(&segments.file)
        .map_or_else(|| segments.shared().map(|it| it.len()).sum(), File::resident)
}

fn fits(bytes: usize) -> bool {
    bytes <= PIECE || memory::available().is_none_or(|it| (bytes + bytes / 8 + PIECE) as u64 <= it)
}

/// On a stack from the heap, as a coroutine's may be, both processes would return through one frame.
pub(crate) fn can_copy(segments: &Segments) -> bool {
    let local = 0u8;
    let has_stack = page_map::owns(std::hint::black_box(&raw const local))
        || HOLDS_A_THREAD.load(Ordering::Relaxed);
    segments.shared().next().is_none()
        || !has_stack && fits(resident(segments)) && has_addresses(segments)
}

fn has_addresses(segments: &Segments) -> bool {
    let is_limited =
        [Resource::As, Resource::Data].iter().any(|&it| getrlimit(it).current.is_some());
    let len = segments.shared().map(|it| it.len()).sum();
    !is_limited || segments::reserve(len, GRANULE).map(segments::unmap).is_some()
}

/// It reads nothing through the segments, which a watch would take for a use.
pub(crate) fn copy(segments: &mut Segments) -> Option<()> {
    let (mut left, mut unchecked) = (resident(segments), 0);
    let file = File::of(&segments.file);
    for (&start, segment) in segments.all.iter_mut().filter(|(_, segment)| segment.is_shared) {
        let copy = *segment.copy.insert(segments::reserve(segment.len, GRANULE)?.start);
        let Some(file) = file else {
            // SAFETY: with no old length, this maps the same pages again. The copy is new.
            unsafe {
                let view = mm::mremap(at(start), 0, segment.len, MremapFlags::MAYMOVE).ok()?;
                at::<u8>(copy).copy_from_nonoverlapping(view.cast(), segment.len);
                segments::unmap(view.addr()..view.addr() + segment.len);
            }
            continue;
        };
        for piece in file.pieces(start..start + segment.len) {
            // SAFETY: the piece lies in the segment, and so as much lies in the new copy.
            let to = unsafe {
                std::slice::from_raw_parts_mut(at::<u8>(copy + (piece.start - start)), piece.len())
            };
            let read = rustix::io::retry_on_intr(|| {
                rustix::io::pread(file.0, &mut *to, piece.start as u64)
            });
            read.ok().filter(|&len: &usize| len == piece.len())?;
            (left, unchecked) = (left.saturating_sub(piece.len()), unchecked + piece.len());
            // The node's other ranks may be forking too.
            if unchecked >= 2 * PIECE {
                unchecked = fits(left).then_some(0)?;
            }
        }
    }
    Some(())
}

/// In the child, moves the copies into place.
pub(crate) fn install(segments: &mut Segments) -> bool {
    segments.all.iter_mut().all(|(&start, segment)| {
        let (len, flags) = (segment.len, MremapFlags::MAYMOVE);
        segment.is_shared = false;
        // SAFETY: the copy replaces the segment that it was made of, and no other thread exists.
        let install = |copy| unsafe { mm::mremap_fixed(at(copy), len, len, flags, at(start)) };
        segment.copy.take().is_none_or(|copy| install(copy).is_ok())
    })
}

pub(crate) fn drop_copies(segments: &mut Segments) {
    for segment in segments.all.values_mut() {
        segment.copy.take().inspect(|&copy| segments::unmap(copy..copy + segment.len));
    }
}

/// Moves the pages out of the file, a piece at a time. Other threads may go on writing: each step
/// is atomic, as it is the kernel's own copy-on-write. A device would be left with the old pages.
pub(crate) fn make_private(segments: &mut Segments) -> bool {
    if File::of(&segments.file).is_none() || process::may_be_pinned() || !gate::close() {
        return false;
    }
    // The child reads the file's holes as zeroes, so nothing may fill them again.
    segments.stop(Obstacle::Forked);
    let Some(file) = File::of(&segments.file) else { return false };
    let protections = Protections::read();
    let mut shared = segments.all.iter_mut().filter(|(_, segment)| segment.is_shared);
    let is_private = shared.all(|(&start, segment)| {
        let addresses = start..start + segment.len;
        // SAFETY: the new mapping shows the same bytes as the old.
        segment.is_shared = unsafe { file.map(&addresses, MapFlags::PRIVATE) }.is_err();
        for piece in file.pieces(addresses).filter(|_| !segment.is_shared) {
            for page in piece.clone().step_by(rustix::param::page_size()) {
                // SAFETY: the page has just been mapped writable.
                unsafe { memory::touch(at(page)) };
            }
            let _ = file.punch(&piece);
        }
        !segment.is_shared
    });
    protections.restore();
    is_private
}
