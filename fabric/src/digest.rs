//! SHA-256 digests of canonical JSON, which is what Python's `json.dumps` writes with sorted keys.

use std::fmt;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};
use sha2::{Digest as _, Sha256};

/// Shown as `sha256:` and 64 hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of_bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn of_stream(mut stream: impl Read) -> io::Result<Self> {
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
        loop {
            match stream.read(&mut buffer)? {
                0 => return Ok(Self(hasher.finalize().into())),
                len => hasher.update(&buffer[..len]),
            }
        }
    }

    pub(crate) fn of_json(mut value: Value) -> Self {
        value.sort_all_objects();
        Self::of_sorted(&value)
    }

    /// For what is too large to build as a [`Value`]. Its structs must declare their fields in
    /// sorted order.
    pub(crate) fn of_sorted(value: &impl Serialize) -> Self {
        Self::of_bytes(canonical(value))
    }

    /// Takes the digits with or without `sha256:`, in either case.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.strip_prefix("sha256:").unwrap_or(&text).as_bytes();
        let digit = |byte: u8| char::from(byte).to_digit(16).map(|value| value as u8);
        let (pairs, []) = digits.as_chunks() else { return None };
        let bytes = pairs.iter().map(|&[high, low]| Some(digit(high)? << 4 | digit(low)?));
        bytes.collect::<Option<Vec<_>>>()?.try_into().ok().map(Self)
    }

    pub(crate) fn toggle(&mut self, term: Self) {
        self.0.iter_mut().zip(term.0).for_each(|(byte, other)| *byte ^= other);
    }

    pub(crate) fn hex(&self) -> String {
        let halves = self.0.as_chunks().0.iter().map(|half| u128::from_be_bytes(*half));
        halves.map(|half| format!("{half:032x}")).collect()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("expected sha256: and 64 hex digits")
    }
}

fn canonical(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut serializer = Serializer::with_formatter(&mut bytes, Python);
    value.serialize(&mut serializer).expect("it holds only text and numbers");
    bytes
}

struct Python;

impl Formatter for Python {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }

    /// Rust's `Debug` turns to exponents where Python's `repr` does, but spells them `1e-5`.
    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text.split_once('e') {
            Some((digits, exponent)) => {
                let exponent: i32 = exponent.parse().expect("Rust wrote it");
                write!(out, "{digits}e{exponent:+03}")
            }
            None => out.write_all(text.as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_is_spelt_as_python_spells_it() {
        let numbers = json!([200.0, 2.5, 1e15, 1e16, 1.5e300, 0.0001, 1e-5, 0.0, -0.0, 7]);
        assert_eq!(
            canonical(&numbers),
            b"[200.0,2.5,1000000000000000.0,1e+16,1.5e+300,0.0001,1e-05,0.0,-0.0,7]"
        );
        assert_eq!(
            canonical(&json!({"é": "~\x7f/\t\x1b\"😀"})),
            br#"{"\u00e9":"~\u007f/\t\u001b\"\ud83d\ude00"}"#
        );
    }

    #[test]
    fn a_digest_reads_back_in_any_spelling() {
        let digest = Digest::of_stream(&b"abc"[..]).unwrap();
        assert!(digest.to_string().starts_with("sha256:ba7816bf8f01cfea"));
        for text in [digest.to_string(), digest.to_string().to_uppercase(), digest.hex()] {
            assert_eq!(Digest::parse(&text), Some(digest));
        }
        for text in ["", &digest.hex()[1..], &digest.hex()[2..], &"+1".repeat(32)] {
            assert_eq!(Digest::parse(text), None);
        }
    }
}
