//! The buffers that a request can own.

use std::ops::DerefMut;

use bytemuck::Pod;

use super::check::Slice;
use crate::Buffer;

/// A [`Vec`] or a [`Buffer`]: values that stay where they are when their owner moves.
///
/// A request owns its buffers, as a borrow could be ended by [`forget`](std::mem::forget) while a
/// peer still writes.
pub trait OwnedSlice<T: Pod>: DerefMut<Target = [T]> + Send + 'static + sealed::Start<T> {}

impl<T: Pod + Send> OwnedSlice<T> for Vec<T> {}
impl<T: Pod + Send> OwnedSlice<T> for Buffer<T> {}

pub(super) fn slice<T: Pod>(values: &mut impl OwnedSlice<T>) -> Slice {
    Slice::new(values.first_value(), values.len())
}

mod sealed {
    use super::{Buffer, Pod};

    pub trait Start<T> {
        /// The first value, by a pointer that later borrows of the slice leave valid.
        fn first_value(&mut self) -> *mut T;
    }

    impl<T> Start<T> for Vec<T> {
        fn first_value(&mut self) -> *mut T {
            self.as_mut_ptr()
        }
    }

    impl<T: Pod> Start<T> for Buffer<T> {
        fn first_value(&mut self) -> *mut T {
            self.start()
        }
    }
}
