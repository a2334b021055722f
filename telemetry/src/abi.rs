//! NCCL's profiler interface, versions 4 and 5. Fields have NCCL's names.

use std::ffi::{CStr, c_char, c_int, c_void};

/// What a plugin gave for a communicator or an event. Null means that it declined.
pub type Handle = *mut c_void;
pub type Code = c_int;
pub const SUCCESS: Code = 0;

/// How `libnccl-profiler-sidestep.so` calls itself.
pub const OWN_NAME: &CStr = c"Sidestep";

/// Event types, which are also the bits of the activation mask.
pub mod kind {
    pub const GROUP: i32 = 1;
    pub const COLL: i32 = 2;
    pub const P2P: i32 = 4;
    pub const PROXY_OP: i32 = 8;
    pub const PROXY_STEP: i32 = 16;
    pub const KERNEL_CH: i32 = 64;
    pub const NET_PLUGIN: i32 = 128;
    pub const GROUP_API: i32 = 256;
    pub const COLL_API: i32 = 512;
}

pub mod state {
    pub const SEND_GPU_WAIT: i32 = 8;
    pub const SEND_WAIT: i32 = 9;
    pub const RECV_WAIT: i32 = 10;
    pub const RECV_FLUSH_WAIT: i32 = 11;
    pub const RECV_GPU_WAIT: i32 = 12;
    pub const IN_PROGRESS: i32 = 19;
    pub const SEND_PEER_WAIT: i32 = 20;
    pub const GROUP_START_API_STOP: i32 = 23;
    pub const GROUP_END_API_START: i32 = 24;
}

/// Level, subsystems, file, line, and a `printf` format with its arguments.
pub type Logger = unsafe extern "C" fn(c_int, u64, *const c_char, c_int, *const c_char, ...);

/// Context, mask, name, hash, nodes, ranks, rank, logger.
pub type InitV4 = unsafe extern "C" fn(
    *mut Handle,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    Option<Logger>,
) -> Code;

/// Context, hash, mask, name, nodes, ranks, rank, logger.
pub type InitV5 = unsafe extern "C" fn(
    *mut Handle,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    Option<Logger>,
) -> Code;

/// What a plugin exports as `ncclProfiler_v4` or `ncclProfiler_v5`.
#[repr(C)]
pub struct Table<Init, Descriptor> {
    pub name: *const c_char,
    pub init: Option<Init>,
    pub start_event: Option<unsafe extern "C" fn(Handle, *mut Handle, *mut Descriptor) -> Code>,
    pub stop_event: Option<unsafe extern "C" fn(Handle) -> Code>,
    /// The arguments are a union of 8 bytes. For a step they are its size.
    pub record_event_state: Option<unsafe extern "C" fn(Handle, c_int, *mut u64) -> Code>,
    pub finalize: Option<unsafe extern "C" fn(Handle) -> Code>,
}

// SAFETY: nothing writes to a table, nor to its name.
unsafe impl<Init, Descriptor> Sync for Table<Init, Descriptor> {}

pub type TableV4 = Table<InitV4, DescriptorV4>;
pub type TableV5 = Table<InitV5, DescriptorV5>;
pub type DescriptorV4 = Descriptor<u8, ()>;
pub type DescriptorV5 = Descriptor<u64, Handle>;

/// Version 5 widened the type, and added `parent_group`.
#[repr(C)]
pub struct Descriptor<Kind, Group: Copy> {
    pub kind: Kind,
    pub parent: Handle,
    pub rank: c_int,
    pub payload: Payload<Group>,
}

#[repr(C)]
pub union Payload<Group: Copy> {
    pub coll: Coll<Group>,
    pub p2p: P2p<Group>,
    pub proxy_op: ProxyOp,
    pub proxy_step: c_int,
    pub group_api: GroupApi,
    pub coll_api: CollApi,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Coll<Group> {
    pub seq_number: u64,
    pub func: *const c_char,
    pub send_buff: usize,
    pub recv_buff: usize,
    pub count: u64,
    pub root: c_int,
    pub datatype: *const c_char,
    pub n_channels: u8,
    pub n_warps: u8,
    pub algo: *const c_char,
    pub proto: *const c_char,
    pub parent_group: Group,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct P2p<Group> {
    pub func: *const c_char,
    pub buff: usize,
    pub datatype: *const c_char,
    pub count: u64,
    pub peer: c_int,
    pub n_channels: u8,
    pub parent_group: Group,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProxyOp {
    pub pid: c_int,
    pub channel_id: u8,
    pub peer: c_int,
    pub n_steps: c_int,
    pub chunk_size: c_int,
    pub is_send: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct GroupApi {
    pub graph_captured: bool,
    pub group_depth: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollApi {
    pub func: *const c_char,
    pub count: u64,
    pub datatype: *const c_char,
    pub root: c_int,
    pub stream: usize,
    pub graph_captured: bool,
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The figures are those of NCCL's headers on a 64-bit machine.
    macro_rules! assert_offsets {
        ($type:ty: $($($field:ident).+ = $offset:literal),+) => {
            $(assert_eq!(offset_of!($type, $($field).+), $offset, stringify!($($field).+));)+
        };
    }

    macro_rules! assert_shared_layout {
        ($table:ty, $descriptor:ty) => {
            assert_eq!((size_of::<$table>(), align_of::<$descriptor>()), (48, 8));
            assert_offsets!($table: name = 0, init = 8, start_event = 16, stop_event = 24,
                record_event_state = 32, finalize = 40);
            assert_offsets!($descriptor: kind = 0, parent = 8, rank = 16, payload = 24,
                payload.coll.seq_number = 24, payload.coll.func = 32, payload.coll.send_buff = 40,
                payload.coll.recv_buff = 48, payload.coll.count = 56, payload.coll.root = 64,
                payload.coll.datatype = 72, payload.coll.n_channels = 80, payload.coll.n_warps = 81,
                payload.coll.algo = 88, payload.coll.proto = 96,
                payload.p2p.func = 24, payload.p2p.buff = 32, payload.p2p.datatype = 40,
                payload.p2p.count = 48, payload.p2p.peer = 56, payload.p2p.n_channels = 60,
                payload.proxy_op.pid = 24, payload.proxy_op.channel_id = 28,
                payload.proxy_op.peer = 32, payload.proxy_op.n_steps = 36,
                payload.proxy_op.chunk_size = 40, payload.proxy_op.is_send = 44,
                payload.proxy_step = 24);
        };
    }

    #[test]
    fn version_4_has_nccls_layout() {
        assert_shared_layout!(TableV4, DescriptorV4);
        assert_eq!(size_of::<DescriptorV4>(), 104);
    }

    #[test]
    fn version_5_has_nccls_layout() {
        assert_shared_layout!(TableV5, DescriptorV5);
        assert_eq!(size_of::<DescriptorV5>(), 112);
        assert_offsets!(DescriptorV5: payload.coll.parent_group = 104, payload.p2p.parent_group = 64,
            payload.group_api.graph_captured = 24, payload.group_api.group_depth = 28,
            payload.coll_api.func = 24, payload.coll_api.count = 32, payload.coll_api.datatype = 40,
            payload.coll_api.root = 48, payload.coll_api.stream = 56,
            payload.coll_api.graph_captured = 64);
    }
}
