//! The syntaxes that only scenarios have.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::time::Duration;

use sidestep_transport::flow::Nanos;
use sidestep_util::syntax::Syntax;
use sidestep_util::units::{Bytes, Exact, duration, rounded_size};

const RATE_UNITS: [(&str, f64); 4] =
    [("Tbit/s", 1e12), ("Gbit/s", 1e9), ("Mbit/s", 1e6), ("kbit/s", 1e3)];

pub(super) struct Size(pub RangeInclusive<usize>);

impl Syntax<usize> for Size {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|size| self.show(size));
        format!("a size from {least} to {most}, such as 9000, 64k or 1.5 MiB")
    }

    fn read(&self, text: &OsStr) -> Option<usize> {
        rounded_size(text.to_str()?)?.try_into().ok().filter(|bytes| self.0.contains(bytes))
    }

    fn show(&self, &value: &usize) -> String {
        if value == 0 { "0".into() } else { Bytes(value as u64).exact() }
    }
}

/// Bits per second.
pub(super) struct Rate(pub RangeInclusive<f64>);

impl Syntax<f64> for Rate {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|rate| self.show(rate));
        format!("a rate from {least} to {most}, such as 200 Mbit/s, 400G or 12.5 GB/s")
    }

    fn read(&self, text: &OsStr) -> Option<f64> {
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
        let whole = RATE_UNITS.iter().find(|(_, scale)| value % scale == 0.0);
        let (name, scale) = whole.unwrap_or(&RATE_UNITS[3]);
        format!("{} {name}", value / scale)
    }
}

pub(super) struct Time(pub RangeInclusive<Nanos>);

impl Syntax<Nanos> for Time {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|time| self.show(time));
        format!("a time from {least} to {most} with its unit, such as 500 ns, 2us or 0.1 s")
    }

    fn read(&self, text: &OsStr) -> Option<Nanos> {
        let time = duration(text.to_str()?)?.as_nanos().try_into().ok();
        time.map(Nanos).filter(|time| self.0.contains(time))
    }

    fn show(&self, value: &Nanos) -> String {
        Exact(Duration::from_nanos(value.0)).to_string()
    }
}

/// A part of a whole, written in percent.
pub(super) struct Part(pub RangeInclusive<f64>);

impl Syntax<f64> for Part {
    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|part| self.show(part));
        format!("a percentage from {least} to {most}, such as 25%")
    }

    fn read(&self, text: &OsStr) -> Option<f64> {
        let (number, unit) = split(text)?;
        // A bare 0.5 or 1 may well mean a half or the whole.
        let is_clear = unit == "%" || unit.is_empty() && (number == 0.0 || number > 1.0);
        Some(number / 100.0).filter(|part| is_clear && self.0.contains(part))
    }

    fn show(&self, value: &f64) -> String {
        format!("{}%", (value * 1e8).round() / 1e6)
    }
}

pub(super) struct Factor(pub RangeInclusive<f64>);

impl Syntax<f64> for Factor {
    fn accepts(&self) -> String {
        format!("a factor from {} to {}, such as 4, 4x or 4:1", self.0.start(), self.0.end())
    }

    fn read(&self, text: &OsStr) -> Option<f64> {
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

/// The number that `text` starts with, and the rest without its spaces.
fn split(text: &OsStr) -> Option<(f64, String)> {
    let text = text.to_str()?;
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.split_whitespace().collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let sizes = ["1 GiB", "2 GiB"].map(|text| Size(0..=1 << 30).read(text.as_ref()));
        assert_eq!(sizes, [Some(1 << 30), None]);
    }

    #[test]
    fn rates() {
        let rate = Rate(1e6..=1e13);
        for text in
            ["100G", "100 Gbit/s", "100gbps", "100 GBPS", "100Gb/s", "12.5 GB/s", "0.1 Tbit"]
        {
            assert_eq!(rate.read(text.as_ref()), Some(100e9), "{text}");
        }
        for text in ["100", "100 GB", "100 GB/S", "100 GiB", "1 kbit/s"] {
            assert_eq!(rate.read(text.as_ref()), None, "{text}");
        }
    }

    #[test]
    fn times_parts_and_factors() {
        let time = Time(Nanos(0)..=Nanos::millis(1000));
        for text in ["1500us", "1.5 ms", "1.5 MS", "1500 µs", "0.0015s"] {
            assert_eq!(time.read(text.as_ref()), Some(Nanos::micros(1500)), "{text}");
        }
        assert_eq!(["0", "5"].map(|text| time.read(text.as_ref())), [Some(Nanos(0)), None]);
        let parts =
            ["50", "50 %", "0.5%", "0.5", "101%"].map(|text| Part(0.0..=1.0).read(text.as_ref()));
        assert_eq!(parts, [Some(0.5), Some(0.5), Some(0.005), None, None]);
        let factors =
            ["1.5", "1.5X", "3:2", "3:0"].map(|text| Factor(1.0..=9.0).read(text.as_ref()));
        assert_eq!(factors, [Some(1.5), Some(1.5), Some(1.5), None]);
    }
}
