//! Counts and lists in messages.

use std::fmt::Display;

/// A longer list ends with a count.
const MOST_LISTED: usize = 8;

/// "a, b and c", or the first few "and 90 more".
pub fn some_of(items: impl ExactSizeIterator<Item: Display>) -> String {
    let more = items.len().saturating_sub(MOST_LISTED);
    let mut words: Vec<_> = items.take(MOST_LISTED).map(|item| item.to_string()).collect();
    words.extend((more > 0).then(|| format!("{more} more")));
    match words.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => words.concat(),
    }
}

/// "1 rank", or "2 ranks".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// With one decimal, and at most 100%: the calls of several threads can add up to more than a run.
pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", if whole > 0.0 { (100.0 * part / whole).min(100.0) } else { 0.0 })
}
