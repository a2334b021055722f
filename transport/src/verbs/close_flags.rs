//! Words that peers set as they close.
//!
//! To the adapter a closed peer is just a silent one. Without these words, each process that ends
//! after its peers would wait for answers that cannot come.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::ProtFlags;
use rustix::param::page_size;

use super::domain::{Domain, Region};
use super::request::RemoteAddress;
use crate::mapped::Mapped;
use crate::{Access, Error, LinkId, Result};

/// One word for each link, in pages that are pinned as links are made.
#[derive(Default)]
pub(super) struct CloseFlags {
    /// Pages of their own, since before Linux 5.12 a forked child lacks every page that is pinned.
    pages: Vec<(Region, Mapped)>,
}

impl CloseFlags {
    /// Where the link's peer is to write.
    pub(super) fn reserve(&mut self, domain: &Arc<Domain>, link: LinkId) -> Result<RemoteAddress> {
        while self.pages.len() * page_size() <= link.0 * size_of::<u64>() {
            let page = Mapped::private(page_size(), ProtFlags::READ | ProtFlags::WRITE)
                .map_err(Error::during("map a page"))?;
            let start = NonNull::new(page.as_ptr()).expect("the kernel maps nothing at address 0");
            // SAFETY: the page is only read, atomically, and the pair drops the region first.
            let region = unsafe { Region::new(domain, start, page.len, Access::ReadWrite) }?;
            self.pages.push((region, page));
        }
        let (region, flag) = self.flag(link);
        Ok(RemoteAddress { address: flag.as_ptr().addr() as u64, key: region.remote_key })
    }

    pub(super) fn has_closed(&self, link: LinkId) -> bool {
        self.flag(link).1.load(Ordering::Acquire) != 0
    }

    fn flag(&self, link: LinkId) -> (&Region, &AtomicU64) {
        let per_page = page_size() / size_of::<u64>();
        let (region, page) = &self.pages[link.0 / per_page];
        // SAFETY: the word lies in the page, which is aligned and initialised.
        (region, unsafe { &*page.as_ptr::<AtomicU64>().add(link.0 % per_page) })
    }
}
