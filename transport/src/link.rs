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

/// A connection to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// Its name in later calls.
    pub id: LinkId,
    /// What carries its bytes.
    pub medium: Medium,
}

/// What carries a link's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// The machine's own memory.
    Memory,
    /// An RDMA adapter, or another fabric that bypasses the kernel.
    Fabric,
    /// The kernel's TCP.
    Tcp,
}
