//! Who serves a call, and by which algorithm. Only facts that all ranks share go in: the settings,
//! the votes, and the block length of a plain alltoall.

use std::ops::RangeInclusive;

use sidestep_transport::Direction;

use super::roster::Roster;
use super::transports::Fallback;
use crate::args::{CollArgs, Form};
use crate::schedule::{Estimate, Nodes, Relaying};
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

impl Way {
    /// Whether it needs links beyond those to each rank's partners.
    pub(crate) fn needs_all_links(self, nodes: &Nodes) -> bool {
        !matches!(self, Self::Relayed(relaying) if relaying.keeps_to_partners(nodes))
    }
}

/// Who serves a call of an MPI program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    /// This team.
    Sidestep,
    /// The host MPI.
    Host,
    /// The host MPI too, as the adapters have no room for the links that the call needs.
    Unlinked,
    /// A new team, as this one lacks links. A failure to make them in the call would fail the
    /// call, whereas one in set-up leaves it to the host MPI.
    Rejoin,
}

pub(crate) struct Selector {
    /// What `SIDESTEP_BY_SIZE` says for this team. It wins over `steps`.
    ruled: Vec<(RangeInclusive<usize>, Way)>,
    /// The way of plain alltoalls up to each block length, the shortest first.
    steps: Vec<(usize, Way)>,
    /// The way of longer ones, and of the v and w forms, whose lengths each rank knows only in part.
    rest: Option<Direction>,
    left_to_host: Vec<RangeInclusive<usize>>,
    /// Who serves a call that needs every pair linked.
    for_all_links: Selection,
    /// Every call is this team's.
    takes_all: bool,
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
        Self {
            ruled,
            steps,
            rest,
            takes_all: left_to_host.is_empty(),
            left_to_host,
            for_all_links: Selection::Sidestep,
        }
    }

    /// For a team that has voted, and that `lacks_links` or has them all.
    pub(crate) fn for_team(settings: &Settings, roster: &Roster, lacks_links: bool) -> Self {
        let mut selector = Self::new(settings, &roster.nodes);
        // The host's times on host memory say nothing where the ranks expect CUDA memory.
        selector.left_to_host.retain(|_| !roster.has_cuda);
        selector.for_all_links = match roster.fallback {
            _ if roster.shortage.is_some() => Selection::Unlinked,
            Fallback::HostMpi if lacks_links => Selection::Rejoin,
            _ => Selection::Sidestep,
        };
        selector.takes_all =
            selector.for_all_links == Selection::Sidestep && selector.left_to_host.is_empty();
        selector
    }

    #[inline(always)]
    pub(crate) fn takes_all(&self) -> bool {
        self.takes_all
    }

    pub(crate) fn select(&self, roster: &Roster, args: &CollArgs<'_>) -> Selection {
        let (send, recv) = args.pair(roster.rank);
        let is_plain = args.form() == Form::Even && !roster.has_cuda;
        if is_plain && self.prefers_host(send.len()) {
            // This rank's own lengths differ, and the team can say so.
            return if send.len() == recv.len() { Selection::Host } else { Selection::Sidestep };
        }
        let needs_links =
            !is_plain || send.len() > 0 && self.for_even(send.len()).needs_all_links(&roster.nodes);
        if needs_links { self.for_all_links } else { Selection::Sidestep }
    }

    #[inline(always)]
    pub(crate) fn way(&self, args: &CollArgs<'_>, rank: usize) -> Way {
        match args.form() {
            Form::Even => self.for_even(args.pair(rank).0.len()),
            Form::Listed | Form::AtMost => self.for_listed(),
        }
    }

    #[inline(always)]
    pub(crate) fn for_even(&self, block_len: usize) -> Way {
        if let Some((_, way)) = self.ruled.iter().find(|(it, _)| it.contains(&block_len)) {
            return *way;
        }
        let step = self.steps.iter().find(|(longest, _)| block_len <= *longest);
        step.map_or(self.for_listed(), |(_, way)| *way)
    }

    fn prefers_host(&self, block_len: usize) -> bool {
        self.left_to_host.iter().any(|lengths| lengths.contains(&block_len))
    }

    pub(crate) fn ever_prefers_host(&self) -> bool {
        !self.left_to_host.is_empty() || self.for_all_links == Selection::Unlinked
    }

    #[inline]
    fn for_listed(&self) -> Way {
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
