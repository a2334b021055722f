//! What a plain alltoall does, by the team's shape and the size of a block.

pub(super) mod parse;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use sidestep_util::syntax::{OneOf, Syntax};
use sidestep_util::units::Bytes;
use sidestep_util::words::counted;

use super::Algorithm;

const MOST_RULES: usize = 1024;

/// What a plain alltoall does, by the team's shape and the size of a block. It is parsed from, and
/// displays as, the text of `SIDESTEP_BY_SIZE`.
///
/// ```
/// let rules = "8 ranks on 1 node: 1-256 bruck; any: 64K- get".parse()?;
/// let settings = sidestep::Settings::builder().by_size(rules).build()?;
/// # Ok::<(), sidestep::SettingError>(())
/// ```
// Each list is sorted and has its like neighbours joined, so that equal rules are spelt alike.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SizeRules(BTreeMap<Shape, Vec<Rule>>);

/// Block sizes in bytes, and what to do with them. An open range ends at `usize::MAX`.
pub type Rule = (RangeInclusive<usize>, Choice);

/// The teams that some rules are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    /// Teams of just this shape.
    Exactly {
        /// The team's size.
        ranks: usize,
        /// How many nodes its ranks are on.
        nodes: usize,
    },
    /// All teams, at the sizes that the rules for their own shape leave out.
    Any,
}

/// Who makes a call, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// The host MPI, where there is one.
    Host,
    /// Sidestep. The algorithm is never `Auto`.
    Run(Algorithm),
}

// Hidden because the types are those of `raw`.
#[doc(hidden)]
impl SizeRules {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The rules for a team: in order, without overlaps, and never leaving size 0 to the host.
    pub fn for_shape(&self, ranks: usize, nodes: usize) -> Vec<Rule> {
        let of = |shape| self.0.get(&shape).map_or(&[][..], Vec::as_slice);
        let own = of(Shape::Exactly { ranks, nodes });
        let general = of(Shape::Any).iter().flat_map(|(sizes, choice)| {
            uncovered(sizes, own).into_iter().map(|sizes| (sizes, *choice))
        });
        joined(own.iter().cloned().chain(general).collect())
    }

    /// Fails if the rule is senseless, or overlaps another for the same shape.
    pub fn add(&mut self, shape: Shape, rule: Rule) -> Result<(), String> {
        let (spelt, (sizes, choice)) = (show_rule(&rule), rule);
        if matches!(shape, Shape::Exactly { ranks, nodes } if !(1..=ranks).contains(&nodes)) {
            return Err(format!("no team has {shape}"));
        }
        if sizes.is_empty() {
            return Err(format!("`{spelt}` ends before it starts"));
        }
        if choice == Choice::Run(Algorithm::Auto) {
            return Err(format!("`{spelt}` chooses nothing; leave it out"));
        }
        let least = if choice == Choice::Host { 1 } else { 0 };
        let sizes = least.max(*sizes.start())..=*sizes.end();
        if sizes.is_empty() {
            return Err("empty blocks cannot be left to the host".into());
        }
        if self.0.values().map(Vec::len).sum::<usize>() >= MOST_RULES {
            return Err(format!("there are more than {MOST_RULES} rules"));
        }
        let rules = self.0.entry(shape).or_default();
        if let Some(other) = rules.iter().find(|(other, _)| overlap(other, &sizes)) {
            return Err(format!(
                "`{}` and `{spelt}` overlap under `{shape}` (a range includes both its ends)",
                show_rule(other)
            ));
        }
        rules.push((sizes, choice));
        *rules = joined(std::mem::take(rules));
        Ok(())
    }

    /// Adds all the rules of `other`, with the errors of [`add`](Self::add).
    pub fn merge(&mut self, other: &Self) -> Result<(), String> {
        other.0.iter().try_for_each(|(&shape, rules)| {
            rules.iter().try_for_each(|rule| self.add(shape, rule.clone()))
        })
    }

    /// Drops the rules for `shape`, and says whether there were any.
    pub fn remove(&mut self, shape: Shape) -> bool {
        self.0.remove(&shape).is_some()
    }
}

fn overlap(a: &RangeInclusive<usize>, b: &RangeInclusive<usize>) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

/// The parts of `sizes` that none of the sorted `rules` covers.
fn uncovered(sizes: &RangeInclusive<usize>, rules: &[Rule]) -> Vec<RangeInclusive<usize>> {
    let (mut gaps, mut next) = (Vec::new(), *sizes.start());
    for (covered, _) in rules.iter().filter(|(covered, _)| overlap(covered, sizes)) {
        if next < *covered.start() {
            gaps.push(next..=covered.start() - 1);
        }
        if covered.end() >= sizes.end() {
            return gaps;
        }
        next = covered.end() + 1;
    }
    gaps.push(next..=*sizes.end());
    gaps
}

fn joined(mut rules: Vec<Rule>) -> Vec<Rule> {
    rules.sort_by_key(|(sizes, _)| *sizes.start());
    rules.dedup_by(|(sizes, choice), (before, chosen)| {
        let continues = choice == chosen && before.end() + 1 == *sizes.start();
        if continues {
            *before = *before.start()..=*sizes.end();
        }
        continues
    });
    rules
}

fn show_rule((sizes, choice): &Rule) -> String {
    let size = |bytes| Bytes(bytes as u64).exact().replace([' ', 'i', 'B'], "");
    match (*sizes.start(), *sizes.end()) {
        (first, usize::MAX) => format!("{}- {choice}", size(first)),
        (first, last) if first == last => format!("{} {choice}", size(first)),
        (first, last) => format!("{}-{} {choice}", size(first), size(last)),
    }
}

impl Display for SizeRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = self.0.iter().map(|(shape, rules)| {
            format!("{shape}: {}", rules.iter().map(show_rule).collect::<Vec<_>>().join(", "))
        });
        if self.is_empty() { f.pad("none") } else { f.pad(&Vec::from_iter(groups).join("; ")) }
    }
}

impl Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Exactly { ranks, nodes } = *self else { return f.write_str("any") };
        write!(f, "{} on {}", counted(ranks as u64, "rank"), counted(nodes as u64, "node"))
    }
}

impl Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("host"),
            Self::Run(algorithm) => f.pad(&OneOf(&Algorithm::NAMES).show(algorithm)),
        }
    }
}
