//! Text as people save and paste it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::units::Bytes;

/// A whole file. More than `limit` bytes are an error of the kind [`ErrorKind::FileTooLarge`].
pub fn read(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if crate::open(path)?.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        let problem = format!("it is longer than the limit of {}", Bytes(limit));
        return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
    }
    Ok(bytes)
}

/// UTF-8, unless a byte-order mark says otherwise. Bad bytes become U+FFFD, and lines end in `\n`.
pub fn decode(bytes: &[u8]) -> String {
    with_line_feeds(&UTF_8.decode(bytes).0)
}

/// Like [`decode`] for any encoding, but `None` if there is a bad byte or a NUL.
pub fn decode_strictly(bytes: &[u8], encoding: &'static Encoding) -> Option<String> {
    let (text, _, is_malformed) = encoding.decode(bytes);
    (!is_malformed && !text.contains('\0')).then(|| with_line_feeds(&text))
}

/// Converting a file twice leaves CR CR LF.
fn with_line_feeds(text: &str) -> String {
    text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
}

/// Joining files leaves byte-order marks inside, and web pages leave zero-width spaces.
pub const INVISIBLE: [char; 2] = ['\u{feff}', '\u{200b}'];

/// Without spaces, visible or not, at its ends.
pub fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || INVISIBLE.contains(&c))
}

/// Drops the spaces, line ends and quotes that job scripts and `--env-file` leave around a value.
pub fn unquoted(value: &OsStr) -> &OsStr {
    let mut bytes = value.as_bytes().trim_ascii();
    while let [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] = bytes {
        bytes = inner.trim_ascii();
    }
    OsStr::from_bytes(bytes)
}
