//! Reads the variables that NCCL, CoMMA and OpenTelemetry define. As with them, a bad value gets
//! a warning and the default.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use sidestep_util::text::unquoted;
use sidestep_util::units;

pub(crate) struct Variables {
    values: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

impl Variables {
    pub(crate) fn new(values: impl IntoIterator<Item = (impl Display, impl Display)>) -> Self {
        let values = values.into_iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Self { values: values.collect(), warnings: Vec::new() }
    }

    pub(crate) fn of_process() -> Self {
        let all: Vec<_> = std::env::vars_os().collect();
        Self::new(all.iter().map(|(name, value)| (name.display(), value.display())))
    }

    /// The value without the spaces, line ends and quotes that job scripts leave around it.
    pub(crate) fn text(&self, name: &str) -> Option<String> {
        let (_, value) = self.values.iter().find(|(given, _)| given == name)?;
        let value = unquoted(value.trim().as_ref()).to_str()?;
        (!value.is_empty()).then(|| value.to_owned())
    }

    /// `read` is given the value in lower case.
    pub(crate) fn parsed<T>(
        &mut self,
        name: &str,
        expected: impl Display,
        read: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.text(name)?;
        let value = read(&text.to_ascii_lowercase());
        if value.is_none() {
            self.warn(format!("{name}={text:?} is ignored: expected {expected}"));
        }
        value
    }

    pub(crate) fn switch(&mut self, name: &str) -> bool {
        self.parsed(name, "true or false (also yes or no, y or n, 1 or 0)", units::switch)
            == Some(true)
    }

    pub(crate) fn number(&mut self, name: &str, range: RangeInclusive<u32>) -> Option<u32> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parsed(name, expected, |text| text.parse().ok().filter(|it| range.contains(it)))
    }

    pub(crate) fn milliseconds(&mut self, name: &str) -> Option<Duration> {
        let read = |text: &str| text.parse::<u32>().ok().filter(|&count| count > 0);
        let count = self.parsed(name, "a whole number of milliseconds, above 0", read)?;
        Some(Duration::from_millis(count.into()))
    }

    pub(crate) fn duration(&mut self, name: &str) -> Option<Duration> {
        let expected = "whole numbers with the units d, h, m, s, ms, us or ns, such as 1h30m";
        self.parsed(name, expected, duration)
    }

    pub(crate) fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

/// Only what CoMMA takes too, since it may read the same variable.
fn duration(text: &str) -> Option<Duration> {
    let is_unit = |unit| matches!(unit, "" | "d" | "h" | "m" | "s" | "ms" | "us" | "ns");
    let is_plain = text != "0" && text.split(|c: char| c.is_ascii_digit()).all(is_unit);
    units::duration(text).filter(|_| is_plain)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const UNITS: [(&str, u64); 7] = [
        ("d", 86_400_000_000_000),
        ("h", 3_600_000_000_000),
        ("m", 60_000_000_000),
        ("s", 1_000_000_000),
        ("ms", 1_000_000),
        ("us", 1_000),
        ("ns", 1),
    ];

    fn read(text: &str) -> (Option<Duration>, usize) {
        let mut variables = Variables::new([("X", text)]);
        (variables.duration("X"), variables.warnings.len())
    }

    #[test]
    fn durations_follow_commas_grammar() {
        for (text, seconds) in [("3600s", 3600), ("1H30m", 5400), ("30m1h30m", 7200), ("0s", 0)] {
            assert_eq!(read(text), (Some(Duration::from_secs(seconds)), 0), "{text}");
        }
        assert_eq!(read(" \"1d\"\r\n"), (Some(Duration::from_secs(86_400)), 0));
        assert_eq!(read(""), (None, 0));
        for text in ["0", "10", "1h30", "1h 30m", "1 s", "+1s", "-1s", "1.5s", "s", "1w", "999999d"]
        {
            assert_eq!(read(text), (None, 1), "{text}");
        }
    }

    #[test]
    fn a_switch_is_on_however_the_manual_spells_it() {
        for text in ["true", "yes", "y", "1", "TRUE", "Y"] {
            assert!(Variables::new([("X", text)]).switch("X"), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn a_durations_parts_add_up(parts in prop::collection::vec((0..9999u64, 0..7usize), 1..6)) {
            let text: String =
                parts.iter().map(|&(count, unit)| format!("{count}{}", UNITS[unit].0)).collect();
            let total = parts.iter().map(|&(count, unit)| count * UNITS[unit].1).sum();
            prop_assert_eq!(read(&text).0, Some(Duration::from_nanos(total)));
        }
    }
}
