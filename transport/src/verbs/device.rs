//! RDMA devices: listing, opening and querying them.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::ptr::NonNull;

use sidestep_util::ForkCheck;

use super::sys::{self, Api};
use crate::os::copies_pinned_pages_on_fork;

/// For the calls that return 0 or the value of errno.
pub(super) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        // Some providers return -1 and set errno.
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code)),
    }
}

/// For the calls that return null and set errno.
pub(super) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<_> = field.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&c| c != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The devices of this machine.
pub(super) struct DeviceList {
    api: &'static Api,
    list: NonNull<*mut sys::ibv_device>,
    len: usize,
}

/// A device that is not open.
#[derive(Clone)]
pub(super) struct Listed<'list> {
    list: &'list DeviceList,
    raw: *mut sys::ibv_device,
    pub name: String,
    pub sysfs: PathBuf,
    /// InfiniBand or RoCE. The others lack reliable connections, or, like iWARP, make them only
    /// through a connection manager.
    pub has_ib_transport: bool,
}

impl DeviceList {
    pub(super) fn new(api: &'static Api) -> io::Result<Self> {
        let mut len = 0;
        // SAFETY: `len` is writable.
        let list = created(unsafe { (api.ibv_get_device_list)(&mut len) })?;
        Ok(Self { api, list, len: len.try_into().unwrap_or(0) })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        (0..self.len).map(|index| {
            // SAFETY: the list holds `len` devices, which live as long as it does.
            let (raw, device) =
                unsafe { (self.list.add(index).read(), &**self.list.add(index).as_ptr()) };
            Listed {
                list: self,
                raw,
                name: text(&device.name),
                sysfs: text(&device.ibdev_path).into(),
                has_ib_transport: device.transport_type == sys::IBV_TRANSPORT_IB,
            }
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: no `Listed` is left, and devices that were opened stay valid.
        unsafe { (self.api.ibv_free_device_list)(self.list.as_ptr()) }
    }
}

impl Listed<'_> {
    pub(super) fn open(&self) -> io::Result<Device> {
        let api = self.list.api;
        // SAFETY: the list, and so the device, is alive.
        let context = created(unsafe { (api.ibv_open_device)(self.raw) })?;
        let device = Device { api, context, fork: ForkCheck::new() };
        // SAFETY: the context is open, and owns this descriptor.
        let events = unsafe { BorrowedFd::borrow_raw((*context.as_ptr()).async_fd) };
        rustix::io::ioctl_fionbio(events, true)?;
        Ok(device)
    }
}

/// What a device reports beside completions.
pub(super) enum Event {
    /// No completion may ever come again.
    Fatal,
    /// The shared receive queue has fallen below its limit, which is now disarmed.
    FewReceives,
    /// The queue pair of this number has failed, and every receive that it took has completed.
    Drained(u32),
    /// The failure of one queue pair or port needs no event: it shows in completions.
    Other,
}

/// An open device.
pub(super) struct Device {
    pub api: &'static Api,
    pub context: NonNull<sys::ibv_context>,
    fork: ForkCheck,
}

impl Device {
    /// False in a forked child, which shares the parent's objects and must not destroy them.
    pub(super) fn is_ours(&self) -> bool {
        !self.fork.is_child()
    }

    pub(super) fn attributes(&self) -> io::Result<sys::ibv_device_attr> {
        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and the result is writable.
        status(unsafe { (self.api.ibv_query_device)(self.context.as_ptr(), &mut attributes) })?;
        Ok(attributes)
    }

    pub(super) fn port(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        let mut attributes = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the result is writable.
        status(unsafe { (self.api.ibv_query_port)(self.context.as_ptr(), port, &mut attributes) })?;
        Ok(attributes)
    }

    /// The entry of the port's GID table, unless it is empty.
    pub(super) fn gid(&self, port: u8, index: u8) -> Option<Ipv6Addr> {
        let mut gid = 0;
        // SAFETY: the context is open, and the result has a GID's size and alignment.
        let code = unsafe {
            (self.api.ibv_query_gid)(self.context.as_ptr(), port, index.into(), &mut gid)
        };
        let gid = u128::from_be(gid);
        // An unused InfiniBand entry keeps the subnet prefix, with an interface ID of 0.
        (code == 0 && gid != 0 && gid != 0xfe80 << 112).then(|| gid.into())
    }

    pub(super) fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the result is writable.
        let code = unsafe {
            (self.api.ibv_query_pkey)(self.context.as_ptr(), port, index.into(), &mut key)
        };
        (code == 0).then(|| u16::from_be(key))
    }

    /// Readable while an event waits.
    pub(super) fn event_descriptor(&self) -> c_int {
        // SAFETY: the context is open.
        unsafe { (*self.context.as_ptr()).async_fd }
    }

    pub(super) fn next_event(&self) -> Option<Event> {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open, and its event descriptor does not block.
        if unsafe { (self.api.ibv_get_async_event)(self.context.as_ptr(), &mut raw) } != 0 {
            return None;
        }
        let event = match raw.event_type {
            sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR => {
                Event::Fatal
            }
            sys::IBV_EVENT_SRQ_LIMIT_REACHED => Event::FewReceives,
            // SAFETY: destroying a queue pair waits until its events have been acknowledged.
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => Event::Drained(unsafe { (*raw.element).qp_num }),
            _ => Event::Other,
        };
        // SAFETY: the event was just read, and is acknowledged once.
        unsafe { (self.api.ibv_ack_async_event)(&mut raw) };
        Some(event)
    }

    /// The library's words for a completion's status.
    pub(super) fn explain(&self, status: u32) -> String {
        // SAFETY: every status gives a static string.
        unsafe { CStr::from_ptr((self.api.ibv_wc_status_str)(status)) }
            .to_string_lossy()
            .into_owned()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: everything made on the context kept this value alive, and so is gone.
            unsafe { (self.api.ibv_close_device)(self.context.as_ptr()) };
        }
    }
}

/// Keeps a fork from parting this process from its pinned pages.
///
/// Since Linux 5.12 the child gets a copy of them. Before that the only protection is to leave
/// them out of the child, which then cannot read them, so it is asked for only where needed.
pub(super) fn prepare_for_fork(api: &Api) {
    // SAFETY: neither call has a precondition. The second is refused if the host MPI has
    // registered memory already, and then the host's choice stands.
    unsafe {
        if !copies_pinned_pages_on_fork()
            && api.ibv_is_fork_initialized.is_none_or(|ask| ask() != sys::IBV_FORK_UNNEEDED)
        {
            (api.ibv_fork_init)();
        }
    }
}
