//! The system's UCX: its version, its errors and its descriptions.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::{io, mem, ptr};

use sidestep_ucx_sys::{Api, LIBRARY, UCP_API_MAJOR, UCP_API_MINOR, UCS_OK, ucs_status_t};

use super::loading;
use crate::{Error, Result};

/// The loaded library. It is never unloaded: the host MPI may share it, and it runs a thread.
pub(super) struct Library {
    pub(super) api: Api,
    /// The `x` of version 1.x.
    pub(super) minor: u32,
}

impl Library {
    pub(super) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let api = loading::load().map_err(|cause| {
            Error::Unavailable(format!(
                "cannot load UCX {UCP_API_MAJOR}.{UCP_API_MINOR} or later ({cause}); install it \
                 (Debian: libucx0), or add its folder to LD_LIBRARY_PATH"
            ))
        })?;

        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: it writes three integers.
        unsafe { (api.ucp_get_version)(&mut major, &mut minor, &mut release) };
        if major != UCP_API_MAJOR || minor < UCP_API_MINOR {
            mem::forget(api);
            return Err(Error::Unavailable(format!(
                "{LIBRARY} is UCX {major}.{minor}, but Sidestep needs \
                 {UCP_API_MAJOR}.{UCP_API_MINOR} or later; put a newer one in LD_LIBRARY_PATH"
            )));
        }
        Ok(Self { api, minor })
    }

    pub(super) fn version(&self) -> String {
        // SAFETY: it returns a static C string.
        unsafe { CStr::from_ptr((self.api.ucp_get_version_string)()) }
            .to_string_lossy()
            .into_owned()
    }

    pub(super) fn explain(&self, status: ucs_status_t) -> String {
        // SAFETY: it returns a static C string for any status.
        unsafe { CStr::from_ptr((self.api.ucs_status_string)(status)) }
            .to_string_lossy()
            .into_owned()
    }

    /// An error that names `operation`, unless `status` is success.
    pub(super) fn ensure(&self, status: ucs_status_t, operation: &'static str) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        Err(Error::during(operation)(io::Error::other(self.explain(status))))
    }
}

/// What `print` writes to a C stream.
pub(super) fn printed(print: impl FnOnce(*mut libc::FILE)) -> Result<String> {
    let (mut text, mut len) = (ptr::null_mut(), 0);
    // SAFETY: both variables outlive the stream.
    let stream = unsafe { libc::open_memstream(&mut text, &mut len) };
    if stream.is_null() {
        return Err(Error::during("read UCX's description")(io::Error::last_os_error()));
    }
    print(stream);
    // SAFETY: closing the stream leaves in `text` either null or a C string that is ours to free.
    unsafe {
        libc::fclose(stream);
        let copy = (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        libc::free(text.cast());
        Ok(copy.unwrap_or_default())
    }
}
