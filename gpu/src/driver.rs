//! Calls into the CUDA driver, without panics.
//!
//! cudarc's own functions panic on a missing library or symbol, and return an enum that a newer
//! driver's codes do not fit. So its types and signatures are used, but the calls are made here.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

pub(crate) use cudarc::driver::sys;
use libloading::Library;

use crate::{Error, Result};

/// Calls a driver function by cudarc's signature for it, and gives a `Result<()>`. Unsafe.
macro_rules! cuda {
    (@infer $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static SYMBOL: $crate::driver::Symbol = $crate::driver::Symbol::new(stringify!($function));
        let signature: unsafe fn($(cuda!(@infer $argument)),*) -> _ = $crate::driver::sys::$function;
        match SYMBOL.resolve(signature) {
            Ok(function) => SYMBOL.check(function($($argument),*)),
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use cuda;

/// One of cudarc's functions.
pub(crate) trait Signature {
    /// The driver's function behind it, with a plain integer for its result.
    type Foreign: Copy;
}

macro_rules! signatures {
    () => {
        impl Signature for unsafe fn() -> sys::CUresult {
            type Foreign = unsafe extern "C" fn() -> u32;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Signature for unsafe fn($first, $($rest),*) -> sys::CUresult {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        signatures!($($rest)*);
    };
}
signatures!(A B C D E F G H I J K);

/// A driver function, looked up on first use.
pub(crate) struct Symbol {
    name: &'static str,
    address: OnceLock<Option<usize>>,
}

impl Symbol {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, address: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn resolve<S: Signature>(&self, _: S) -> Result<S::Foreign> {
        match *self.address.get_or_init(|| find(self.name)) {
            // SAFETY: `Foreign` is a function pointer with the arguments that cudarc declares.
            Some(address) => Ok(unsafe { std::mem::transmute_copy(&address) }),
            None if library().is_some() => Err(Error::OldDriver { function: self.name }),
            None => Err(Error::NoDriver),
        }
    }

    #[inline]
    pub(crate) fn check(&self, code: u32) -> Result<()> {
        match code {
            0 => Ok(()),
            _ => Err(Error::Driver { function: self.name, code, description: describe(code) }),
        }
    }
}

impl Error {
    pub(crate) fn is(&self, result: sys::CUresult) -> bool {
        matches!(self, Self::Driver { code, .. } if *code == result as u32)
    }
}

/// By the name that the CUDA runtime uses. cudarc tries `libcuda.so` first, which may be the
/// toolkit's stub: that knows none of the program's GPU memory, so the CPU would be sent to read it.
fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading the driver runs only its own initialisers, and those of what it needs.
    let load = || unsafe { Library::new(sidestep_util::search::library("libcuda.so.1")) };
    LIBRARY.get_or_init(|| load().ok()).as_ref()
}

fn find(name: &str) -> Option<usize> {
    // SAFETY: the library stays loaded, and only the symbol's address is taken.
    Some(unsafe { library()?.get::<*mut c_void>(name.as_bytes()) }.ok()?.expose_provenance())
}

#[cold]
fn describe(code: u32) -> String {
    type Describe = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
    let mut text = std::ptr::null();
    // SAFETY: that is the function's signature, and it gives a static C string or null.
    unsafe {
        if let Some(address) = find("cuGetErrorString") {
            std::mem::transmute::<usize, Describe>(address)(code, &raw mut text);
        }
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    }
    .to_string_lossy()
    .into_owned()
}

/// Runs a call that fills in one value.
///
/// # Safety
/// All zeros must be a `T`.
pub(crate) unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    // SAFETY: all zeros is a `T`.
    let mut value = unsafe { std::mem::zeroed() };
    call(&raw mut value)?;
    Ok(value)
}

/// One of the driver's opaque pointers.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: only the driver follows the pointer, and it is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the pointer never changes, and the driver locks what is behind it.
unsafe impl<T> Sync for Handle<T> {}
