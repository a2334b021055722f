//! Takes the place of `host.rs` in a build without MPI, where no job has a host to time.

use crate::failure::Failure;
use crate::pattern::Shape;

pub(crate) enum HostCall {}

impl HostCall {
    pub(crate) fn new(_: &Shape) -> Self {
        unreachable!("only a job under MPI has a host")
    }

    pub(crate) fn call(&self, _: &[u8], _: &mut [u8]) -> Result<(), Failure> {
        match *self {}
    }
}
