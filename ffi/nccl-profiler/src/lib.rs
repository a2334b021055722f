//! Sidestep's sinks as a profiler plugin for NCCL: `libnccl-profiler-sidestep.so`.
//!
//! `events` reads NCCL's calls. NCCL stops a collective when it is enqueued, so `operations`
//! keeps each one until the proxy thread has seen its children end.

mod events;
mod operations;

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use sidestep::raw::Environment;
use sidestep_telemetry::abi::{
    self, Code, Descriptor, Handle, Logger, Table, TableV4, TableV5, kind,
};
use sidestep_telemetry::{Identity, TimelineFile, open_queue};
use sidestep_util::warn;

use self::operations::Operations;

/// For NCCL 2.27.
#[unsafe(export_name = "ncclProfiler_v4")]
pub static V4: TableV4 = table(init_v4);

/// For NCCL 2.28 and later.
#[unsafe(export_name = "ncclProfiler_v5")]
pub static V5: TableV5 = table(init_v5);

const INTERNAL_ERROR: Code = 3;

static COMMUNICATORS: AtomicUsize = AtomicUsize::new(0);

static TIMELINE: LazyLock<Option<TimelineFile>> = LazyLock::new(|| {
    let Environment { settings, errors, .. } = Environment::read();
    let concerns_us = |variable: &str| matches!(variable, "SIDESTEP_TRACE" | "SIDESTEP_CONFIG");
    errors.iter().filter(|error| concerns_us(error.variable())).for_each(warn);
    Some(TimelineFile { directory: settings.trace()?.into(), world_rank: None, job: String::new() })
});

const fn table<Init, Kind: Copy + Into<u64>, Group: Copy>(
    init: Init,
) -> Table<Init, Descriptor<Kind, Group>> {
    Table {
        name: abi::OWN_NAME.as_ptr(),
        init: Some(init),
        start_event: Some(start_event),
        stop_event: Some(stop_event),
        record_event_state: Some(record_event_state),
        finalize: Some(finalize),
    }
}

/// No panic crosses into NCCL.
fn contain(work: impl FnOnce()) -> Code {
    catch_unwind(AssertUnwindSafe(work)).map_or(INTERNAL_ERROR, |()| abi::SUCCESS)
}

unsafe extern "C" fn init_v4(
    context: *mut Handle,
    mask: *mut c_int,
    name: *const c_char,
    hash: u64,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    logger: Option<Logger>,
) -> Code {
    // SAFETY: the versions differ only in the order of the arguments.
    unsafe { init_v5(context, hash, mask, name, nodes, size, rank, logger) }
}

unsafe extern "C" fn init_v5(
    context: *mut Handle,
    hash: u64,
    mask: *mut c_int,
    _name: *const c_char,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    _logger: Option<Logger>,
) -> Code {
    // Reading the settings is the only floating-point work on NCCL's threads.
    let _spawning = sidestep_util::SpawnGuard::enter();
    contain(|| {
        let [nodes, size, rank] = [nodes, size, rank].map(|number| number as usize);
        let identity = Identity { hash, rank, size, nodes, world_ranks: Vec::new() };
        let (mut operations, mut wanted) = (std::ptr::null_mut(), 0);
        if let Some(queue) = open_queue(identity, TIMELINE.clone()) {
            // Within a node NCCL has no proxy operations, and only the kernels show an end.
            let kernels = if queue.wants_operations() { kind::KERNEL_CH } else { 0 };
            wanted = kind::COLL | kind::P2P | kind::PROXY_OP | kind::PROXY_STEP | kernels;
            operations = Box::into_raw(Box::new(Arc::new(Operations::new(queue))));
            COMMUNICATORS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: NCCL passes a place for the context, and a mask that it reads atomically.
        unsafe {
            context.write(operations.cast());
            AtomicI32::from_ptr(mask).store(wanted, Ordering::Relaxed);
        }
    })
}

unsafe extern "C" fn start_event<Kind: Copy + Into<u64>, Group: Copy>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *mut Descriptor<Kind, Group>,
) -> Code {
    // SAFETY: NCCL passes a place for the handle, a whole descriptor, and what `init` gave.
    contain(|| unsafe {
        handle.write(std::ptr::null_mut());
        handle.write(events::start(context.cast(), &*descriptor).unwrap_or_default());
    })
}

unsafe extern "C" fn stop_event(handle: Handle) -> Code {
    // SAFETY: NCCL stops what `start_event` gave, once.
    contain(|| unsafe { events::stop(handle) })
}

unsafe extern "C" fn record_event_state(handle: Handle, state: c_int, arguments: *mut u64) -> Code {
    // SAFETY: NCCL passes an open event, and arguments that are null or 8 bytes long.
    contain(|| unsafe { events::record(events::boxed(handle), state, arguments.as_ref().copied()) })
}

unsafe extern "C" fn finalize(context: Handle) -> Code {
    if context.is_null() {
        return abi::SUCCESS;
    }
    contain(|| {
        // SAFETY: NCCL finalizes what `init` gave, once.
        unsafe { Box::from_raw(context.cast::<Arc<Operations>>()) }.release_all();
        if COMMUNICATORS.fetch_sub(1, Ordering::AcqRel) == 1 {
            sidestep_telemetry::flush();
        }
    })
}
