//! Words that peers set as they close.
//!
//! To the adapter a closed peer is just a silent one. Without these words, each process that ends
//! after its peers would wait for answers that cannot come.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::domain::{Domain, Region};
use super::request::RemoteAddress;
use crate::{Access, Error, LinkId, Result};

/// One word for each link, in pages that are pinned as links are made.
#[derive(Default)]
pub(super) struct CloseFlags {
    pages: Vec<(Region, Page)>,
}

impl CloseFlags {
    /// Where the link's peer is to write.
    pub(super) fn reserve(&mut self, domain: &Arc<Domain>, link: LinkId) -> Result<RemoteAddress> {
        let (page_index, word) = locate(link);
        while self.pages.len() <= page_index {
            let page = Page::new()?;
            // SAFETY: the page is only read, atomically, and the pair drops the region first.
            let region =
                unsafe { Region::new(domain, page.0.cast(), Page::len(), Access::ReadWrite) }?;
            self.pages.push((region, page));
        }
        let (region, page) = &self.pages[page_index];
        Ok(RemoteAddress {
            address: page.words()[word].as_ptr().addr() as u64,
            key: region.remote_key,
        })
    }

    pub(super) fn has_closed(&self, link: LinkId) -> bool {
        let (page_index, word) = locate(link);
        self.pages[page_index].1.words()[word].load(Ordering::Acquire) != 0
    }
}

fn locate(link: LinkId) -> (usize, usize) {
    let words = Page::len() / size_of::<u64>();
    (link.0 / words, link.0 % words)
}

/// A page of its own, since before Linux 5.12 a forked child lacks every page that is pinned.
struct Page(NonNull<AtomicU64>);

// SAFETY: it owns its memory, which holds only atomics.
unsafe impl Send for Page {}

impl Page {
    fn len() -> usize {
        rustix::param::page_size()
    }

    fn new() -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        unsafe { mmap_anonymous(null_mut(), Self::len(), protection, MapFlags::PRIVATE) }
            .and_then(|start| NonNull::new(start.cast()).map(Self).ok_or(rustix::io::Errno::NOMEM))
            .map_err(Error::during("map a page"))
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the page is mapped, aligned and initialised.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), Self::len() / size_of::<u64>()) }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing borrows it.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), Self::len()) };
    }
}
