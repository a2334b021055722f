//! An adapter's queue pairs, which all the processes of its machine draw on.

use std::ptr::NonNull;
use std::sync::Arc;
use std::{env, io};

use rustix::mm::ProtFlags;
use rustix::param::page_size;

use super::domain::{Domain, Region, pinning};
use crate::mapped::Mapped;
use crate::{Access, Capacity, Error};

/// Where launchers put the number of a job's processes on a node, the more specific first.
const LOCAL_SIZE_VARIABLES: [&str; 6] = [
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
];

pub(super) fn of(domain: &Domain) -> Option<Capacity> {
    let read = |name| largest_count(&env::var(name).ok()?);
    Some(Capacity {
        max_qp: domain.device.attributes().ok()?.max_qp.try_into().ok()?,
        local_size: LOCAL_SIZE_VARIABLES.into_iter().find_map(read).unwrap_or(0),
    })
}

/// Slurm lists every node, as in "128(x8),64".
fn largest_count(list: &str) -> Option<usize> {
    list.split(',').filter_map(|item| item.split('(').next()?.trim().parse().ok()).max()
}

/// Why a queue pair that pins about `bytes` could not be made. ENOMEM may mean either limit, so the
/// one on pinned memory is blamed only if that much cannot be pinned.
pub(super) fn refusal(domain: &Arc<Domain>, bytes: usize, cause: io::Error) -> Error {
    let is_enomem = cause.raw_os_error() == Some(libc::ENOMEM);
    // A provider rounds up, and adds a page for doorbells.
    match of(domain).filter(|_| is_enomem && can_pin(domain, bytes + 2 * page_size())) {
        Some(Capacity { max_qp, .. }) => Error::Unavailable(format!(
            "the adapter has no room for another queue pair: all the processes of this machine \
             share its {max_qp} (max_qp), and `rdma resource` shows how many are in use"
        )),
        None => pinning("create a reliable-connected queue pair", bytes)(cause),
    }
}

fn can_pin(domain: &Arc<Domain>, len: usize) -> bool {
    let Ok(pages) = Mapped::private(len, ProtFlags::READ | ProtFlags::WRITE) else { return false };
    let start = NonNull::new(pages.as_ptr()).expect("the kernel maps nothing at address 0");
    // SAFETY: nobody gets the key, and the region is dropped before the pages.
    unsafe { Region::new(domain, start, len, Access::ReadWrite) }.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_gives_one_count_or_a_list() {
        let counts = ["128", "4(x2),128(x8),64", ""].map(largest_count);
        assert_eq!(counts, [Some(128), Some(128), None]);
    }
}
