//! Memory that peers reach directly, or without a registration in each call.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;
use sidestep_transport::Access;

use super::shared::Context;
use crate::args::Block;
use crate::memory::{Pin, Span};
use crate::{Error, Result};

/// The smallest page of any system that Sidestep runs on.
const ALIGNMENT: usize = 4096;

/// A slice that peers can read and write during a call, which saves a copy.
///
/// Made by [`Team::alloc`](crate::Team::alloc). It serves every team of the same context, and may
/// outlive them. A forked child shares it with its parent.
pub struct Buffer<T: Pod> {
    values: NonNull<[T]>,
    context: Context,
}

// SAFETY: it owns its values, as a `Box<[T]>` does. Peers touch them only in a call that holds them.
unsafe impl<T: Pod + Send> Send for Buffer<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Pod + Sync> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    pub(crate) fn zeroed(context: &Context, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT, "a buffer is aligned to a page at most") };
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::InvalidArgument(format!("{len} values are more than any memory holds"))
        })?;
        let values = NonNull::slice_from_raw_parts(context.registry().allocate(bytes)?.cast(), len);
        Ok(Self { values, context: context.clone() })
    }

    pub(crate) fn start(&self) -> *mut T {
        self.values.as_ptr().cast()
    }

    /// Keeps the memory from ever being used again. The context can still close.
    pub(crate) fn leak(self) {
        let leaked = ManuallyDrop::new(self);
        // SAFETY: the field is read once, and never dropped in its place.
        drop(unsafe { std::ptr::read(&leaked.context) });
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is ours, and any bits are a `Pod` value.
        unsafe { self.values.as_ref() }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { self.values.as_mut() }
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: no call borrows the buffer, so no peer touches it.
        unsafe { self.context.registry().release(self.values.as_ptr().cast()) };
    }
}

/// Memory that every call in a context may use without registering it, until this is dropped.
pub struct Registered {
    _pin: Pin,
}

impl Registered {
    /// # Safety
    /// The memory must stay mapped, and writable, until this is dropped.
    pub unsafe fn new(context: &Context, start: NonNull<u8>, len: usize) -> Self {
        let mut span = Span::default();
        span.add(&Block::contiguous(start.as_ptr(), len));
        // SAFETY: all of the span stays mapped for as long as the pin lives.
        Self { _pin: unsafe { context.registry().pin(&[(span, Access::ReadWrite)], true) } }
    }
}
