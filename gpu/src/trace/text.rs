//! From a file's bytes to text.

use sidestep_util::text::{
    Encoding, INVISIBLE, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252, decode_strictly,
};

use super::TraceProblem;

const ZIP: &[u8] = b"PK\x03\x04";
const OLD_EXCEL: &[u8] = b"\xd0\xcf\x11\xe0";

/// The text, with every line ending as `\n`.
pub(super) fn decode(bytes: &[u8]) -> Result<String, TraceProblem> {
    if bytes.starts_with(ZIP) || bytes.starts_with(OLD_EXCEL) {
        return Err(TraceProblem::Workbook);
    }
    // A byte-order mark overrides the guess.
    let text = decode_strictly(bytes, guess(bytes)).ok_or(TraceProblem::NotText)?;
    Ok(text.replace(INVISIBLE, ""))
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
