//! A call that is made many times on the same memory.

use std::sync::Arc;

use sidestep_transport::Access;

use crate::args::{CollArgs, Placement, StoredArgs};
use crate::memory::Registration;

/// Arguments that outlast their lists, with their memory's registrations.
#[derive(Clone)]
pub struct Persistent {
    pub(crate) args: StoredArgs,
    pub(crate) registrations: Vec<Arc<Registration>>,
}

impl Persistent {
    /// # Safety
    /// The blocks must stay mapped until it is dropped, and it must serve one team, of `size` ranks.
    pub(crate) unsafe fn new(args: &CollArgs<'_>, size: usize) -> Self {
        let (sent, received): (Vec<_>, Vec<_>) = (0..size).map(|peer| args.pair(peer)).unzip();
        // SAFETY: the caller's promise, and no other call sees what lies between the blocks.
        let registrations = unsafe {
            [
                Registration::of_blocks(&received, Access::ReadWrite),
                Registration::of_blocks(&sent, Access::Read),
            ]
        };
        let registrations =
            registrations.into_iter().flatten().filter(|_| args.placement() == Placement::Separate);
        Self { args: StoredArgs::new(args), registrations: registrations.map(Arc::new).collect() }
    }
}
