//! Quantities as people write them, and back.

use std::ops::RangeInclusive;

use sidestep_transport::flow::Nanos;

const SIZE_UNITS: [(&str, f64); 4] =
    [("GiB", 1073741824.0), ("MiB", 1048576.0), ("KiB", 1024.0), ("B", 1.0)];
const RATE_UNITS: [(&str, f64); 4] =
    [("Tbit/s", 1e12), ("Gbit/s", 1e9), ("Mbit/s", 1e6), ("kbit/s", 1e3)];
const TIME_UNITS: [(&str, f64); 4] = [("s", 1e9), ("ms", 1e6), ("us", 1e3), ("ns", 1.0)];

/// How one kind of value is spelt.
pub(super) trait Unit<T> {
    /// The values taken, worded to follow "expected".
    fn accepts(&self) -> String;
    fn read(&self, text: &str) -> Option<T>;
    /// A spelling that reads back as the same value.
    fn show(&self, value: &T) -> String;
}

pub(super) struct Count(pub RangeInclusive<u64>);

impl<T: Copy + TryFrom<u64> + ToString> Unit<T> for Count {
    fn accepts(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }

    fn read(&self, text: &str) -> Option<T> {
        let text = text.strip_suffix(".0").or(text.strip_suffix(".00")).unwrap_or(text);
        let count = ungrouped(text, &[',', '_', ' ', '\''])?.parse().ok()?;
        self.0.contains(&count).then(|| count.try_into().ok())?
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }
}

/// Bytes. As in `tc`, every prefix is a power of 1,024.
pub(super) struct Size(pub RangeInclusive<usize>);

impl Unit<usize> for Size {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|size| self.show(size));
        format!("a size from {least} to {most}, such as 9000, 64k or 1.5 MiB")
    }

    fn read(&self, text: &str) -> Option<usize> {
        if let Some(bytes) = Count(0..=u64::MAX).read(text) {
            return Some(bytes).filter(|bytes| self.0.contains(bytes));
        }
        let (number, unit) = split(text)?;
        let unit = unit.to_lowercase();
        let suffixes = ["bytes", "byte", "b"];
        let scale = match suffixes.iter().find_map(|end| unit.strip_suffix(end)).unwrap_or(&unit) {
            "" if number.fract() == 0.0 && !text.contains('.') => 1.0,
            "k" | "ki" | "kilo" => 1024.0,
            "m" | "mi" | "mega" => 1048576.0,
            "g" | "gi" | "giga" => 1073741824.0,
            _ => return None,
        };
        Some((number * scale).round() as usize).filter(|bytes| self.0.contains(bytes))
    }

    fn show(&self, value: &usize) -> String {
        exactly(*value as f64, &SIZE_UNITS)
    }
}

/// Bits per second.
pub(super) struct Rate(pub RangeInclusive<f64>);

impl Unit<f64> for Rate {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|rate| self.show(rate));
        format!("a rate from {least} to {most}, such as 200 Mbit/s, 400G or 12.5 GB/s")
    }

    fn read(&self, text: &str) -> Option<f64> {
        let (number, unit) = split(text)?;
        let mut letters = unit.chars();
        let scale = match letters.next()?.to_ascii_lowercase() {
            'k' => 1e3,
            'm' => 1e6,
            'g' => 1e9,
            't' => 1e12,
            _ => return None,
        };
        // Only here does case matter: a capital B among small letters means bytes.
        let bits = match (letters.as_str(), &*letters.as_str().to_lowercase()) {
            ("B/s" | "Bps" | "B/sec", _) | (_, "byte/s" | "bytes/s") => 8.0,
            ("B" | "B/S", _) => return None,
            (_, "" | "b" | "be" | "bit" | "bits" | "bps" | "b/s" | "bit/s" | "bits/s") => 1.0,
            (_, "b/sec" | "bit/sec" | "bits/sec") => 1.0,
            _ => return None,
        };
        Some((number * scale * bits).round()).filter(|rate| self.0.contains(rate))
    }

    fn show(&self, value: &f64) -> String {
        exactly(*value, &RATE_UNITS)
    }
}

pub(super) struct Time(pub RangeInclusive<Nanos>);

impl Unit<Nanos> for Time {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|time| self.show(time));
        format!("a time from {least} to {most} with its unit, such as 500 ns, 2us or 0.1 s")
    }

    fn read(&self, text: &str) -> Option<Nanos> {
        let (number, unit) = split(text)?;
        let scale = match &*unit.to_lowercase() {
            "" if number == 0.0 => 0.0,
            "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1.0,
            "us" | "µs" | "μs" | "usec" | "microsecond" | "microseconds" => 1e3,
            "ms" | "msec" | "millisecond" | "milliseconds" => 1e6,
            "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
            "min" | "minute" | "minutes" => 60e9,
            _ => return None,
        };
        Some(Nanos((number * scale).round() as u64)).filter(|time| self.0.contains(time))
    }

    fn show(&self, value: &Nanos) -> String {
        exactly(value.0 as f64, &TIME_UNITS)
    }
}

/// A part of a whole, written in percent.
pub(super) struct Part(pub RangeInclusive<f64>);

impl Unit<f64> for Part {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|part| self.show(part));
        format!("a percentage from {least} to {most}, such as 25%")
    }

    fn read(&self, text: &str) -> Option<f64> {
        let (number, unit) = split(text)?;
        // A bare 0.5 or 1 may well mean a half or the whole.
        let is_clear = unit == "%" || unit.is_empty() && (number == 0.0 || number > 1.0);
        Some(number / 100.0).filter(|part| is_clear && self.0.contains(part))
    }

    fn show(&self, value: &f64) -> String {
        format!("{}%", (value * 1e8).round() / 1e6)
    }
}

/// A whole percentage, as the settings have them.
pub(super) struct Percent(pub RangeInclusive<u64>);

impl Unit<u32> for Percent {
    fn accepts(&self) -> String {
        format!("a whole percentage from {}% to {}%", self.0.start(), self.0.end())
    }

    fn read(&self, text: &str) -> Option<u32> {
        Count(self.0.clone()).read(text.strip_suffix('%').unwrap_or(text).trim_end())
    }

    fn show(&self, value: &u32) -> String {
        format!("{value}%")
    }
}

pub(super) struct Factor(pub RangeInclusive<f64>);

impl Unit<f64> for Factor {
    fn accepts(&self) -> String {
        format!("a factor from {} to {}, such as 4, 4x or 4:1", self.0.start(), self.0.end())
    }

    fn read(&self, text: &str) -> Option<f64> {
        let (number, unit) = split(text)?;
        let factor = match unit.strip_prefix(':') {
            Some(divisor) => number / divisor.parse::<f64>().ok()?,
            None if ["", "x", "X", "×"].contains(&&*unit) => number,
            None => return None,
        };
        self.0.contains(&factor).then_some(factor)
    }

    fn show(&self, value: &f64) -> String {
        format!("{value}x")
    }
}

pub(super) struct OneOf<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Unit<T> for OneOf<T> {
    fn accepts(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|(name, _)| *name).collect();
        format!("one of {}", names.join(", "))
    }

    fn read(&self, text: &str) -> Option<T> {
        self.0.iter().find(|(name, _)| plain(name) == plain(text)).map(|(_, value)| *value)
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().find(|(_, named)| named == value).map_or("", |(name, _)| name).into()
    }
}

/// A name without its case, and without what separates its words.
pub(super) fn plain(name: &str) -> String {
    name.chars()
        .filter(|&c| !c.is_whitespace() && !"-_".contains(c))
        .collect::<String>()
        .to_lowercase()
}

/// A time to three digits, for a table.
pub(super) fn roughly(Nanos(time): Nanos) -> String {
    let (name, scale) =
        TIME_UNITS.into_iter().find(|unit| time as f64 >= unit.1).unwrap_or(("ns", 1.0));
    let number = time as f64 / scale;
    let decimals = if scale == 1.0 { 0 } else { 2usize.saturating_sub(number.log10() as usize) };
    format!("{number:.decimals$} {name}")
}

/// In the largest unit that gives a whole number.
fn exactly(value: f64, units: &[(&str, f64); 4]) -> String {
    let unit = units.iter().find(|(_, scale)| value % scale == 0.0).unwrap_or(&units[3]);
    if value == 0.0 { "0".into() } else { format!("{} {}", value / unit.1, unit.0) }
}

/// The number that `text` starts with, and the rest without its spaces.
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && !".,_' ".contains(c));
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let number = match number.trim_end().split_once(',') {
        // 1,500 is one and a half to some, and fifteen hundred to others.
        Some((whole, part)) if part.len() == 3 && whole != "0" => return None,
        Some((whole, part)) => format!("{whole}.{part}"),
        None => number.trim_end().into(),
    };
    let (whole, part) = number.split_once('.').unwrap_or((&number, ""));
    let number = format!("{}.{part}", ungrouped(whole, &['_', ' ', '\''])?).parse().ok()?;
    Some((number, unit.split_whitespace().collect()))
}

/// Digits without the marks between their groups of three.
fn ungrouped(text: &str, marks: &[char]) -> Option<String> {
    text.split(marks).skip(1).all(|group| group.len() == 3).then(|| text.replace(marks, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let size = Size(0..=1 << 30);
        for text in
            ["65536", "65,536", "64k", "64 KiB", "64KB", "0.0625 mib", "0,0625M", "65 536 B"]
        {
            assert_eq!(size.read(text), Some(65536), "{text}");
        }
        for text in ["", "k", "1.5", "1.000", "-1", "2 GiB", "1,500 KiB", "64 kbit", "6 4k"] {
            assert_eq!(size.read(text), None, "{text}");
        }
    }

    #[test]
    fn rates() {
        let rate = Rate(1e6..=1e13);
        for text in
            ["100G", "100 Gbit/s", "100gbps", "100 GBPS", "100Gb/s", "12.5 GB/s", "0.1 Tbit"]
        {
            assert_eq!(rate.read(text), Some(100e9), "{text}");
        }
        for text in ["100", "100 GB", "100 GB/S", "100 GiB", "1 kbit/s"] {
            assert_eq!(rate.read(text), None, "{text}");
        }
    }

    #[test]
    fn times_parts_and_factors() {
        let time = Time(Nanos(0)..=Nanos::millis(1000));
        for text in ["1500us", "1.5 ms", "1,5 MS", "1500 µs", "0.0015s"] {
            assert_eq!(time.read(text), Some(Nanos::micros(1500)), "{text}");
        }
        assert_eq!(["0", "5"].map(|text| time.read(text)), [Some(Nanos(0)), None]);
        let parts = ["50", "50 %", "0.5%", "0.5", "101%"].map(|text| Part(0.0..=1.0).read(text));
        assert_eq!(parts, [Some(0.5), Some(0.5), Some(0.005), None, None]);
        let factors = ["1.5", "1.5X", "3:2", "3:0"].map(|text| Factor(1.0..=9.0).read(text));
        assert_eq!(factors, [Some(1.5), Some(1.5), Some(1.5), None]);
    }
}
