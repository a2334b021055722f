//! The memory that messages may name. It does for them what an adapter's key table does for RDMA.

use std::collections::HashMap;
use std::ptr::{self, NonNull};

use crate::{Access, Result, os};

/// A random number that opens one region, as an RDMA rkey does. Only the peers that were sent its key know it.
pub(super) type Rkey = u64;

/// No region has this one.
pub(super) const NO_RKEY: Rkey = 0;

/// Bytes of this process.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

impl Span {
    pub(super) const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };
}

/// Memory that may be registered.
#[derive(Clone, Copy)]
pub(super) struct Memory(Span, Access);

impl Memory {
    /// # Safety
    /// The bytes must allow `access` until every registration of them has ended.
    pub(super) unsafe fn new(start: NonNull<u8>, len: usize, access: Access) -> Self {
        Self(Span { start: start.as_ptr(), len }, access)
    }

    pub(super) fn parts(self) -> (Span, Access) {
        (self.0, self.1)
    }
}

#[derive(Default)]
pub(super) struct Regions(HashMap<Rkey, Memory>);

impl Regions {
    pub(super) fn add(&mut self, memory: Memory) -> Result<Rkey> {
        loop {
            let rkey = os::random()? as Rkey;
            if rkey != NO_RKEY && !self.0.contains_key(&rkey) {
                self.0.insert(rkey, memory);
                return Ok(rkey);
            }
        }
    }

    pub(super) fn remove(&mut self, rkey: Rkey) {
        self.0.remove(&rkey);
    }

    /// The `len` bytes at `address`, if the rkey opens them all for `access`.
    pub(super) fn find(
        &self,
        rkey: Rkey,
        address: u64,
        len: usize,
        access: Access,
    ) -> Option<Span> {
        if len == 0 {
            return Some(Span::EMPTY);
        }
        let &Memory(whole, allowed) = self.0.get(&rkey)?;
        let offset = usize::try_from(address).ok()?.checked_sub(whole.start.addr())?;
        (offset.checked_add(len)? <= whole.len && (access == Access::Read || access == allowed))
            .then(|| Span { start: whole.start.wrapping_add(offset), len })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn an_rkey_opens_exactly_its_own_bytes(
            offset in prop_oneof![-8..40_i64, any::<i64>()],
            len in prop_oneof![1..40_usize, usize::MAX - 40..],
            [is_writable, writes]: [bool; 2],
        ) {
            let access = |writes| if writes { Access::ReadWrite } else { Access::Read };
            let (mut memory, mut regions) = ([0_u8; 32], Regions::default());
            let start = NonNull::from(&mut memory).cast();
            // SAFETY: the array outlives the table.
            let rkey = regions.add(unsafe { Memory::new(start, 32, access(is_writable)) }).unwrap();
            let address = (start.addr().get() as u64).wrapping_add_signed(offset);
            let find = |regions: &Regions, rkey| {
                let found = regions.find(rkey, address, len, access(writes));
                found.map(|span| (span.start.addr() as u64, span.len))
            };
            let is_inside = offset >= 0 && i128::from(offset) + len as i128 <= 32;
            let opens = is_inside && (is_writable || !writes);
            prop_assert_eq!(find(&regions, rkey), opens.then_some((address, len)));
            prop_assert_eq!(find(&regions, rkey ^ 1), None);
            regions.remove(rkey);
            prop_assert_eq!(find(&regions, rkey), None);
        }
    }
}
