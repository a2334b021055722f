//! Which algorithm a call takes. Only facts that all ranks share go in: the settings, the nodes,
//! and the block length of a plain alltoall.

use std::ops::RangeInclusive;

use sidestep_transport::Direction;

use crate::schedule::estimate::Estimate;
use crate::schedule::{Nodes, Relaying};
use crate::settings::Choice;
use crate::{Algorithm, Settings};

/// On one node of up to this many ranks, the rule comes from measurements and not from estimates.
const SMALL_NODE: usize = 32;
/// Beyond this a block's own bytes cost far more than its messages, so relaying can only lose.
const LONGEST_RELAYED: usize = 16 << 10;

/// How the blocks of one call travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// With the side that should move long blocks. `None` is a get on a node, and a put elsewhere.
    Direct(Option<Direction>),
    Relayed(Relaying),
}

pub(crate) struct Selector {
    /// What `SIDESTEP_BY_SIZE` says for this team. It wins over `steps`.
    ruled: Vec<(RangeInclusive<usize>, Way)>,
    /// The way of plain alltoalls up to each block length, the shortest first.
    steps: Vec<(usize, Way)>,
    /// The way of longer ones, and of the v and w forms, whose lengths each rank knows only in part.
    rest: Option<Direction>,
    left_to_host: Vec<RangeInclusive<usize>>,
}

impl Selector {
    pub(crate) fn new(settings: &Settings, nodes: &Nodes) -> Self {
        let (steps, rest) = match (settings.algorithm(), way_of(settings.algorithm())) {
            (Algorithm::Auto, _) => (automatic_steps(nodes), None),
            (_, Way::Direct(direction)) => (Vec::new(), direction),
            (_, relayed) => (vec![(usize::MAX, relayed)], None),
        };
        let (mut ruled, mut left_to_host) = (Vec::new(), Vec::new());
        if settings.algorithm() == Algorithm::Auto {
            for (lengths, choice) in settings.by_size().for_shape(nodes.ranks(), nodes.count()) {
                match choice {
                    Choice::Run(algorithm) => ruled.push((lengths, way_of(algorithm))),
                    Choice::Host => left_to_host.push(lengths),
                }
            }
        }
        Self { ruled, steps, rest, left_to_host }
    }

    #[inline(always)]
    pub(crate) fn for_even(&self, block_len: usize) -> Way {
        if let Some((_, way)) = self.ruled.iter().find(|(it, _)| it.contains(&block_len)) {
            return *way;
        }
        let step = self.steps.iter().find(|(longest, _)| block_len <= *longest);
        step.map_or(self.for_listed(), |(_, way)| *way)
    }

    #[inline]
    pub(crate) fn prefers_host(&self, block_len: usize) -> bool {
        self.left_to_host.iter().any(|lengths| lengths.contains(&block_len))
    }

    pub(crate) fn ever_prefers_host(&self) -> bool {
        !self.left_to_host.is_empty()
    }

    #[inline]
    pub(crate) fn for_listed(&self) -> Way {
        Way::Direct(self.rest)
    }
}

fn way_of(algorithm: Algorithm) -> Way {
    match algorithm {
        Algorithm::Auto | Algorithm::Direct => Way::Direct(None),
        Algorithm::Put => Way::Direct(Some(Direction::Put)),
        Algorithm::Get => Way::Direct(Some(Direction::Get)),
        Algorithm::Bruck => Way::Relayed(Relaying::Bruck),
        Algorithm::Node => Way::Relayed(Relaying::Node),
    }
}

/// The way with the least estimate, at lengths a sixteenth apart or less. Eager limits are among
/// them, as those are where estimates leap.
fn automatic_steps(nodes: &Nodes) -> Vec<(usize, Way)> {
    if nodes.count() == 1 && nodes.ranks() <= SMALL_NODE {
        return Vec::new();
    }
    let mut ways = vec![(Way::Direct(None), Estimate::direct(nodes))];
    let relayings = [Relaying::Bruck, Relaying::Node].into_iter();
    let relayings = relayings.filter(|relaying| relaying.keeps_to_partners(nodes));
    ways.extend(relayings.map(|it| (Way::Relayed(it), Estimate::relayed(it, nodes))));
    let lens =
        std::iter::successors(Some(1usize), |len| Some(len + (1 << len.ilog2() >> 4).max(1)));
    let mut steps = Vec::new();
    for len in lens.take_while(|&len| len <= LONGEST_RELAYED) {
        let times = ways.iter().map(|(way, estimate)| (*way, estimate.time(len)));
        let (best, _) =
            times.min_by(|one, other| one.1.total_cmp(&other.1)).expect("direct is one");
        steps.pop_if(|(_, way)| *way == best);
        steps.push((len, best));
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_by_size_steer_plain_calls_unless_an_algorithm_is_forced() {
        use sidestep_transport::Direction::{Get, Put};

        let rules = "4 ranks on 2 nodes: 8-16 bruck, 1K host; any: 16-2K put";
        let selector = |algorithm, nodes: [u8; 4]| {
            let settings = Settings::builder().algorithm(algorithm).by_size(rules.parse().unwrap());
            Selector::new(&settings.build().unwrap(), &Nodes::new(nodes))
        };
        let (bruck, put) = (Way::Relayed(Relaying::Bruck), Way::Direct(Some(Put)));

        let own = selector(Algorithm::Auto, [0, 0, 1, 1]);
        assert_eq!([8, 16, 17, 2048].map(|len| own.for_even(len)), [bruck, bruck, put, put]);
        assert_eq!([own.for_even(1 << 20), own.for_listed()], [Way::Direct(None); 2]);
        assert_eq!([1023, 1024, 1025].map(|len| own.prefers_host(len)), [false, true, false]);

        let other = selector(Algorithm::Auto, [0; 4]);
        assert_eq!((other.for_even(16), other.ever_prefers_host()), (put, false));
        let forced = selector(Algorithm::Get, [0, 0, 1, 1]);
        assert_eq!(
            (forced.for_even(16), forced.ever_prefers_host()),
            (Way::Direct(Some(Get)), false)
        );
    }
}
