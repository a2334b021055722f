//! Names for peers, and for the connections to them.

use crate::Result;

/// Names one owner of transports, uniquely across all machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId(pub u128);

impl ProcessId {
    /// A name that nothing else has.
    pub fn fresh() -> Result<Self> {
        crate::os::random().map(Self)
    }
}

/// Names a connection within its transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub id: LinkId,
    pub medium: Medium,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// The machine's own memory.
    Memory,
    /// An RDMA adapter, or another fabric that bypasses the kernel.
    Fabric,
    Tcp,
}
