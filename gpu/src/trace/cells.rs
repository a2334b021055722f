//! From a line to cells, and from a cell to a number.

use super::TraceProblem;
use super::error::excerpt;

pub(super) const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

/// Whether `c` may stand around a line's content without being part of it.
pub(super) fn is_padding(c: char) -> bool {
    c.is_whitespace() || c == '"' || SEPARATORS.contains(&c)
}

/// The line's first separator outside quotes. Tabs that only indent or align do not count.
pub(super) fn separator(line: &str) -> Option<char> {
    let unquoted: String = line.split('"').step_by(2).collect::<Vec<_>>().join("_");
    let mut rest = unquoted.trim().chars().skip_while(|c| !SEPARATORS.contains(c));
    let first = rest.next()?;
    let after_tabs = rest.find(|c| !c.is_whitespace());
    Some(after_tabs.filter(|c| first == '\t' && SEPARATORS.contains(c)).unwrap_or(first))
}

/// The trimmed cells, without the empty ones at the end.
///
/// CSV readers take a quote that follows a space as text, but people type `0, 16, "a, b"`.
pub(super) fn split(line: &str, separator: char) -> Result<Vec<String>, TraceProblem> {
    let mut cells = Vec::new();
    let mut cell = String::new();
    let mut blank = true;
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        if c == separator {
            cells.push(cell.trim().to_owned());
            cell.clear();
            blank = true;
        } else if c == '"' && blank {
            loop {
                match chars.next().ok_or(TraceProblem::OpenQuote)? {
                    '"' if chars.next_if_eq(&'"').is_none() => break,
                    c => cell.push(c),
                }
            }
            blank = false;
        } else {
            cell.push(c);
            blank &= c.is_whitespace();
        }
    }
    cells.push(cell.trim().to_owned());
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    Ok(cells)
}

/// Whether the text was meant as a number, valid or not.
pub(super) fn looks_numeric(text: &str) -> bool {
    text.chars().find(|c| c.is_alphanumeric()).is_some_and(char::is_numeric)
}

/// Reads a whole number in any spelling that has only one meaning.
pub(super) fn integer(cell: &str, what: &'static str) -> Result<i64, TraceProblem> {
    if cell.is_empty() {
        return Err(TraceProblem::Missing(what));
    }
    let text = || excerpt(cell);
    let (sign, magnitude) = match cell.strip_prefix(['-', '\u{2212}']) {
        Some(magnitude) => ("-", magnitude),
        None => ("", cell.strip_prefix('+').unwrap_or(cell)),
    };
    if let Some(value) = scientific(magnitude) {
        return match value {
            SPREADSHEETS_ROUND_FROM.. => Err(TraceProblem::Rounded { what, text: text() }),
            _ if value.fract() == 0.0 => integer(&format!("{sign}{value}"), what),
            _ => Err(TraceProblem::NotANumber { what, text: text() }),
        };
    }
    let decimal = magnitude.rsplit_once(['.', ',']).and_then(|(whole, fraction)| {
        let mark = &magnitude[whole.len()..=whole.len()];
        (is_digits(fraction) && !whole.contains(mark)).then_some((ungroup(whole)?, fraction))
    });
    let digits = match (ungroup(magnitude), decimal) {
        (Some(_), Some(_)) => return Err(TraceProblem::AmbiguousNumber { what, text: text() }),
        (Some(digits), None) => digits,
        (None, Some((digits, fraction))) if fraction.bytes().all(|digit| digit == b'0') => digits,
        (None, Some(_)) if what == TIMESTAMP => return Err(TraceProblem::Fraction(text())),
        (None, _) => return Err(TraceProblem::NotANumber { what, text: text() }),
    };
    format!("{sign}{digits}").parse().map_err(|_| TraceProblem::OutOfRange { what, text: text() })
}

pub(super) const TIMESTAMP: &str = "timestamp";
pub(super) const SM_COUNT: &str = "SM count";

/// From here on, a spreadsheet saves a number as `1.23457E+11` without being asked to.
const SPREADSHEETS_ROUND_FROM: f64 = 1e11;

fn scientific(text: &str) -> Option<f64> {
    let plausible = text.starts_with(|c: char| c.is_ascii_digit()) && text.contains(['e', 'E']);
    plausible.then(|| text.replace(',', ".").parse().ok())?
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The digits of `1234567`, or of `1,234,567` with any one of the usual marks.
fn ungroup(text: &str) -> Option<String> {
    let Some(mark) = text.chars().find(|c| !c.is_ascii_digit()) else {
        return is_digits(text).then(|| text.to_owned());
    };
    let (first, rest) = text.split_once(mark)?;
    let grouped = ",._ '\u{2019}\u{a0}\u{2009}\u{202f}".contains(mark)
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.split(mark).all(|group| group.len() == 3 && is_digits(group));
    grouped.then(|| text.replace(mark, ""))
}
