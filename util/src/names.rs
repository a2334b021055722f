//! Names as people type and mistype them.

use crate::QuietFloats;

/// A name without its case, and without what separates its words.
pub fn fold(name: &str) -> String {
    name.to_lowercase().replace(|c: char| c.is_whitespace() || "-_".contains(c), "")
}

/// The name that was most likely meant, or "" if there are none.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> &'a str {
    let _quiet = QuietFloats::enter();
    // The search is quadratic, and no real name is this long.
    let typed = format!("{:.64}", fold(typed));
    let likeness = |name: &str| {
        // Edit distance finds slips of the finger; shared letter pairs find missing words.
        strsim::normalized_damerau_levenshtein(&typed, name) + strsim::sorensen_dice(&typed, name)
    };
    let scored = names.into_iter().map(|name| (likeness(&fold(name)), name));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map_or("", |(_, name)| name)
}

/// Whether the two differ by at most one wrong, missing, extra or swapped letter.
pub fn is_typo(typed: &str, name: &str) -> bool {
    typed.len() <= 2 * name.len() && strsim::osa_distance(typed, name) <= 1
}
