//! The raw buffer: what one rank sends to, or receives from, one peer.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};

use super::copy::{Runs, Stores, copy_runs};
use super::layout::{Layout, Strip};

/// A layout, and the distance from one value of it to the next.
#[derive(Clone, Debug)]
pub struct Element {
    layout: Layout,
    extent: isize,
}

impl Element {
    /// Values of `layout`, `extent` bytes apart.
    pub fn new(layout: Layout, extent: isize) -> Self {
        Self { layout, extent }
    }

    /// The bytes in one value.
    #[inline]
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// Whether any number of values are just the bytes from the base on.
    pub fn is_dense(&self) -> bool {
        self.layout.run_offset() == Some(0) && self.extent == self.size() as isize
    }

    /// The distance from one value to the next.
    #[inline]
    pub fn extent(&self) -> isize {
        self.extent
    }
}

/// A sequence of bytes in someone else's memory.
///
/// Making one is safe. Its copies are sound while the memory and the [`Element`] are alive, and
/// nothing else writes what they read or touches what they write.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    base: usize,
    len: usize,
    /// `None` for adjacent bytes.
    element: Option<NonNull<Element>>,
}

// SAFETY: a block only names memory and an `Element`, which is `Sync`; using it is unsafe.
unsafe impl Send for Block {}

impl Block {
    pub(crate) const EMPTY: Self = Self { base: 0, len: 0, element: None };

    /// `len` adjacent bytes.
    #[inline]
    pub fn contiguous(start: *mut u8, len: usize) -> Self {
        Self { base: start.expose_provenance(), len, element: None }
    }

    /// `count` values of `element`, the first of them relative to `base`.
    #[inline]
    pub fn of(base: *mut u8, count: usize, element: &Element) -> Self {
        let len = element.size().saturating_mul(count);
        match element.layout.run_offset() {
            Some(offset) if count <= 1 || element.extent == element.size() as isize => {
                Self::contiguous(base.wrapping_offset(offset), len)
            }
            _ => Self { base: base.expose_provenance(), len, element: Some(element.into()) },
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The first byte, if the others follow it.
    #[inline]
    pub(crate) fn as_contiguous(&self) -> Option<*mut u8> {
        self.element.is_none().then(|| ptr::with_exposed_provenance_mut(self.base))
    }

    /// Gathers the bytes at positions `range` to `to`.
    ///
    /// # Safety
    /// See [`Block`]. `range` lies within the block, and `to` has room for it.
    #[inline(always)]
    pub unsafe fn pack(&self, range: Range<usize>, mut to: *mut u8, stores: Stores) {
        // SAFETY: the caller's promise; the strips add up to `range`.
        unsafe {
            match self.as_contiguous() {
                _ if range.is_empty() => {}
                Some(start) => stores.copy(start.add(range.start), to, range.len()),
                None => self.walk(range, |strip| {
                    copy_runs(Runs::of(strip), Runs::packed(to, strip.len), strip, stores);
                    to = to.add(strip.len * strip.count);
                }),
            }
        }
    }

    /// Scatters the bytes at `from` to positions `range`.
    ///
    /// # Safety
    /// See [`Block`]. `range` lies within the block, and `from` holds as many bytes.
    #[inline(always)]
    pub unsafe fn unpack(&self, range: Range<usize>, from: *const u8, stores: Stores) {
        let mut from = from.cast_mut();
        // SAFETY: the caller's promise; the strips add up to `range`.
        unsafe {
            match self.as_contiguous() {
                _ if range.is_empty() => {}
                Some(start) => stores.copy(from, start.add(range.start), range.len()),
                None => self.walk(range, |strip| {
                    copy_runs(Runs::packed(from, strip.len), Runs::of(strip), strip, stores);
                    from = from.add(strip.len * strip.count);
                }),
            }
        }
    }

    /// Copies positions `range` to the same positions of `to`.
    ///
    /// # Safety
    /// See [`Block`]. `range` lies within both blocks.
    #[inline(always)]
    pub(crate) unsafe fn copy_to(&self, to: &Self, range: Range<usize>, stores: Stores) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.as_contiguous(), to.as_contiguous()) {
                (Some(from), _) => to.unpack(range.clone(), from.wrapping_add(range.start), stores),
                (_, Some(to)) => self.pack(range.clone(), to.wrapping_add(range.start), stores),
                (None, None) => self.copy_through_cache(to, range, stores),
            }
        }
    }

    /// Visits the bytes at positions `range`, in order, without touching them.
    ///
    /// # Safety
    /// The element is alive, and `range` lies within the block.
    pub(crate) unsafe fn strips(&self, range: Range<usize>, mut visit: impl FnMut(Strip)) {
        match self.element {
            _ if range.is_empty() => {}
            None => visit(Strip::run(self.base.wrapping_add(range.start) as isize, range.len())),
            // SAFETY: the caller's promise.
            Some(_) => unsafe { self.walk(range, visit) },
        }
    }

    /// What it repeats, unless its bytes are adjacent.
    ///
    /// # Safety
    /// The element is alive.
    pub(crate) unsafe fn element(&self) -> Option<&Element> {
        // SAFETY: the caller's promise.
        self.element.map(|element| unsafe { element.as_ref() })
    }

    /// Two layouts seldom share their run boundaries, so they meet in a buffer that stays in L1.
    #[inline(never)]
    unsafe fn copy_through_cache(&self, to: &Self, range: Range<usize>, stores: Stores) {
        const STEP: usize = 8192;
        let mut buffer = MaybeUninit::<[u8; STEP]>::uninit();
        for start in range.clone().step_by(STEP) {
            let piece = start..range.end.min(start + STEP);
            // SAFETY: as for `copy_to`; the piece fits the buffer, which is written first.
            unsafe {
                self.pack(piece.clone(), buffer.as_mut_ptr().cast(), Stores::Cached);
                to.unpack(piece, buffer.as_ptr().cast(), stores);
            }
        }
    }

    #[inline(never)]
    unsafe fn walk(&self, range: Range<usize>, mut visit: impl FnMut(Strip)) {
        debug_assert!(range.end <= self.len);
        if let Some(element) = self.element {
            // SAFETY: the caller promises that the element is alive.
            let element = unsafe { element.as_ref() };
            element.layout.walk_repeated(self.base as isize, element.extent, range, &mut visit);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A layout, with the offset of each of its bytes worked out the plain way.
    fn layouts() -> impl Strategy<Value = (Layout, Vec<isize>)> {
        let run = (0..40usize).prop_map(|len| (Layout::bytes(len), (0..len as isize).collect()));
        run.prop_recursive(3, 12, 3, |inner: BoxedStrategy<(Layout, Vec<isize>)>| {
            prop_oneof![
                (inner.clone(), -50..50isize).prop_map(|((layout, bytes), by)| {
                    (layout.at(by), bytes.iter().map(|byte| byte + by).collect())
                }),
                (inner.clone(), 0..5usize, prop::option::of(-60..60isize)).prop_map(
                    |((layout, bytes), count, stride)| {
                        let stride = stride.unwrap_or(bytes.len() as isize);
                        (layout.repeat(count, stride), repeated(&bytes, count, stride))
                    }
                ),
                prop::collection::vec(inner, 0..4).prop_map(|parts| {
                    let (layouts, bytes): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
                    (Layout::concat(layouts), bytes.concat())
                }),
            ]
        })
    }

    fn repeated(bytes: &[isize], count: usize, stride: isize) -> Vec<isize> {
        (0..count as isize).flat_map(|i| bytes.iter().map(move |byte| byte + i * stride)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_range_moves_exactly_its_bytes(
            (layout, bytes) in layouts(),
            count in 0..5usize,
            extent in -80..200isize,
            cuts in any::<[prop::sample::Index; 2]>(),
        ) {
            const MIDDLE: isize = 4096;
            let places = repeated(&bytes, count, extent);
            let [a, b] = cuts.map(|cut| cut.index(places.len() + 1));
            let range = a.min(b)..a.max(b);
            let places: Vec<_> = places[range.clone()].iter().map(|p| (MIDDLE + p) as usize).collect();
            let element = Element::new(layout, extent);
            let block = |memory: &mut Vec<u8>| {
                Block::of(memory.as_mut_ptr().wrapping_offset(MIDDLE), count, &element)
            };
            let mut source: Vec<u8> = (0..2 * MIDDLE).map(|i| (i % 251) as u8 + 1).collect();
            let mut packed = vec![0; range.len()];
            let mut copy = vec![0; source.len()];

            // SAFETY: the strategies keep every offset within `MIDDLE` of the base.
            unsafe {
                block(&mut source).pack(range.clone(), packed.as_mut_ptr(), Stores::Cached);
                block(&mut source).copy_to(&block(&mut copy), range, Stores::Cached);
            }

            prop_assert_eq!(packed, places.iter().map(|&p| source[p]).collect::<Vec<_>>());
            let mut expected = vec![0; source.len()];
            places.iter().for_each(|&p| expected[p] = source[p]);
            prop_assert_eq!(copy, expected);
        }

        #[test]
        fn long_copies_take_any_alignment(
            stores in prop::sample::select(&[Stores::Cached, Stores::Streaming]),
            (from, to) in (0..70usize, 0..70usize),
            len in prop_oneof![4000..4300usize, 32_700..32_900usize],
        ) {
            let source: Vec<u8> = (0..len + 140).map(|i| (i % 251) as u8 + 1).collect();
            let (mut copy, mut expected) = (vec![0; len + 140], vec![0; len + 140]);
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
            // SAFETY: both ranges were just indexed.
            unsafe { stores.copy(source[from..].as_ptr(), copy[to..].as_mut_ptr(), len) };
            prop_assert_eq!(copy, expected);
        }
    }

    #[test]
    fn a_subarray_of_whole_rows_is_contiguous() {
        let rows = Layout::bytes(8).repeat(16, 8).repeat(4, 128).at(256);
        let block = Block::of(ptr::null_mut(), 1, &Element::new(rows, 4096));
        assert_eq!((block.as_contiguous().map(<*mut u8>::addr), block.len()), (Some(256), 512));
    }

    #[test]
    fn a_permutation_is_not_contiguous() {
        let swapped = Layout::concat([Layout::bytes(4).at(4), Layout::bytes(4)]);
        assert_eq!(swapped.runs(), [(4, 4), (0, 4)]);
        assert!(Block::of(ptr::null_mut(), 1, &Element::new(swapped, 8)).as_contiguous().is_none());
    }
}
