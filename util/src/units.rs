//! Numbers, sizes and times, as people type and read them. The parsers use no floating point.

use std::fmt::{self, Display};
use std::time::Duration;

const SIZE_UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Nanoseconds, and their spellings. The first is canonical.
const TIME_UNITS: [(u128, &[&str]); 7] = [
    (86_400_000_000_000, &["d", "day", "days"]),
    (3_600_000_000_000, &["h", "hr", "hrs", "hour", "hours"]),
    (60_000_000_000, &["min", "m", "mins", "minute", "minutes"]),
    (1_000_000_000, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "msec", "millisecond", "milliseconds"]),
    (1_000, &["us", "\u{b5}s", "\u{3bc}s", "usec", "microsecond", "microseconds"]),
    (1, &["ns", "nsec", "nanosecond", "nanoseconds"]),
];

/// Reads on, 1, yes, y or true, and their opposites.
pub fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "yes" | "y" | "true" => Some(true),
        "off" | "0" | "no" | "n" | "false" => Some(false),
        _ => None,
    }
}

/// Reads `1024`, `1024.0`, `1,024` or `0x400`.
pub fn whole_number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    const MARKS: [char; 4] = [',', '_', ' ', '\''];
    let text = text.trim().to_ascii_lowercase();
    if let Some(hex) = text.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).ok()?.try_into().ok();
    }
    // No more zeros than that: "1.000" is a thousand in much of the world.
    let digits = text.strip_suffix(".0").or(text.strip_suffix(".00")).unwrap_or(&text);
    let is_grouped = digits.starts_with(|c| !MARKS.contains(&c) && c != '0')
        && digits.split(MARKS).skip(1).all(|group| group.len() == 3);
    let digits = if is_grouped { &digits.replace(MARKS, "") } else { digits };
    digits.parse::<u64>().ok()?.try_into().ok()
}

/// Reads a whole number of bytes: `9000`, `64k` or `1.5 MiB`. K, KB and KiB all mean 1,024.
pub fn size(text: &str) -> Option<u64> {
    let (bytes, divisor) = size_as_fraction(text)?;
    (bytes % divisor == 0).then(|| (bytes / divisor).try_into().ok())?
}

/// Like [`size`], but rounds such as `1.1k` to the nearest byte.
pub fn rounded_size(text: &str) -> Option<u64> {
    let (bytes, divisor) = size_as_fraction(text)?;
    ((bytes + divisor / 2) / divisor).try_into().ok()
}

fn size_as_fraction(text: &str) -> Option<(u128, u128)> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix = ["bytes", "byte", "ib", "b", "i"].iter().find_map(|end| unit.strip_suffix(end));
    let power =
        ["", "k", "m", "g", "t", "p", "e"].iter().position(|it| *it == prefix.unwrap_or(unit))?;
    if power == 0 {
        return Some((whole_number(number)?, 1));
    }
    decimal(number.trim_end()).map(|(digits, divisor)| (digits << (10 * power), divisor))
}

/// Reads `1.5 min`, `1h30m` or `2 µs`, up to 2⁶⁴ ns. Only 0 needs no unit.
pub fn duration(text: &str) -> Option<Duration> {
    let text = text.trim().to_lowercase();
    let (mut rest, mut total) = (if text == "0" { "0s" } else { &text }, 0u64);
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(char::is_alphabetic)?);
        let (name, tail) =
            tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        let (unit, _) = TIME_UNITS.iter().find(|(_, names)| names.contains(&name))?;
        let (digits, divisor) = decimal(number.trim())?;
        total = total.checked_add(((digits * unit + divisor / 2) / divisor).try_into().ok()?)?;
        rest = tail;
    }
    (!text.is_empty()).then_some(Duration::from_nanos(total))
}

/// Reads `1.5` as 15 and 10. The first is below 2⁶⁴, so it can be scaled.
fn decimal(text: &str) -> Option<(u128, u128)> {
    let (whole, part) = text.split_once('.').unwrap_or((text, ""));
    let digits: u64 = format!("{whole}{part}").parse().ok()?;
    Some((digits.into(), 10u128.checked_pow(part.len() as u32)?))
}

/// Displays a size in the unit that suits it, with at most one decimal.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Bytes {
    /// In the largest unit that divides it.
    pub fn exact(self) -> String {
        let power = self.0.max(1).trailing_zeros() / 10;
        format!("{} {}", self.0 >> (10 * power), SIZE_UNITS[power as usize])
    }
}

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let (name, unit) = (SIZE_UNITS[power as usize], 1u128 << (10 * power));
        let tenths = (10 * u128::from(self.0) + unit / 2) / unit;
        f.pad(&match tenths % 10 {
            0 => format!("{} {name}", tenths / 10),
            tenth => format!("{}.{tenth} {name}", tenths / 10),
        })
    }
}

/// Displays a time in the largest unit that divides it, up to hours.
pub struct Exact(pub Duration);

impl Display for Exact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.0.as_nanos();
        match TIME_UNITS[1..].iter().find(|(unit, _)| time > 0 && time.is_multiple_of(*unit)) {
            Some((unit, names)) => write!(f, "{} {}", time / unit, names[0]),
            None => f.write_str("0"),
        }
    }
}

/// Displays a measured time with one decimal, in the unit that suits it.
pub struct Seconds(pub f64);

impl Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (number, unit) = match self.0 {
            ..1e-3 => (self.0 * 1e6, "us"),
            ..1.0 => (self.0 * 1e3, "ms"),
            ..300.0 => (self.0, "s"),
            ..7200.0 => (self.0 / 60.0, "min"),
            _ => (self.0 / 3600.0, "h"),
        };
        f.pad(&format!("{number:.1} {unit}"))
    }
}

/// A time to three digits, from nanoseconds to seconds, for a table.
pub fn three_digits(nanoseconds: u64) -> String {
    match TIME_UNITS[3..6].iter().find(|(unit, _)| u128::from(nanoseconds) >= *unit) {
        Some(&(unit, names)) => {
            let decimals =
                2usize.saturating_sub((u128::from(nanoseconds) / unit).ilog10() as usize);
            format!("{:.decimals$} {}", nanoseconds as f64 / unit as f64, names[0])
        }
        None => format!("{nanoseconds} ns"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "65,536", "64k", "64 KiB", "64KB", "0.0625 mib", "65 536 bytes"] {
            assert_eq!([size(text), rounded_size(text)], [Some(65536); 2], "{text}");
        }
        assert_eq!([size("1.1k"), rounded_size("1.1k")], [None, Some(1126)]);
        for text in [
            "",
            "k",
            ".k",
            "1.5",
            "1.000",
            "0,500",
            "-1",
            "1,500 KiB",
            "64 kbit",
            "6 4k",
            "1e3",
            "16E",
        ] {
            assert_eq!(rounded_size(text), None, "{text}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in [
            "1500us",
            "1.5 MS",
            "1500 \u{b5}s",
            "1500 \u{3bc}s",
            ".0015s",
            "1 msec 500 Microseconds",
        ] {
            assert_eq!(duration(text), Some(Duration::from_micros(1500)), "{text}");
        }
        for text in [
            "",
            "5",
            "s",
            "1h30",
            "1,5 s",
            "-1s",
            "1e3 s",
            "1 30m",
            "1.5.2s",
            "18446744073709551615s 1000000000ns",
        ] {
            assert_eq!(duration(text), None, "{text}");
        }
    }

    #[test]
    fn each_is_shown_in_the_unit_that_suits_it() {
        let sizes = [0, 1023, 1025, 1536, u64::MAX].map(|size| Bytes(size).to_string());
        assert_eq!(sizes, ["0 B", "1023 B", "1 KiB", "1.5 KiB", "16 EiB"]);
        assert_eq!([1536, 3 << 19].map(|size| Bytes(size).exact()), ["1536 B", "1536 KiB"]);
        let times = [0, 90_000, 120_000].map(|ms| Exact(Duration::from_millis(ms)).to_string());
        assert_eq!(times, ["0", "90 s", "2 min"]);
        let times = [999, 1000, 12_340_000, 400_000_000_000].map(three_digits);
        assert_eq!(times, ["999 ns", "1.00 us", "12.3 ms", "400 s"]);
    }
}
