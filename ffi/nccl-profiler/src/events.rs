//! NCCL's events and their handles.
//!
//! A collective or a send is an odd number, as it is named as a parent long after its stop. Every
//! other event is a box that only NCCL's proxy thread uses, and that its stop frees.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, LazyLock};

use sidestep_telemetry::abi::{Descriptor, Handle, kind, state};
use sidestep_telemetry::{Function, Mark, Shape, Side, Time};

use crate::operations::{Id, Operations};

const ALGORITHMS: [&str; 7] =
    ["tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat"];
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "SIMPLE"];

static PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);

pub(crate) enum Event {
    Child(Child),
    Step { parent: *mut Event, bytes: u64, posted: Option<Time> },
}

/// A proxy operation, or a kernel's work on one channel.
pub(crate) struct Child {
    operations: Arc<Operations>,
    parent: Id,
    start: Time,
    /// `None` for a kernel.
    link: Option<(u32, Side)>,
    bytes: u64,
    marks: Vec<Mark>,
    /// The number and handle of its latest step, while that is open.
    newest_step: Option<(c_int, Handle)>,
}

/// `None` declines the event.
///
/// # Safety
/// The descriptor's payload fits its kind. The context and the parent are null or this library's
/// own and still open, unless the event is another process's proxy operation.
pub(crate) unsafe fn start<Kind: Copy + Into<u64>, Group: Copy>(
    context: *const Arc<Operations>,
    Descriptor { kind, parent, payload, .. }: &Descriptor<Kind, Group>,
) -> Option<Handle> {
    let kind = i32::try_from((*kind).into()).ok()?;
    // SAFETY: the kind says which payload is there. Under PXN the context and the parent of a
    // proxy operation are another process's, so neither is followed before that is ruled out.
    unsafe {
        let event = match kind {
            kind::COLL => {
                let (coll, operations) = (&payload.coll, context.as_ref()?);
                let shape = Shape::Collective {
                    sequence: coll.seq_number,
                    algorithm: one_of(&ALGORITHMS, text(coll.algo)),
                    protocol: one_of(&PROTOCOLS, text(coll.proto)),
                    channels: coll.n_channels,
                };
                let bytes = coll.count.saturating_mul(size_of_type(text(coll.datatype)));
                let function = Function::named(text(coll.func));
                return Some(handle_of(operations.enqueue(
                    function,
                    shape,
                    bytes,
                    coll.n_channels,
                )));
            }
            kind::P2P => {
                let (p2p, operations) = (&payload.p2p, context.as_ref()?);
                let shape = Shape::PointToPoint { peer: p2p.peer as u32 };
                let bytes = p2p.count.saturating_mul(size_of_type(text(p2p.datatype)));
                let function = Function::named(text(p2p.func));
                return Some(handle_of(operations.enqueue(function, shape, bytes, p2p.n_channels)));
            }
            kind::PROXY_OP if payload.proxy_op.pid as u32 == *PROCESS => {
                let side = if payload.proxy_op.is_send != 0 { Side::Send } else { Side::Recv };
                start_child(context.as_ref()?, *parent, Some((payload.proxy_op.peer as u32, side)))?
            }
            kind::KERNEL_CH => start_child(context.as_ref()?, *parent, None)?,
            kind::PROXY_STEP => return start_step(*parent, payload.proxy_step),
            _ => return None,
        };
        Some(Box::into_raw(Box::new(event)).cast())
    }
}

fn start_child(
    operations: &Arc<Operations>,
    parent: Handle,
    link: Option<(u32, Side)>,
) -> Option<Event> {
    let (parent, operations) = (id_of(parent)?, operations.clone());
    let start = Time::now();
    operations.child_started(parent);
    let (marks, newest_step) = Default::default();
    Some(Event::Child(Child { operations, parent, start, link, bytes: 0, marks, newest_step }))
}

/// Until it can post a receive, NCCL starts that step at each turn of its proxy. It stops it once.
///
/// # Safety
/// `parent` is an open event, or null.
unsafe fn start_step(parent: Handle, number: c_int) -> Option<Handle> {
    // SAFETY: the parent is open, and a step starts on the proxy thread, which alone uses it.
    let Event::Child(child) = (unsafe { boxed(parent) })? else { return None };
    child.newest_step.take_if(|(newest, _)| *newest != number);
    let step = || Box::new(Event::Step { parent: parent.cast(), bytes: 0, posted: None });
    Some(child.newest_step.get_or_insert_with(|| (number, Box::into_raw(step()).cast())).1)
}

pub(crate) fn record(event: Option<&mut Event>, state: i32, size: Option<u64>) {
    let Some(Event::Step { bytes, posted, .. }) = event else { return };
    if matches!(state, state::SEND_WAIT | state::RECV_WAIT) {
        *posted = Some(Time::now());
    }
    if matches!(state, state::SEND_WAIT | state::RECV_FLUSH_WAIT) {
        *bytes = size.unwrap_or(0);
    }
}

/// # Safety
/// `handle` is an open event, or null. A proxy operation outlives its steps.
pub(crate) unsafe fn stop(handle: Handle) {
    // SAFETY: an open event came from `Box::into_raw`, and its stop is its last use.
    let Some(event) = (unsafe { boxed(handle).map(|event| Box::from_raw(event)) }) else { return };
    let end = Time::now();
    match *event {
        Event::Step { parent, bytes, posted } => {
            // SAFETY: the parent is a proxy operation, which outlives its steps.
            let Event::Child(child) = (unsafe { &mut *parent }) else { return };
            child.newest_step.take_if(|(_, newest)| *newest == handle);
            if let Some(((peer, side), start)) = child.link.zip(posted) {
                child.bytes += bytes;
                if side == Side::Send || child.operations.wants_timeline() {
                    child.marks.push(Mark::Step {
                        peer,
                        side,
                        is_round_trip: false,
                        bytes,
                        start,
                        end,
                    });
                }
            }
        }
        Event::Child(Child { operations, parent, start, link, bytes, mut marks, .. }) => {
            if let Some((peer, side)) = link.filter(|_| operations.wants_timeline()) {
                marks.push(Mark::Transfer { peer, side, bytes, start, end });
            }
            operations.child_ended(parent, link.is_none(), start..end, marks);
        }
    }
}

fn handle_of(id: Id) -> Handle {
    std::ptr::without_provenance_mut(id << 1 | 1)
}

fn id_of(handle: Handle) -> Option<Id> {
    (handle.addr() & 1 == 1).then_some(handle.addr() >> 1)
}

/// # Safety
/// `handle` is an open event that no other thread uses, a collective, a send, or null.
pub(crate) unsafe fn boxed<'a>(handle: Handle) -> Option<&'a mut Event> {
    // SAFETY: every even handle but null is a box that has not been freed.
    if id_of(handle).is_some() { None } else { unsafe { handle.cast::<Event>().as_mut() } }
}

/// # Safety
/// `string` is null, or a C string that lasts for `'a`.
unsafe fn text<'a>(string: *const c_char) -> &'a str {
    // SAFETY: it is not null, so it is a C string.
    if string.is_null() { "" } else { unsafe { CStr::from_ptr(string) }.to_str().unwrap_or("") }
}

fn one_of(names: &[&'static str], given: &str) -> &'static str {
    names.iter().find(|name| name.eq_ignore_ascii_case(given)).unwrap_or(&"unknown")
}

/// NCCL has no name for `ncclUint8`, so an unknown type is one byte long.
fn size_of_type(datatype: &str) -> u64 {
    let sizes = [("16", 2), ("32", 4), ("64", 8)];
    sizes.iter().find(|(bits, _)| datatype.ends_with(bits)).map_or(1, |&(_, bytes)| bytes)
}
