//! The `# key=value` lines of version 2.

use super::cells::{SEPARATORS, is_padding, looks_numeric};
use super::error::excerpt;
use super::table::time_unit;
use super::{Clock, TimeUnit, TraceProblem, columns};

const TIME_UNIT: &str = "time_unit";
const CLOCK_MODE: &str = "clock_mode";
const SEMANTICS: &str = "semantics";

#[derive(Default)]
pub(super) struct Directives {
    pub(super) unit: Option<TimeUnit>,
    pub(super) clock: Option<Clock>,
    /// The first line that sets either.
    pub(super) first_line: Option<usize>,
    pub(super) warnings: Vec<String>,
}

impl Directives {
    /// Takes the directives out of a comment's text.
    pub(super) fn read(&mut self, comment: &str, line: usize) -> Result<(), TraceProblem> {
        let mut parts = comment.split(|c| SEPARATORS.contains(&c) || c == '#');
        while let Some(part) = parts.next() {
            let (key, value) = part.split_once(['=', ':']).unwrap_or((part, ""));
            let Some(key) = known_key(key) else {
                if part.contains('=') {
                    check_spelling(key)?;
                }
                let lower = part.to_lowercase();
                if [TIME_UNIT, CLOCK_MODE].iter().any(|key| lower.contains(key)) {
                    self.warn(line, format!("{:?} is read as a comment", excerpt(part)));
                }
                continue;
            };
            // A spreadsheet may hold the key and the value in two cells.
            let value = std::iter::once(value)
                .chain(&mut parts)
                .map(|value| value.trim_matches(|c| is_padding(c) || "='".contains(c)))
                .find(|value| !value.is_empty());
            match value {
                None if !part.contains('=') => {}
                value => self.set(key, value.unwrap_or_default(), line)?,
            }
        }
        Ok(())
    }

    fn set(&mut self, key: &'static str, value: &str, line: usize) -> Result<(), TraceProblem> {
        let bad = |accepted| TraceProblem::BadDirective { key, value: excerpt(value), accepted };
        let lower = value.to_lowercase();
        let changed = match key {
            TIME_UNIT => {
                let unit = time_unit(&lower).ok_or_else(|| bad("us, ms or s"))?;
                self.unit.replace(unit).is_some_and(|earlier| earlier != unit)
            }
            CLOCK_MODE => {
                let clock = match lower.as_str() {
                    "wall" => Clock::Wall,
                    "step" => Clock::Step,
                    _ => return Err(bad("wall or step")),
                };
                self.clock.replace(clock).is_some_and(|earlier| earlier != clock)
            }
            _ => return Ok(()),
        };
        self.first_line.get_or_insert(line);
        if changed {
            self.warn(line, format!("{key}={lower} replaces the earlier {key}, for all rows"));
        }
        Ok(())
    }

    pub(super) fn warn(&mut self, line: usize, message: String) {
        const MOST: usize = 10;
        if self.warnings.len() < MOST {
            self.warnings.push(format!("line {line}: {message}"));
        }
    }
}

/// The text of a comment, or of a directive that lacks its `#`.
pub(super) fn comment(line: &str) -> Option<&str> {
    let line = line.trim_start_matches(is_padding);
    let key = line.split(|c| SEPARATORS.contains(&c) || "=:".contains(c)).next()?;
    if is_cell(key.trim_end_matches(is_padding), &line[key.len()..]) {
        return None;
    }
    let assignment = line[key.len()..].starts_with('=') && key.starts_with(char::is_alphabetic);
    line.strip_prefix('#').or_else(|| (assignment || known_key(key).is_some()).then_some(line))
}

/// Whether a `#` begins a spreadsheet's cell: a failed formula such as `#N/A` or `#REF!`, a number
/// too wide for its column, or the heading of a column of row numbers.
fn is_cell(first: &str, rest: &str) -> bool {
    let Some(name) = first.strip_prefix('#') else { return false };
    let mut cells = rest.split(SEPARATORS).map(|cell| cell.trim_matches(is_padding).to_owned());
    if name.is_empty() {
        return columns::names_both(&cells.collect::<Vec<_>>());
    }
    let failed = name.starts_with(char::is_uppercase)
        && !name.contains(char::is_lowercase)
        && (name.ends_with(['!', '?']) || ["N/A", "NV", "N/D", "N/B"].contains(&name));
    (failed || name.chars().all(|c| c == '#'))
        && cells.nth(1).is_some_and(|cell| looks_numeric(&cell))
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn known_key(text: &str) -> Option<&'static str> {
    match letters(text).as_str() {
        "timeunit" => Some(TIME_UNIT),
        "clockmode" => Some(CLOCK_MODE),
        "semantics" => Some(SEMANTICS),
        _ => None,
    }
}

/// Unknown keys are ignored, but ignoring `time_units=ms` would run a trace 1000 times too fast.
fn check_spelling(key: &str) -> Result<(), TraceProblem> {
    let found = letters(key);
    let near = |meant: &str, short: &[&str]| {
        short.contains(&found.as_str()) || sidestep_util::names::is_typo(&found, &letters(meant))
    };
    [(TIME_UNIT, &["unit", "units"][..]), (CLOCK_MODE, &["clock"])]
        .into_iter()
        .find(|(meant, short)| near(meant, short))
        .map_or(Ok(()), |(meant, _)| {
            Err(TraceProblem::MisspeltDirective { found: excerpt(key), meant })
        })
}
