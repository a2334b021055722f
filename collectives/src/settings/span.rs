//! Lengths of time.

use std::ffi::OsStr;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::syntax::Syntax;

/// Milliseconds, and their spellings. The first is canonical.
const UNITS: [(u32, &[&str]); 4] = [
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (60_000, &["min", "m", "mins", "minute", "minutes"]),
    (1000, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "msec", "millisecond", "milliseconds"]),
];

/// Displays in the largest unit that is exact, to the millisecond.
pub(crate) struct Spelt(pub(crate) Duration);

impl fmt::Display for Spelt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.0.as_millis();
        let mut units = UNITS.iter().map(|(unit, names)| (u128::from(*unit), names[0]));
        let exact = units.find(|(unit, _)| total >= *unit && total.is_multiple_of(*unit));
        let (unit, name) = exact.unwrap_or((1, "ms"));
        write!(f, "{} {name}", total / unit)
    }
}

pub(super) struct Span(pub(super) RangeInclusive<Duration>);

impl Syntax<Duration> for Span {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|end| Spelt(*end));
        format!("a time from {least} to {most}, such as 90 (seconds), 1.5 min or 1h30m")
    }

    fn read(&self, text: &OsStr) -> Option<Duration> {
        let text = text.to_str()?.to_ascii_lowercase();
        let (mut rest, mut milliseconds) = (text.as_str(), 0.0);
        while !rest.is_empty() {
            let (number, tail) = leading(rest, |c| c.is_ascii_digit() || c == '.');
            let (name, tail) = leading(tail, |c| c.is_ascii_alphabetic());
            // Only a lone number is seconds: in "1h30" it would not be.
            let name = if number == text { "s" } else { name };
            let (unit, _) = UNITS.iter().find(|(_, names)| names.contains(&name))?;
            milliseconds += number.parse::<f64>().ok()? * f64::from(*unit);
            rest = tail;
        }
        Some(Duration::from_millis(milliseconds.round() as u64))
    }

    fn show(&self, value: &Duration) -> Option<String> {
        Some(Spelt(*value).to_string())
    }

    fn is_valid(&self, value: &Duration) -> bool {
        self.0.contains(value)
    }
}

/// The characters at the start that belong, and what follows them and any spaces.
fn leading(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    let (start, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
    (start, rest.trim_start())
}
