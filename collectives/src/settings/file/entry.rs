//! One line of a settings file.

use sidestep_util::text::trimmed;

use crate::settings::table::PREFIX;

const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

/// `name = value  # comment`, without quotes.
#[derive(Debug, PartialEq)]
pub(super) struct Entry<'a> {
    pub(super) name: &'a str,
    pub(super) value: &'a str,
    /// From its `#` on, or empty.
    pub(super) comment: &'a str,
}

impl<'a> Entry<'a> {
    /// `None` for a blank line or a comment. An error never quotes the line, which may be a secret.
    pub(super) fn read(line: &'a str) -> Result<Option<Self>, &'static str> {
        let line = trimmed(line);
        if line.is_empty() || line.starts_with(['#', ';']) || line.starts_with("//") {
            return Ok(None);
        }
        let no_entry = "expected `NAME = value`, or a comment that starts with #";
        let (name, rest) = line.split_once(['=', ':']).ok_or(no_entry)?;
        let name = match name.split_once(char::is_whitespace) {
            Some((word, name)) if word.eq_ignore_ascii_case("export") => name,
            _ => name,
        };
        let name = quoted(trimmed(name)).map_or(trimmed(name), |(name, _)| name);
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c)) {
            return Err(no_entry);
        }
        let (value, comment) = if QUOTES.iter().any(|&(open, _)| trimmed(rest).starts_with(open)) {
            quoted(trimmed(rest)).ok_or("a quote is not closed")?
        } else {
            // As in a shell, a # inside a word is part of it.
            let starts_comment = |&at: &usize| rest[..at].ends_with(char::is_whitespace);
            let start = rest.match_indices('#').map(|(at, _)| at).find(starts_comment);
            rest.split_at(start.unwrap_or(rest.len()))
        };
        let (value, comment) = (trimmed(value), trimmed(comment));
        if !comment.is_empty() && !comment.starts_with('#') {
            return Err("there is text after the closing quote");
        }
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return Err("the value is not in UTF-8; save the file as that");
        }
        Ok(Some(Self { name, value, comment }))
    }

    /// The name in capitals and with underscores, without `SIDESTEP_`.
    pub(super) fn stem(&self) -> String {
        let name = self.name.to_ascii_uppercase().replace(['-', '.', ' '], "_");
        name.strip_prefix(PREFIX).unwrap_or(&name).into()
    }
}

/// What is inside the quotes that `text` starts with, and what follows them.
fn quoted(text: &str) -> Option<(&str, &str)> {
    QUOTES.iter().find_map(|&(open, close)| text.strip_prefix(open)?.split_once(close))
}
