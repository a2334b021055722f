//! Cuts a GPU, or an equal share of one, into partitions.

use std::ops::Range;
use std::sync::Once;
use std::{fmt, ptr};

use sidestep_util::warn;

use crate::context::{Context, blank_resource, sms_in};
use crate::driver::{cuda, output, sys};
use crate::{Device, Error, Partition, Result};

/// The first driver whose green contexts have streams of their own.
const GREEN_STREAMS_SINCE: i32 = 12_050;

/// The steps in which SMs are handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    /// The driver's own, 8 SMs on Hopper. Kernels keep their large thread-block clusters.
    Clusters,
    /// The finest, usually 2 SMs. Kernels cannot launch large clusters.
    Fine,
}

/// Which part of a GPU to take, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareOptions {
    /// Into how many equal shares the GPU is cut. The default is 1.
    pub shares: usize,
    /// Which of them this is, from 0.
    pub index: usize,
    /// The default is [`Granularity::Clusters`].
    pub granularity: Granularity,
    /// The priority of every stream. Lower is more urgent, and the default is -1.
    pub priority: i32,
    /// Without green contexts, fail instead of warning once and using ordinary streams.
    pub strict: bool,
}

impl Default for ShareOptions {
    fn default() -> Self {
        let granularity = Granularity::Clusters;
        Self { shares: 1, index: 0, granularity, priority: -1, strict: false }
    }
}

/// Two partitions with no SM in common, if the driver has green contexts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The SMs asked for.
    pub communication: Partition,
    /// The rest of the share.
    pub compute: Partition,
}

/// A GPU's SMs, or an equal share of them, to make partitions from.
///
/// Communication takes SMs from the front, so its partitions are nested. Every partition that is
/// asked for is a new one, and does not depend on the share.
pub struct Share {
    device: Device,
    priority: i32,
    /// Equal groups, then perhaps the device's remainder. Empty without green contexts.
    groups: Vec<sys::CUdevResource>,
}

// SAFETY: a resource is plain data.
unsafe impl Send for Share {}
// SAFETY: the driver is given only copies of the resources.
unsafe impl Sync for Share {}

impl Share {
    /// Takes a share of `device`.
    ///
    /// # Errors
    /// If there is no such share, or the options are strict and there are no green contexts.
    pub fn new(device: &Device, options: ShareOptions) -> Result<Self> {
        let ShareOptions { shares, index, granularity, priority, strict } = options;
        let groups = match groups_of(device, granularity) {
            Ok((mut groups, remainder)) => {
                let range = share_of(groups.len(), shares, index)?;
                groups.extend(remainder);
                if shares == 1 { groups } else { groups[range].to_vec() }
            }
            Err(cause) => {
                share_of(device.sm_count() as usize, shares, index)?;
                let error = Error::NoGreenContexts(Box::new(cause));
                if strict {
                    return Err(error);
                }
                static WARNING: Once = Once::new();
                WARNING.call_once(|| warn(format_args!("using ordinary streams, as {error}")));
                Vec::new()
            }
        };
        Ok(Self { device: device.clone(), priority, groups })
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether its partitions are green contexts. If not, each has ordinary streams on every SM.
    pub fn is_green(&self) -> bool {
        !self.groups.is_empty()
    }

    /// The sizes that a communication partition can have, ascending. The last is the whole share.
    pub fn sm_counts(&self) -> Vec<u32> {
        if !self.is_green() {
            return vec![self.device.sm_count()];
        }
        let add = |total: &mut u32, group| {
            *total += sms_in(group);
            Some(*total)
        };
        self.groups.iter().scan(0, add).collect()
    }

    /// A partition of the first `sms` SMs, rounded up to one of [`sm_counts`](Self::sm_counts).
    ///
    /// # Errors
    /// If `sms` is 0 or more than the share has, or the driver fails.
    pub fn communication(&self, sms: u32) -> Result<Partition> {
        self.partition(0..groups_for(&self.sm_counts(), sms)?)
    }

    /// A partition of the SMs that [`communication(sms)`](Self::communication) leaves.
    ///
    /// # Errors
    /// If `sms` is 0 or leaves none, or the driver fails.
    pub fn compute(&self, sms: u32) -> Result<Partition> {
        let mut counts = self.sm_counts();
        if self.is_green() {
            counts.pop();
        }
        self.partition(groups_for(&counts, sms)?..self.groups.len())
    }

    /// Both [`communication`](Self::communication) and [`compute`](Self::compute).
    ///
    /// # Errors
    /// As for [`compute`](Self::compute).
    pub fn split(&self, sms: u32) -> Result<Split> {
        let compute = self.compute(sms)?;
        Ok(Split { communication: self.communication(sms)?, compute })
    }

    fn partition(&self, groups: Range<usize>) -> Result<Partition> {
        if !self.is_green() {
            return Partition::ordinary(&self.device, self.priority);
        }
        let context = Context::green(&self.device, &mut self.groups[groups].to_vec())?;
        Partition::new(context, self.priority)
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Share").field("sm_counts", &self.sm_counts()).finish_non_exhaustive()
    }
}

/// The device's SMs in equal groups, and those that are left over.
fn groups_of(
    device: &Device,
    granularity: Granularity,
) -> Result<(Vec<sys::CUdevResource>, Option<sys::CUdevResource>)> {
    let flags = match granularity {
        Granularity::Clusters => 0,
        Granularity::Fine => {
            sys::CUdevSmResourceSplit_flags::CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING as u32
        }
    };
    let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: `groups` has room for `count` resources, and the other pointers are to locals.
    unsafe {
        if output(|version| cuda!(cuDriverGetVersion(version)))? < GREEN_STREAMS_SINCE {
            return Err(Error::OldDriver { function: "cuGreenCtxStreamCreate" });
        }
        let all = output(|all| cuda!(cuDeviceGetDevResource(device.id(), all, kind)))?;
        let split = |groups, count, rest| {
            cuda!(cuDevSmResourceSplitByCount(groups, count, &raw const all, rest, flags, 2))
        };
        let (mut count, mut rest) = (0, blank_resource());
        split(ptr::null_mut(), &raw mut count, ptr::null_mut())?;
        let mut groups = vec![blank_resource(); count as usize];
        split(groups.as_mut_ptr(), &raw mut count, &raw mut rest)?;
        groups.truncate(count as usize);
        Ok((groups, (sms_in(&rest) > 0).then_some(rest)))
    }
}

/// Which of `groups` groups a share owns.
fn share_of(groups: usize, shares: usize, index: usize) -> Result<Range<usize>> {
    if index >= shares || shares > groups {
        return Err(Error::NoSuchShare { index, shares, most: groups });
    }
    let each = groups / shares;
    Ok(index * each..(index + 1) * each)
}

/// How many groups hold `sms`, given the running totals of their sizes.
fn groups_for(totals: &[u32], sms: u32) -> Result<usize> {
    let most = totals.last().copied().unwrap_or(0);
    if !(1..=most).contains(&sms) {
        return Err(Error::SmCount { requested: sms, most });
    }
    Ok(totals.partition_point(|&total| total < sms) + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_equal_and_disjoint() {
        let shares = [0, 1, 2].map(|index| share_of(16, 3, index).unwrap());
        assert_eq!(shares, [0..5, 5..10, 10..15]);
    }

    #[test]
    fn a_share_that_does_not_exist_is_an_error() {
        for (shares, index) in [(0, 0), (2, 2), (17, 0)] {
            let error = Error::NoSuchShare { index, shares, most: 16 };
            assert_eq!(share_of(16, shares, index), Err(error));
        }
    }

    #[test]
    fn a_request_is_rounded_up() {
        let groups = [1, 8, 10, 16, 17, 20].map(|sms| groups_for(&[8, 16, 20], sms).unwrap());
        assert_eq!(groups, [1, 1, 2, 2, 3, 3]);
        for requested in [0, 21] {
            let error = Error::SmCount { requested, most: 20 };
            assert_eq!(groups_for(&[8, 16, 20], requested), Err(error));
        }
    }
}
