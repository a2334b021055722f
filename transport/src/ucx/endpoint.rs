//! A UCP endpoint, and the requests that it returns.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, AtomicU64, Ordering::Relaxed};

use sidestep_ucx_sys::*;

use super::lanes::{Puts, Route};
use super::library::{Library, printed};
use super::messages::{HANDLER_ID, Header, Place};
use super::regions::Span;
use super::worker::Worker;
use crate::{Direction, Error, Result};

/// Work that UCX has not finished. Dropping it does not stop the work.
pub(super) struct Request {
    library: &'static Library,
    handle: NonNull<c_void>,
}

/// A request, nothing if the work is done already, or why it failed.
pub(super) type Started = std::result::Result<Option<Request>, ucs_status_t>;

impl Request {
    fn started(library: &'static Library, returned: ucs_status_ptr_t) -> Started {
        match returned.addr() as isize {
            error if (UCS_ERR_LAST.into()..0).contains(&error) => Err(error as ucs_status_t),
            _ => Ok(NonNull::new(returned).map(|handle| Self { library, handle })),
        }
    }

    /// How it ended, if it has.
    pub(super) fn outcome(&self) -> Option<ucs_status_t> {
        // SAFETY: the request is live until it is dropped.
        let status = unsafe { (self.library.api.ucp_request_check_status)(self.handle.as_ptr()) };
        (status != UCS_INPROGRESS).then_some(status)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: a request may be freed in any state, and links end theirs before the worker.
        unsafe { (self.library.api.ucp_request_free)(self.handle.as_ptr()) };
    }
}

/// A peer's key, unpacked.
pub(super) struct RemoteKey {
    library: &'static Library,
    handle: ucp_rkey_h,
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: no operation uses it any more, and keys are dropped before the worker.
        unsafe { (self.library.api.ucp_rkey_destroy)(self.handle) };
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(super) struct Target {
    /// Null on a link that carries only messages.
    key: ucp_rkey_h,
    pub(super) place: Place,
}

impl Target {
    pub(super) fn new(key: Option<&RemoteKey>, place: Place) -> Self {
        Self { key: key.map_or(ptr::null_mut(), |key| key.handle), place }
    }
}

/// The arguments of a put or a get.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) local: *mut u8,
    /// The registration that holds `local`, or null.
    pub(super) region: ucp_mem_h,
    pub(super) len: usize,
    pub(super) target: Target,
}

/// What UCX holds pointers to. It must outlive the worker.
#[derive(Default)]
struct Cells {
    failure: AtomicI8,
    incoming: AtomicU64,
    header: Cell<Header>,
}

/// Whoever holds one closes it before its worker is dropped.
pub(super) struct Endpoint {
    library: &'static Library,
    /// Null once closed.
    handle: ucp_ep_h,
    cells: Box<Cells>,
}

unsafe extern "C" fn note_failure(cells: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: this is the pointer that `Endpoint::new` gave, and it outlives the endpoint.
    unsafe { &*cells.cast::<Cells>() }.failure.store(status, Relaxed);
}

/// A peer worker's address.
pub(super) struct WorkerAddress(Box<[u8]>);

impl WorkerAddress {
    /// # Safety
    /// The bytes must be a whole address, as UCX reads one without knowing its length.
    pub(super) unsafe fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Endpoint {
    pub(super) fn new(worker: &mut Worker, address: &WorkerAddress) -> Result<Self> {
        let library = worker.library;
        let cells = Box::<Cells>::default();
        let params = ucp_ep_params_t {
            field_mask: u64::from(
                UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                    | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            ),
            address: address.0.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(note_failure),
                arg: ptr::from_ref(&*cells).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the mask names the fields that are set, and a `WorkerAddress` is whole.
        match unsafe { (library.api.ucp_ep_create)(worker.handle, &params, &mut handle) } {
            UCS_OK => Ok(Self { library, handle, cells }),
            status => Err(Error::Unreachable(format!(
                "UCX cannot reach it ({}); UCX_TLS and UCX_NET_DEVICES must allow a transport \
                 that reports failures: rc, dc, ud, tcp, or sm with UCX_MM_ERROR_HANDLING=y",
                library.explain(status)
            ))),
        }
    }

    /// Why UCX has given up on the peer, if it has.
    pub(super) fn failure(&self) -> Option<ucs_status_t> {
        Some(self.cells.failure.load(Relaxed)).filter(|&status| status != UCS_OK)
    }

    fn open_handle(&self) -> std::result::Result<ucp_ep_h, ucs_status_t> {
        match self.failure() {
            Some(status) => Err(status),
            None if self.handle.is_null() => Err(UCS_ERR_NOT_CONNECTED),
            None => Ok(self.handle),
        }
    }

    pub(super) fn route(&self, has_rma: bool) -> Route {
        let description = self.open_handle().ok().and_then(|handle| {
            // SAFETY: the endpoint and the stream are live.
            printed(|stream| unsafe { (self.library.api.ucp_ep_print_info)(handle, stream) }).ok()
        });
        let route = Route::of(&description.unwrap_or_default());
        if has_rma { route } else { Route { puts: Puts::Messages, ..route } }
    }

    /// UCP's key, if puts on this `route` need one.
    ///
    /// # Safety
    /// `packed` must be a whole key of this endpoint's peer, or empty.
    pub(super) unsafe fn unpack(&self, route: &Route, packed: &[u8]) -> Result<Option<RemoteKey>> {
        if route.puts == Puts::Messages {
            return Ok(None);
        } else if packed.is_empty() {
            return Err(Error::Malformed("key"));
        }
        let library = self.library;
        let endpoint = self.open_handle().map_err(|status| self.lost(status))?;
        let mut handle = ptr::null_mut();
        // SAFETY: the endpoint is live, and `packed` is a whole key of its peer's.
        let status = unsafe {
            (library.api.ucp_ep_rkey_unpack)(endpoint, packed.as_ptr().cast(), &mut handle)
        };
        library
            .ensure(status, "open a peer's UCX key")
            .map(|()| Some(RemoteKey { library, handle }))
    }

    /// # Safety
    /// Both ranges, the region and the key must last until the request ends.
    pub(super) unsafe fn transfer(&self, transfer: Transfer) -> Started {
        let Transfer { direction, local, region, len, target } = transfer;
        let (key, address) = (target.key, target.place.address);
        let (api, handle) = (&self.library.api, self.open_handle()?);
        let has_region = if region.is_null() { 0 } else { UCP_OP_ATTR_FIELD_MEMH };
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE | has_region,
            memory_type: UCS_MEMORY_TYPE_HOST,
            memh: region,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, and the ranges, the region and the key outlast the request.
        Request::started(self.library, unsafe {
            match direction {
                Direction::Put => {
                    (api.ucp_put_nbx)(handle, local.cast(), len, address, key, &params)
                }
                Direction::Get => {
                    (api.ucp_get_nbx)(handle, local.cast(), len, address, key, &params)
                }
            }
        })
    }

    /// Gets a word, for the sake of the round trip.
    ///
    /// # Safety
    /// The target and its key must last until the request ends.
    pub(super) unsafe fn probe(&self, target: Target) -> Started {
        let (local, region) = (self.cells.incoming.as_ptr().cast(), ptr::null_mut());
        let word = Transfer { direction: Direction::Get, local, region, len: 8, target };
        // SAFETY: the cell outlives the worker, and nobody reads it.
        unsafe { self.transfer(word) }
    }

    /// # Safety
    /// The data must last until the request ends, and the last message must have ended.
    pub(super) unsafe fn send(&self, header: Header, data: Span) -> Started {
        let handle = self.open_handle()?;
        self.cells.header.set(header);
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS,
            memory_type: UCS_MEMORY_TYPE_HOST,
            flags: UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, the cell outlives it, and the data outlasts the request.
        Request::started(self.library, unsafe {
            (self.library.api.ucp_am_send_nbx)(
                handle,
                HANDLER_ID,
                self.cells.header.as_ptr().cast(),
                size_of::<Header>(),
                data.start.cast(),
                data.len,
                &params,
            )
        })
    }

    pub(super) fn flush(&self) -> Started {
        let (handle, params) = (self.open_handle()?, ucp_request_param_t::default());
        // SAFETY: the endpoint is live.
        Request::started(self.library, unsafe {
            (self.library.api.ucp_ep_flush_nbx)(handle, &params)
        })
    }

    /// Breaks the connection without the peer's help, and cancels what is in flight.
    pub(super) fn close(&mut self) -> Option<Request> {
        let handle = NonNull::new(std::mem::replace(&mut self.handle, ptr::null_mut()))?;
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint was live, and its handle is now forgotten.
        let returned = unsafe { (self.library.api.ucp_ep_close_nbx)(handle.as_ptr(), &params) };
        Request::started(self.library, returned).ok().flatten()
    }

    pub(super) fn lost(&self, status: ucs_status_t) -> Error {
        Error::Lost(format!("UCX lost the connection: {}", self.library.explain(status)))
    }
}
