//! From text to rows, in either version.

use super::cells::{self, SM_COUNT, TIMESTAMP};
use super::columns::{self, Columns};
use super::directives::{self, Directives};
use super::error::excerpt;
use super::{Clock, TimeUnit, Trace, TraceError, TraceProblem, TraceRow};

/// A line that is neither empty nor a comment.
#[derive(Clone, Copy)]
struct Line<'a> {
    number: usize,
    text: &'a str,
}

pub(super) fn trace(text: &str) -> Result<Trace, TraceError> {
    let mut directives = Directives::default();
    let mut lines = Vec::new();
    for (text, number) in text.lines().zip(1..) {
        if let Some(comment) = directives::comment(text) {
            directives.read(comment, number).map_err(|problem| problem.on(number))?;
        } else if !text.chars().all(cells::is_padding) {
            lines.push(Line { number, text });
        }
    }
    let first_row = lines.iter().find(|line| cells::looks_numeric(line.text));
    let separator = cells::separator(first_row.or(lines.last()).ok_or(TraceProblem::NoRows)?.text);
    // Both versions allow tabs. Where both fit, they give the same steps.
    let plain = || directives.first_line.is_none() && lines.iter().all(is_version_1);
    let trace = match separator {
        Some(separator) if separator != '\t' || !plain() => {
            version_2(&lines, separator, directives)?
        }
        _ => version_1(&lines, directives)?,
    };
    if trace.rows.is_empty() {
        return Err(TraceProblem::NoRows.into());
    }
    Ok(trace)
}

fn is_version_1(line: &Line) -> bool {
    line.text.split_whitespace().map(|word| word.parse::<i64>().is_ok()).eq([true; 3])
}

fn version_1(lines: &[Line], directives: Directives) -> Result<Trace, TraceError> {
    let mut rows = Vec::new();
    for line in lines {
        let mut read = || {
            let words: Vec<&str> = line.text.split_whitespace().take(4).collect();
            let ([timestamp, sm_count, duration], true) =
                (&words[..], cells::looks_numeric(line.text))
            else {
                return Err(TraceProblem::NotARow(excerpt(line.text)));
            };
            let timestamp = cells::integer(timestamp, TIMESTAMP)?;
            let sm_count = cells::integer(sm_count, SM_COUNT)?;
            cells::integer(duration, "duration")?;
            push(&mut rows, line.number, (timestamp, sm_count, None))
        };
        read().map_err(|problem| problem.on(line.number))?;
    }
    if let Some(line) = directives.first_line {
        return Err(TraceProblem::DirectiveInVersion1.on(line));
    }
    let (unit, warnings) = (TimeUnit::Microseconds, directives.warnings);
    Ok(Trace { version: 1, stated_clock: None, unit, rows, warnings })
}

fn version_2(
    lines: &[Line],
    separator: char,
    mut directives: Directives,
) -> Result<Trace, TraceError> {
    let header = find_header(lines, separator);
    let columns = match &header {
        Some((line, names)) => Columns::from_header(names).map_err(|problem| problem.on(*line))?,
        None => Columns::usual(),
    };
    let mut rows = Vec::new();
    for line in lines {
        let mut read = || {
            let row = cells::split(line.text, separator)?;
            let filled = row.iter().filter(|cell| !cell.is_empty()).count();
            let numeric = row.iter().any(|cell| cells::looks_numeric(cell));
            match &header {
                Some((number, _)) if *number == line.number => Ok(()),
                Some((number, _)) if *number > line.number && rows.is_empty() && !numeric => {
                    let title = excerpt(line.text.trim_matches(cells::is_padding));
                    directives.warn(line.number, format!("{title:?} is skipped as a title"));
                    Ok(())
                }
                Some((number, _)) if !numeric && columns::names_both(&row) => {
                    Err(TraceProblem::SecondHeader(*number))
                }
                _ if filled == 1 && !line.text.contains(separator) => {
                    Err(TraceProblem::NotARow(excerpt(line.text)))
                }
                _ => push(&mut rows, line.number, columns.read(&row)?),
            }
        };
        read().map_err(|problem| problem.on(line.number))?;
    }
    let unit = directives.unit.unwrap_or(TimeUnit::Microseconds);
    let stated_clock = directives.clock.or(columns.clock());
    if let Some((line, _)) = header.filter(|_| stated_clock != Some(Clock::Step)) {
        columns.check_unit(unit).map_err(|problem| problem.on(line))?;
    }
    Ok(Trace { version: 2, stated_clock, unit, rows, warnings: directives.warnings })
}

/// A row that names both columns is the header wherever it stands. Other names must come first.
fn find_header(lines: &[Line], separator: char) -> Option<(usize, Vec<String>)> {
    let names = |line: &Line| {
        let names = cells::split(line.text, separator).ok()?;
        columns::may_be_header(&names).then_some((line.number, names))
    };
    let mut candidates = lines.iter().filter(|line| !cells::looks_numeric(line.text));
    candidates
        .find_map(|line| names(line).filter(|(_, names)| columns::names_both(names)))
        .or_else(|| names(lines.first()?))
}

fn push(
    rows: &mut Vec<TraceRow>,
    line: usize,
    (timestamp, sm_count, tag): (i64, i64, Option<String>),
) -> Result<(), TraceProblem> {
    if sm_count < 1 {
        return Err(TraceProblem::NoSms(sm_count));
    }
    let sm_count = u32::try_from(sm_count)
        .map_err(|_| TraceProblem::OutOfRange { what: SM_COUNT, text: sm_count.to_string() })?;
    if let Some(last) = rows.last().filter(|last| last.timestamp > timestamp) {
        let (previous, previous_line) = (last.timestamp, last.line);
        return Err(TraceProblem::Decreasing { timestamp, previous, previous_line });
    }
    rows.push(TraceRow { line, timestamp, sm_count, tag });
    Ok(())
}
