//! Why a trace was refused.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::TimeUnit;

/// Room for about a million rows.
pub(super) const MAX_BYTES: usize = 16 << 20;

/// A problem with a trace, and where it is.
#[derive(Debug)]
pub struct TraceError {
    path: Option<PathBuf>,
    line: Option<usize>,
    problem: TraceProblem,
}

/// What is wrong with a trace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum TraceProblem {
    #[error("cannot read the trace: {0}")]
    Unreadable(io::Error),
    #[error("a trace may hold at most {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("this is a workbook or an archive, not text; save the sheet as CSV")]
    Workbook,
    #[error("this is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV in UTF-8")]
    NotText,
    #[error("the trace has no rows; a row is a timestamp and an SM count, such as 0,16")]
    NoRows,
    #[error("a quote is not closed on this line; a cell cannot span lines")]
    OpenQuote,
    #[error(
        "{0:?} is not a row: write \"timestamp,SMs\" (version 2) or \"timestamp SMs duration\" \
         (version 1), the same way in all rows, and start a comment with #"
    )]
    NotARow(String),
    #[error(
        "the row has {found} cells, but the trace has {columns} columns; write numbers without \
         separators, and quote a tag that holds one"
    )]
    TooManyCells { found: usize, columns: usize },
    #[error("the {0} is missing")]
    Missing(&'static str),
    #[error("the {what} {text:?} is not a whole number in plain digits")]
    NotANumber { what: &'static str, text: String },
    #[error(
        "the {what} {text:?} is ambiguous, as its mark may set off thousands or decimals; write a \
         whole number in plain digits"
    )]
    AmbiguousNumber { what: &'static str, text: String },
    #[error("the timestamp {0:?} has a fraction; write whole numbers, in a smaller time_unit")]
    Fraction(String),
    #[error("the {what} {text:?} may have been rounded by a spreadsheet; write it in plain digits")]
    Rounded { what: &'static str, text: String },
    #[error("the {what} {text:?} is out of range")]
    OutOfRange { what: &'static str, text: String },
    #[error("the SM count is {0}, but must be at least 1")]
    NoSms(i64),
    #[error("the timestamp {timestamp} is less than line {previous_line}'s, {previous}")]
    Decreasing { timestamp: i64, previous: i64, previous_line: usize },
    #[error("a second column header; the first is on line {0}")]
    SecondHeader(usize),
    #[error(
        "cannot tell which columns hold the timestamp and the SM count; head one \"timestamp\" or \
         \"step\", and one \"num_sms\""
    )]
    UnclearColumns,
    #[error(
        "the column {column:?} is not in the trace's time_unit, {unit}; make them agree with a \
         line \"# time_unit=\" and us, ms or s"
    )]
    UnitsDiffer { column: String, unit: TimeUnit },
    #[error("{key} is {value:?}, but must be {accepted}")]
    BadDirective { key: &'static str, value: String, accepted: &'static str },
    #[error("there is no directive {found:?}; did you mean {meant}?")]
    MisspeltDirective { found: String, meant: &'static str },
    #[error("version 1 has no directives; separate the rows' cells with commas to use them")]
    DirectiveInVersion1,
}

impl TraceError {
    /// The line at fault, counted from 1, unless the fault is the whole file's.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// What is wrong.
    pub fn problem(&self) -> &TraceProblem {
        &self.problem
    }

    pub(super) fn in_file(self, path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..self }
    }
}

impl TraceProblem {
    pub(super) fn on(self, line: usize) -> TraceError {
        TraceError { path: None, line: Some(line), problem: self }
    }
}

impl From<TraceProblem> for TraceError {
    fn from(problem: TraceProblem) -> Self {
        Self { path: None, line: None, problem }
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}: ", path.display())?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        self.problem.fmt(f)
    }
}

impl std::error::Error for TraceError {}

/// As much of a user's text as a message should repeat.
pub(super) fn excerpt(text: &str) -> String {
    let text = text.trim();
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
