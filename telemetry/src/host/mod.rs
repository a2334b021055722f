//! Hosts NCCL profiler plugins: each once in the process, with a context for each communicator.

mod events;
mod logger;
mod plugin;
mod session;

pub(crate) use self::events::{Parent, ProxyOp, channels_for};
pub(crate) use self::session::{Session, finish};
