//! Who serves a call, and by which algorithm. Only facts that all ranks share go in: the settings,
//! the votes, and the block length of a plain alltoall or the longest block of another.

use std::ops::RangeInclusive;

use sidestep_transport::Direction;

use super::roster::Roster;
use super::transports::Fallback;
use crate::args::{CollArgs, Form};
use crate::schedule::{Estimate, Nodes, Poster, Reach, Relaying};
use crate::settings::Choice;
use crate::{Algorithm, Settings};

/// On one node of up to this many ranks, the rule comes from measurements and not from estimates.
const SMALL_NODE: usize = 32;
/// Beyond this a block's own bytes cost far more than its messages, so relaying serves only to save links.
const LONGEST_RELAYED: usize = 16 << 10;
/// Stands for all longer blocks in an estimate.
const LONG_BLOCK: usize = 1 << 20;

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

/// A pass of a v or w call, in which each block's lengths travel with room for this many of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Labelling {
    pub relaying: Relaying,
    pub room: usize,
}

impl Labelling {
    /// What the lengths take.
    pub(crate) const LABEL: usize = 16;
}

/// What the choice knows of a team.
#[derive(Clone, Copy)]
pub(crate) struct Topology<'a> {
    pub nodes: &'a Nodes,
    pub poster: Poster,
    pub reach: Reach,
    /// Set-up has left out links that a later call may make.
    pub lacks_links: bool,
}

impl<'a> Topology<'a> {
    /// With hardware adapters, and every link.
    #[cfg(any(test, feature = "sim"))]
    pub(crate) fn of(nodes: &'a Nodes) -> Self {
        Self { nodes, poster: Poster::Adapter, reach: Reach::All, lacks_links: false }
    }

    fn has_room_for(&self, way: Way) -> bool {
        let is_lanes = way == Way::Relayed(Relaying::Lanes);
        self.reach >= if is_lanes { Reach::Lanes } else { Reach::All }
            || !way.needs_all_links(self.nodes)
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
    /// The way of longer ones, and of the v and w calls that are not relayed.
    rest: Option<Direction>,
    /// Likewise for v and w calls, by their longest block, while each block can have room for that.
    padded: Vec<(usize, Relaying)>,
    /// For longer ones, unless they go directly.
    unpadded: Option<Relaying>,
    greets: bool,
    left_to_host: Vec<RangeInclusive<usize>>,
    /// Who serves a call that needs every pair linked.
    for_all_links: Selection,
    /// Every call is this team's.
    takes_all: bool,
}

impl Selector {
    pub(crate) fn new(settings: &Settings, topology: Topology<'_>) -> Self {
        let (nodes, is_auto) = (topology.nodes, settings.algorithm() == Algorithm::Auto);
        let (mut ruled, mut left_to_host) = (Vec::new(), Vec::new());
        if is_auto {
            for (lengths, choice) in settings.by_size().for_shape(nodes.ranks(), nodes.count()) {
                match choice {
                    Choice::Run(algorithm) => ruled.push((lengths, way_of(algorithm))),
                    Choice::Host => left_to_host.push(lengths),
                }
            }
        }
        ruled.retain(|(_, way)| topology.has_room_for(*way));
        let forced =
            Some(way_of(settings.algorithm())).filter(|&it| !is_auto && topology.has_room_for(it));
        let is_free = is_auto && ruled.is_empty() && left_to_host.is_empty();
        let (ways, greets) = match forced {
            Some(way) => (Ways::new([way], topology, true), true),
            None => Ways::automatic(topology, is_free),
        };
        let unpadded = match ways.best(LONG_BLOCK) {
            Way::Relayed(relaying) if !ways.has_direct() && nodes.count() > 1 => Some(relaying),
            _ => None,
        };
        Self {
            ruled,
            steps: ways.steps(),
            rest: if let Some(Way::Direct(direction)) = forced { direction } else { None },
            padded: ways.padded(topology),
            unpadded,
            greets,
            takes_all: left_to_host.is_empty(),
            left_to_host,
            for_all_links: Selection::Sidestep,
        }
    }

    /// For a team that has voted, and that `lacks_links` or has them all.
    pub(crate) fn for_team(settings: &Settings, roster: &Roster, lacks_links: bool) -> Self {
        let mut selector = Self::new(
            settings,
            Topology {
                nodes: &roster.nodes,
                poster: roster.poster,
                reach: roster.reach,
                lacks_links,
            },
        );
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

    /// The pass for a v or w call whose longest block on any rank is `longest`, if that is relayed.
    pub(crate) fn labelling(&self, longest: usize) -> Option<Labelling> {
        match self.padded.iter().find(|(most, _)| longest <= *most) {
            Some(&(_, relaying)) => Some(Labelling { relaying, room: longest }),
            None => self.unpadded.map(|relaying| Labelling { relaying, room: 0 }),
        }
    }

    /// The longest block with which a v or w call is relayed, if others are direct.
    pub(crate) fn longest_padded(&self) -> usize {
        self.padded.last().map_or(0, |(most, _)| *most)
    }

    /// Whether gathering by node must meet the neighbouring ranks, as they might have gone another way.
    pub(crate) fn greets(&self) -> bool {
        self.greets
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

/// The ways that a team chooses among.
struct Ways(Vec<(Way, Estimate)>);

impl Ways {
    fn new(ways: impl IntoIterator<Item = Way>, topology: Topology<'_>, greets: bool) -> Self {
        let estimate = |way| match way {
            Way::Direct(_) => Estimate::direct(topology.nodes, topology.poster),
            Way::Relayed(relaying) => {
                Estimate::relayed(relaying, topology.nodes, topology.poster, greets)
            }
        };
        Self(ways.into_iter().map(|way| (way, estimate(way))).collect())
    }

    /// Also says whether gathering must greet. `is_free` says that no rule adds another way.
    fn automatic(topology: Topology<'_>, is_free: bool) -> (Self, bool) {
        let [bruck, node, lanes] =
            [Relaying::Bruck, Relaying::Node, Relaying::Lanes].map(Way::Relayed);
        let (direct, nodes) = (Way::Direct(None), topology.nodes);
        if nodes.count() == 1 && nodes.ranks() <= SMALL_NODE {
            return (Self::new([direct], topology, true), true);
        }
        let long = if topology.reach == Reach::All { direct } else { lanes };
        let ways = [long, bruck, node].into_iter().filter(|&way| topology.has_room_for(way));
        let ways = ways.filter(|&way| way == long || !way.needs_all_links(nodes));
        // Greetings would be most of the messages. Without Bruck's algorithm none are needed.
        let may_spare =
            is_free && topology.poster == Poster::Kernel && long == direct && !topology.lacks_links;
        if may_spare && Self::new(ways.clone(), topology, false).best(1) == node {
            return (Self::new([direct, node], topology, false), false);
        }
        (Self::new(ways, topology, true), true)
    }

    fn has_direct(&self) -> bool {
        self.0.iter().any(|(way, _)| matches!(way, Way::Direct(_)))
    }

    fn best(&self, len: usize) -> Way {
        let times = self.0.iter().map(|(way, estimate)| (*way, estimate.time(len)));
        times.min_by(|one, other| one.1.total_cmp(&other.1)).expect("there is always a way").0
    }

    fn steps(&self) -> Vec<(usize, Way)> {
        let mut steps = match self.0.len() {
            1 => Vec::new(),
            _ => steps(|len| Some(self.best(len))),
        };
        steps.extend((!self.has_direct()).then(|| (usize::MAX, self.best(LONG_BLOCK))));
        steps
    }

    /// Most blocks may be empty, so padding must beat a direct call that carries nothing. Where
    /// there is none, it must beat a second pass.
    fn padded(&self, topology: Topology<'_>) -> Vec<(usize, Relaying)> {
        let best = |room: usize| {
            let len = Labelling::LABEL + room;
            let times = self.0.iter().filter_map(|(way, estimate)| match *way {
                Way::Relayed(it) if len <= estimate.longest_slice => Some((it, estimate.time(len))),
                _ => None,
            });
            times.min_by(|one, other| one.1.total_cmp(&other.1))
        };
        let Some((_, least)) = best(0).filter(|_| topology.nodes.count() > 1) else {
            return Vec::new();
        };
        let direct = Estimate::direct(topology.nodes, topology.poster).time(0);
        let most = if self.has_direct() { direct } else { direct.max(2.0 * least) };
        steps(|room| best(room).filter(|&(_, time)| time < most).map(|(relaying, _)| relaying))
    }
}

/// Each choice with the last length that it holds for, until there is none. The lengths are a
/// sixteenth apart or less. Eager limits are among them, as those are where estimates leap.
fn steps<T: PartialEq>(choose: impl Fn(usize) -> Option<T>) -> Vec<(usize, T)> {
    let lens =
        std::iter::successors(Some(1usize), |len| Some(len + (1 << len.ilog2() >> 4).max(1)));
    let lens = lens.take_while(|&len| len <= LONGEST_RELAYED);
    let mut steps = Vec::new();
    for (len, choice) in lens.map_while(|len| Some((len, choose(len)?))) {
        steps.pop_if(|(_, last)| *last == choice);
        steps.push((len, choice));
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
            Selector::new(&settings.build().unwrap(), Topology::of(&Nodes::new(nodes)))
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
