//! Which cell of a version 2 row is which.

use super::cells::{self, SM_COUNT, TIMESTAMP};
use super::error::excerpt;
use super::table::time_unit;
use super::{Clock, TimeUnit, TraceProblem};

pub(super) struct Columns {
    timestamp: usize,
    sm_count: usize,
    tag: Option<usize>,
    count: usize,
    timestamp_name: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Step,
    Time,
    Sms,
    Tag,
    Other,
}

impl Columns {
    /// Timestamp, SM count and tag.
    pub(super) fn usual() -> Self {
        Self { timestamp: 0, sm_count: 1, tag: Some(2), count: 3, timestamp_name: String::new() }
    }

    /// Follows the names where it knows them, and else the usual order.
    pub(super) fn from_header(names: &[String]) -> Result<Self, TraceProblem> {
        let kinds: Vec<Kind> = names.iter().map(|name| kind(name)).collect();
        let named = |wanted: &[Kind]| -> Vec<usize> {
            (0..kinds.len()).filter(|&column| wanted.contains(&kinds[column])).collect()
        };
        let first = names.iter().position(|name| !name.is_empty()).unwrap_or(0);
        let pick = |found: Vec<usize>, usual: usize| match found[..] {
            [column] => Ok(column),
            [] if kinds.get(usual) == Some(&Kind::Other) => Ok(usual),
            _ => Err(TraceProblem::UnclearColumns),
        };
        let timestamp = pick(named(&[Kind::Step, Kind::Time]), first)?;
        let sm_count = pick(named(&[Kind::Sms]), first + 1)?;
        let count = names.len();
        let third = Some(first + 2).filter(|column| ![timestamp, sm_count].contains(column));
        let tag = named(&[Kind::Tag]).first().copied().or(third);
        Ok(Self { timestamp, sm_count, tag, count, timestamp_name: names[timestamp].clone() })
    }

    /// A row's timestamp, SM count and tag.
    pub(super) fn read(&self, row: &[String]) -> Result<(i64, i64, Option<String>), TraceProblem> {
        let cell = |column: usize| row.get(column).map_or("", String::as_str);
        // A tag needs no heading, but a number there is more likely the tail of `1,500,16`.
        let unheaded_tag = self.tag == Some(self.count) && !cells::looks_numeric(cell(self.count));
        if row.len() > self.count + usize::from(unheaded_tag) {
            return Err(TraceProblem::TooManyCells { found: row.len(), columns: self.count });
        }
        Ok((
            cells::integer(cell(self.timestamp), TIMESTAMP)?,
            cells::integer(cell(self.sm_count), SM_COUNT)?,
            self.tag.map(cell).filter(|tag| !tag.is_empty()).map(str::to_owned),
        ))
    }

    /// The clock that the timestamps' heading implies. `timestamp` heads traces of both kinds.
    pub(super) fn clock(&self) -> Option<Clock> {
        (kind(&self.timestamp_name) == Kind::Step).then_some(Clock::Step)
    }

    /// Refuses a heading such as `time (ms)` over timestamps that would be read in another unit.
    pub(super) fn check_unit(&self, unit: TimeUnit) -> Result<(), TraceProblem> {
        let differs = |word: &String| match time_unit(word) {
            Some(named) => named != unit,
            None => ["ns", "nanoseconds", "min", "minutes", "h", "hours"].contains(&word.as_str()),
        };
        if words(&self.timestamp_name).iter().any(differs) {
            return Err(TraceProblem::UnitsDiffer { column: excerpt(&self.timestamp_name), unit });
        }
        Ok(())
    }
}

/// Whether the cells could be column names. A data row with one mistyped number cannot.
pub(super) fn may_be_header(cells: &[String]) -> bool {
    cells.iter().filter(|cell| !cell.is_empty()).count() >= 2
        && !cells.iter().any(|cell| cells::looks_numeric(cell))
        && (names_both(cells) || !cells.iter().take(2).any(|cell| cell.contains(char::is_numeric)))
}

/// Whether the cells name both the timestamp and the SM count.
pub(super) fn names_both(cells: &[String]) -> bool {
    let has = |wanted: &[Kind]| cells.iter().any(|cell| wanted.contains(&kind(cell)));
    has(&[Kind::Step, Kind::Time]) && has(&[Kind::Sms])
}

/// The lower-case words of `num_sms`, `Time (ms)` or `timeMs`.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for c in name.chars() {
        if c.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(c);
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

fn kind(name: &str) -> Kind {
    let words = words(name);
    let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(&word.as_str()));
    if has(&["tag", "label", "name", "note", "notes", "comment"]) {
        Kind::Tag
    } else if has(&["sm", "sms", "numsms", "smcount"]) {
        Kind::Sms
    } else if has(&["step", "steps"]) {
        Kind::Step
    } else if has(&["timestamp", "time", "t", "ts"]) {
        Kind::Time
    } else {
        Kind::Other
    }
}
