//! Reads the rules: `8 ranks on 1 node: 1-256 bruck, 1M-16M host; any: 64K- get`.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use sidestep_util::syntax::{OneOf, Syntax};
use sidestep_util::units::{size, switch};

use super::{Choice, Rule, Shape, SizeRules};
use crate::settings::{Algorithm, SettingError};

pub(in crate::settings) struct RuleList;

impl RuleList {
    pub(in crate::settings) const VARIABLE: &str = "SIDESTEP_BY_SIZE";
}

impl Syntax<SizeRules> for RuleList {
    fn accepts(&self) -> String {
        "none, or rules such as 8 ranks on 1 node: 1-256 bruck, 1M-16M host; any: 64K- get".into()
    }

    fn read(&self, text: &OsStr) -> Option<SizeRules> {
        read(text.to_str()?).ok()
    }

    fn objection(&self, text: &OsStr) -> Option<String> {
        read(text.to_str()?).err()
    }

    fn show(&self, value: &SizeRules) -> String {
        value.to_string()
    }
}

impl FromStr for SizeRules {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        read(text).map_err(|cause| SettingError::because(RuleList::VARIABLE, text.as_ref(), cause))
    }
}

fn read(text: &str) -> Result<SizeRules, String> {
    let mut rules = SizeRules::default();
    let (mut shape, mut is_first) = (Shape::Any, true);
    // Word processors turn a hyphen between numbers into a dash.
    let text = text.to_lowercase().replace(['–', '—', '−'], "-");
    for group in text.split([';', '\n']).filter(|group| !group.trim().is_empty()) {
        for (index, item) in group.split(',').enumerate() {
            let item = match item.split_once(':') {
                Some((teams, rest)) => {
                    shape = read_shape(teams)?;
                    rest.trim()
                }
                // It could be meant for the shape before, or for all.
                None if index == 0 && !is_first && shape != Shape::Any => {
                    return Err(format!(
                        "{:?} has no shape; join it to the rules before with a comma, or put \
                         `any:` in front",
                        item.trim()
                    ));
                }
                None => item.trim(),
            };
            is_first = false;
            if !matches!(item, "" | "none") && switch(item) != Some(false) {
                rules.add(shape, read_rule(item)?)?;
            }
        }
    }
    Ok(rules)
}

fn read_shape(text: &str) -> Result<Shape, String> {
    let shape = match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["any"] => Some(Shape::Any),
        [ranks, "rank" | "ranks", "on", nodes, "node" | "nodes"] => {
            let counts = ranks.parse().ok().zip(nodes.parse().ok());
            counts.map(|(ranks, nodes)| Shape::Exactly { ranks, nodes })
        }
        _ => None,
    };
    shape.ok_or_else(|| {
        format!("{:?} is not a shape: expected `any`, or such as `8 ranks on 2 nodes`", text.trim())
    })
}

fn read_rule(text: &str) -> Result<Rule, String> {
    let (sizes, name) = text.rsplit_once(char::is_whitespace).ok_or_else(|| {
        format!("{text:?} is not a rule: expected sizes and a choice, such as `1-256 bruck`")
    })?;
    let choice = match OneOf(&Algorithm::NAMES).read(name.as_ref()) {
        Some(algorithm) => Choice::Run(algorithm),
        None if name == "host" => Choice::Host,
        None => {
            let names = Algorithm::NAMES.iter().filter(|(_, it)| *it != Algorithm::Auto);
            let names = names.map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            return Err(format!("{name:?} is not a choice: expected {names} or host"));
        }
    };
    let range = read_range(sizes).ok_or_else(|| {
        format!("{:?} is not a range of sizes: expected such as 8, 1-256 or 64K-", sizes.trim())
    })?;
    Ok((range, choice))
}

fn read_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let end = |text: &str, open| {
        if text.trim().is_empty() { Some(open) } else { size(text)?.try_into().ok() }
    };
    Some(end(first, 0)?..=end(last, usize::MAX)?)
}
