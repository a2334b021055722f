//! Reads and writes what C's pointers point to.
//!
//! Each unsafe function needs its pointer to be null, or valid for its type.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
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
pub(crate) unsafe fn borrow<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.map_or_else(|| null(name), Ok)
}

#[inline]
pub(crate) unsafe fn borrow_mut<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.map_or_else(|| null(name), Ok)
}

/// A place for a result.
pub(crate) unsafe fn output<'a, T>(name: &str, place: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { borrow_mut(name, place.cast()) }
}

/// A place for a new pointer, which is null unless the call succeeds.
pub(crate) unsafe fn cleared<'a, T>(name: &str, place: *mut *mut T) -> Result<&'a mut *mut T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { output(name, place) }?.write(ptr::null_mut()))
}

pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Takes back what [`into_handle`] made.
pub(crate) unsafe fn from_handle<T>(handle: *mut T) -> Option<Box<T>> {
    // SAFETY: the caller's promise.
    (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) })
}

pub(crate) unsafe fn bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = unsafe { bytes(text) }.map(str::from_utf8).transpose();
    text.or_else(|_| invalid(format!("`{name}` is not UTF-8")))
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
    // SAFETY: the caller's promise, and the struct has as many bytes as it says.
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
    // SAFETY: the caller's promise, and that of `Growable`.
    unsafe { if given.is_null() { Ok(std::mem::zeroed()) } else { read(name, given) } }
}

/// Fills the caller's struct, but for its size. Fields that this release lacks become zero.
pub(crate) unsafe fn write<T: Growable>(name: &str, place: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise, and the struct has as many bytes as it says.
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
    // SAFETY: the caller's promise.
    let size = *unsafe { borrow(name, given.cast::<usize>()) }?;
    if !(T::FIRST_SIZE..=LARGEST_STRUCT).contains(&size) {
        return invalid(format!("`{name}->struct_size` is {size}; set it to the struct's sizeof"));
    }
    Ok(size)
}

#[cold]
fn null<T>(name: &str) -> Result<T> {
    invalid(format!("`{name}` is null"))
}
