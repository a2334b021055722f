//! Level 0: the program's digest is pinned, and on the allowlist.

use std::fs::File;
use std::path::Path;

use crate::{Digest, Fault, InputError, input};

pub(crate) fn digest_of(program: &Path) -> Result<Digest, String> {
    File::open(program).and_then(Digest::of_stream).map_err(|cause| cause.to_string())
}

/// The digest that the program must have on every node.
pub(crate) fn pin(
    program: &Path,
    pinned: Option<Digest>,
    allowlist: &Path,
) -> Result<Digest, Fault> {
    let mismatch = |reason| Fault::new("image_digest_mismatch", reason);
    let digest = digest_of(program).map_err(|cause| mismatch(format!("{program:?}: {cause}")))?;
    if let Some(pinned) = pinned.filter(|pinned| *pinned != digest) {
        return Err(mismatch(format!("{program:?} is {digest}, and the spec pins {pinned}")));
    }
    let not_allowed = |reason| Fault::new("image_not_allowed", reason);
    if !read(allowlist).map_err(|cause| not_allowed(cause.to_string()))?.contains(&digest) {
        return Err(not_allowed(format!(
            "{program:?} is not on the allowlist; to allow it, add the line {digest} to {allowlist:?}"
        )));
    }
    Ok(digest)
}

/// Each line starts with a digest, as those of `sha256sum` do. An absent file allows nothing.
fn read(allowlist: &Path) -> Result<Vec<Digest>, InputError> {
    let text = if allowlist.exists() { input::read_text(allowlist)? } else { String::new() };
    let mut digests = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let uncommented = line.split('#').next().unwrap_or_default();
        if let Some(word) = uncommented.split_whitespace().next() {
            // `sha256sum` starts a line with a backslash if it escaped the file's name.
            digests.push(Digest::parse(word.trim_start_matches('\\')).ok_or_else(|| {
                InputError::new(allowlist, format!("line {number} does not start with a SHA-256"))
            })?);
        }
    }
    Ok(digests)
}
