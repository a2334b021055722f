//! This process's mappings, as the kernel lists them.

use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use rustix::param::page_size;

pub(super) struct Mapping {
    pub pages: Range<usize>,
    /// Writable, and with no file behind it, through which its pages could be replaced unseen.
    is_private: bool,
}

/// The whole pages that hold `addresses`.
pub(super) fn pages_of(addresses: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    addresses.start & !mask..addresses.end.saturating_add(mask) & !mask
}

pub(super) fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The mappings that overlap `pages`, in order.
pub(super) fn within(pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let mut found = Vec::new();
    // `/proc/self` lists nothing once the main thread has ended.
    for line in BufReader::new(sidestep_util::open("/proc/thread-self/maps")?).split(b'\n') {
        let mapping = parse(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.pages.start >= pages.end {
            break;
        }
        found.extend(overlap(&mapping.pages, pages).then_some(mapping));
    }
    Ok(found)
}

/// The whole mappings that hold `pages`, which must all be private anonymous memory.
pub(super) fn private(pages: &Range<usize>) -> io::Result<Vec<Range<usize>>> {
    let found = within(pages)?;
    let reach = found.iter().try_fold(pages.start, |reach, it| {
        (it.is_private && it.pages.start <= reach).then_some(it.pages.end)
    });
    if reach < Some(pages.end) {
        return Err(io::Error::other("it is not all private anonymous memory"));
    }
    Ok(found.into_iter().map(|it| it.pages).collect())
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
    Some(Mapping {
        pages: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        is_private: matches!((rights, device, inode), ("rw-p" | "rwxp", "00:00", "0")),
    })
}
