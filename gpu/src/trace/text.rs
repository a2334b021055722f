//! From a file's bytes to text.

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::TraceProblem;

const ZIP: &[u8] = b"PK\x03\x04";
const OLD_EXCEL: &[u8] = b"\xd0\xcf\x11\xe0";
const DOS_END_OF_FILE: char = '\x1a';

/// The text, with every line ending as `\n`.
pub(super) fn decode(bytes: &[u8]) -> Result<String, TraceProblem> {
    if bytes.starts_with(ZIP) || bytes.starts_with(OLD_EXCEL) {
        return Err(TraceProblem::Workbook);
    }
    // A byte-order mark overrides the guess.
    let (text, _, malformed) = guess(bytes).decode(bytes);
    if malformed || text.contains('\0') {
        return Err(TraceProblem::NotText);
    }
    // Joining files leaves marks in the middle, and converting twice leaves CR CR LF.
    let text = text.trim_end_matches(DOS_END_OF_FILE).replace(['\u{feff}', '\u{200b}'], "");
    Ok(text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"))
}

/// Digits and separators are the same in all 8-bit encodings, so a wrong one can only garble a tag.
fn guess(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ if str::from_utf8(bytes).is_ok() => UTF_8,
        _ => WINDOWS_1252,
    }
}
