//! Copies that beat `memcpy` on x86-64. It knows neither where the next run starts, nor that the
//! destination will leave the cache.

use std::arch::x86_64::{
    _mm_loadu_si128, _mm_stream_si128, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256,
};
use std::ops::Range;

use super::strip::{Runs, Transfer, copy_bytes, copy_short, prefetch, prefetch_for_write, step};

/// From here on glibc's `memcpy` may use `rep movsb`.
pub(super) const LONG: usize = 2048;
const LINE: usize = 64;
/// The narrowest streaming store that is used.
const QUARTER_LINE: usize = 16;
/// A shorter run has too few whole lines to be worth streaming.
const SHORTEST_STREAMED: usize = 256;
/// The shortest run that pays for starting [`move_string`].
const SHORTEST_STRING: usize = 4096;
/// How far prefetches run ahead of the copy, in bytes copied.
const LOOK_AHEAD: usize = 2048;

/// Copies at least [`LONG`] bytes, unless `memcpy` is as good. Says whether it did.
///
/// # Safety
/// As for [`Transfer::perform`].
#[inline(never)]
pub(super) unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize, streams: bool) -> bool {
    // Otherwise `rep movsb` is a risk. On AMD it takes up to 15 times as long if the destination is
    // a few bytes further into its page than the source, which is where `malloc` puts large buffers.
    let lines_match = (from.addr() ^ to.addr()).is_multiple_of(LINE);
    if !streams && lines_match {
        let is_faster = len >= 32 << 10 && is_x86_feature_detected!("ermsb");
        if is_faster {
            // glibc gives this up at sizes where it still pays.
            // SAFETY: both have `len` bytes, and do not overlap.
            unsafe { move_string(from, to, len) };
        }
        return is_faster;
    }
    let [from, to] = [from.cast_mut(), to].map(|start| Runs { start, stride: 0 });
    // SAFETY: they are one run, which is longer than a line.
    unsafe { copy_runs(Transfer { from, to, len, count: 1 }, streams) }
}

/// Unlike vector stores, this takes whole lines without first reading them from the peer's cache.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn move_string(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: it touches only the `len` bytes of each, as Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Copies runs of more than a line, if the processor has AVX. Says whether it did.
///
/// # Safety
/// As for [`Transfer::perform`].
#[inline]
pub(super) unsafe fn copy_runs(transfer: Transfer, streams: bool) -> bool {
    let Transfer { from, to, len, count } = transfer;
    let skew = (from.start.addr() ^ to.start.addr()) | (from.stride ^ to.stride) as usize;
    if len >= SHORTEST_STRING
        && !streams
        && skew.is_multiple_of(LINE)
        && is_x86_feature_detected!("ermsb")
    {
        // SAFETY: each is one of the runs.
        (0..count).for_each(|index| unsafe { move_string(from.at(index), to.at(index), len) });
        return true;
    }
    let has_avx = is_x86_feature_detected!("avx");
    if has_avx {
        // SAFETY: the processor has AVX, and the runs are longer than a line.
        unsafe {
            match streams {
                true if transfer.len >= SHORTEST_STREAMED => runs::<true>(transfer),
                _ => runs::<false>(transfer),
            }
        }
    }
    has_avx
}

/// What is added to the addresses being copied, to get those to prefetch.
#[derive(Clone, Copy)]
struct Ahead {
    from: isize,
    to: isize,
}

/// Nothing outside the runs is prefetched, as a peer may be at work there.
///
/// It has no closures, which would be called and not inlined under `target_feature`.
#[target_feature(enable = "avx")]
unsafe fn runs<const STREAMS: bool>(Transfer { from, to, len, count }: Transfer) {
    // A run's last bytes prefetch a later run. The processor sees for itself how a run goes on.
    let within = len.saturating_sub(LOOK_AHEAD) / LINE * LINE;
    let later = if len < LOOK_AHEAD && count > 1 { LOOK_AHEAD.div_ceil(len) } else { 1 };
    // It also follows runs that lie close together, and then prefetching only costs time.
    let is_far = from.stride.unsigned_abs().max(to.stride.unsigned_abs()) >= LOOK_AHEAD;
    let back = -(within as isize);
    let next = Ahead { from: step(back, later, from.stride), to: step(back, later, to.stride) };
    // The runs' ends fill lines between them, so those lines can be streamed too.
    let streams_ends = STREAMS
        && to.stride == len as isize
        && (to.start.addr() | len).is_multiple_of(QUARTER_LINE);
    for index in 0..count {
        let (from, to) = (from.at(index).cast_const(), to.at(index));
        let head = to.addr().wrapping_neg() % LINE;
        let tail = len - (len - head) % LINE;
        let has_later = (STREAMS || is_far) && index + later < count;
        let middle = if has_later { head + within } else { tail };
        if has_later {
            prefetch(from.wrapping_add(within).wrapping_offset(next.from));
            let to = to.wrapping_add(within).wrapping_offset(next.to);
            if !streams_ends && head > 0 {
                prefetch_for_write(to);
            }
            if !streams_ends && tail < len && within == 0 {
                prefetch_for_write(to.wrapping_add(len - 1));
            }
        }
        // SAFETY: the parts add up to the run, and lines start at `head`.
        unsafe {
            end::<STREAMS>(from, to, 0..head, streams_ends);
            lines::<STREAMS>(from, to, head..middle, None);
            lines::<STREAMS>(from, to, middle..tail, Some(next));
            end::<STREAMS>(from, to, tail..len, streams_ends);
        }
    }
}

/// Copies the part of a line with which a run starts or ends.
///
/// # Safety
/// The run is longer than a line, and may be copied. If `is_streamed`, `part` is whole quarters.
#[inline(always)]
unsafe fn end<const STREAMS: bool>(
    from: *const u8,
    to: *mut u8,
    part: Range<usize>,
    is_streamed: bool,
) {
    // SAFETY: streamed quarters are aligned, and the whole line that ends the part, or starts the
    // run, lies within the run.
    unsafe {
        if is_streamed {
            let mut at = part.start;
            while at < part.end {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                at += QUARTER_LINE;
            }
        } else if STREAMS {
            copy_short(from.add(part.start), to.add(part.start), part.end - part.start);
        } else if part.start < part.end {
            let whole_line = part.end.saturating_sub(LINE);
            copy_bytes::<LINE>(from.add(whole_line), to.add(whole_line));
        }
    }
}

/// # Safety
/// `part` is whole lines of `to`, and the bytes may be copied.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn lines<const STREAMS: bool>(
    from: *const u8,
    to: *mut u8,
    part: Range<usize>,
    ahead: Option<Ahead>,
) {
    let mut at = part.start;
    while at < part.end {
        // SAFETY: `at` starts a line of `to` within the part, so the stores are aligned.
        unsafe {
            let (from, to) = (from.add(at), to.add(at));
            if let Some(ahead) = ahead {
                prefetch(from.wrapping_add(LINE - 1).wrapping_offset(ahead.from));
                if !STREAMS {
                    prefetch_for_write(to.wrapping_offset(ahead.to));
                }
            }
            let [low, high] = [from, from.add(LINE / 2)];
            let (low, high) = (_mm256_loadu_si256(low.cast()), _mm256_loadu_si256(high.cast()));
            if STREAMS {
                _mm256_stream_si256(to.cast(), low);
                _mm256_stream_si256(to.add(LINE / 2).cast(), high);
            } else {
                _mm256_store_si256(to.cast(), low);
                _mm256_store_si256(to.add(LINE / 2).cast(), high);
            }
        }
        at += LINE;
    }
}
