//! Reads and writes what C's pointers point to.
//!
//! Each unsafe function needs its pointer to be null, or valid for its type.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::{ptr, slice};

use sidestep::Result;

use crate::status::invalid;

/// A larger `struct_size` was never set.
const LARGEST_STRUCT: usize = 1024;

/// A struct that starts with its size, and that later releases may extend.
///
/// # Safety
/// It starts with a `usize`, has no padding, and zeroes are a value of it.
pub(crate) unsafe trait Growable: Copy {
    /// Its size in the first release that had it. This never changes.
    const FIRST_SIZE: usize;
}

#[inline]
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.map_or_else(|| null(name), Ok)
}

/// A place for a new pointer, which is null unless the call succeeds.
pub(crate) fn cleared<'a, T>(
    name: &str,
    place: Option<&'a mut MaybeUninit<*mut T>>,
) -> Result<&'a mut *mut T> {
    Ok(required(name, place)?.write(ptr::null_mut()))
}

pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

pub(crate) unsafe fn bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: a C string that is not null ends in a NUL.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

pub(crate) fn text<'a>(name: &str, bytes: Option<&'a [u8]>) -> Result<Option<&'a str>> {
    bytes.map(str::from_utf8).transpose().or_else(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// The addresses of `count` elements, from element `offset` of `base` on.
#[inline(always)]
pub(crate) fn span(
    name: &str,
    base: *const c_void,
    offset: usize,
    count: usize,
    element_size: usize,
) -> Result<Range<usize>> {
    let bytes = offset.saturating_add(count).saturating_mul(element_size);
    match base.expose_provenance().checked_add(bytes).filter(|_| bytes <= isize::MAX as usize) {
        _ if count == 0 => Ok(0..0),
        _ if base.is_null() => null(name),
        Some(end) => Ok(end - count * element_size..end),
        None => invalid(format!(
            "in `{name}`, {count} elements from element {offset} on lie beyond any memory"
        )),
    }
}

pub(crate) fn natural(name: &str, number: c_int) -> Result<usize> {
    number.try_into().or_else(|_| invalid(format!("`{name}` is {number}, which is negative")))
}

pub(crate) fn check_flags(flags: u32, known: u32) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        unknown => invalid(format!("`flags` has the unknown bits {unknown:#x}")),
    }
}

/// Fields that the caller's release lacks are zero. Those that this one lacks must be zero.
#[inline]
pub(crate) unsafe fn read<T: Growable>(name: &str, given: *const T) -> Result<T> {
    // SAFETY: the struct has as many bytes as it declares, and any that it lacks may be zero.
    unsafe {
        let size = declared_size(name, given)?;
        if size == size_of::<T>() {
            return Ok(given.read());
        }
        let bytes = slice::from_raw_parts(given.cast::<u8>(), size);
        let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            let version = env!("CARGO_PKG_VERSION");
            return invalid(format!("`{name}` sets a field that Sidestep {version} does not have"));
        }
        let mut value = MaybeUninit::<T>::zeroed();
        ptr::copy_nonoverlapping(known.as_ptr(), value.as_mut_ptr().cast(), known.len());
        Ok(value.assume_init())
    }
}

/// Like [`read`], but null means all zeroes.
pub(crate) unsafe fn read_or_zero<T: Growable>(name: &str, given: *const T) -> Result<T> {
    // SAFETY: zeroes are a value of a `Growable`, and any other pointer is to one.
    unsafe { if given.is_null() { Ok(std::mem::zeroed()) } else { read(name, given) } }
}

/// Fills the caller's struct, but for its size. Fields that this release lacks become zero.
pub(crate) unsafe fn write<T: Growable>(name: &str, place: *mut T, value: T) -> Result<()> {
    // SAFETY: the struct has as many bytes as it declares, and `value` has no padding.
    unsafe {
        let size = declared_size(name, place)?;
        place.cast::<u8>().write_bytes(0, size);
        let known = size.min(size_of::<T>());
        ptr::copy_nonoverlapping((&raw const value).cast::<u8>(), place.cast(), known);
        place.cast::<usize>().write(size);
    }
    Ok(())
}

#[inline]
unsafe fn declared_size<T: Growable>(name: &str, given: *const T) -> Result<usize> {
    // SAFETY: a `Growable` starts with a `usize`.
    let size = *required(name, unsafe { given.cast::<usize>().as_ref() })?;
    if !(T::FIRST_SIZE..=LARGEST_STRUCT).contains(&size) {
        return invalid(format!("`{name}->struct_size` is {size}; set it to the struct's sizeof"));
    }
    Ok(size)
}

#[cold]
fn null<T>(name: &str) -> Result<T> {
    invalid(format!("`{name}` is null"))
}
