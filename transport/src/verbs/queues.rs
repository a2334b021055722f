//! Decides when a request may go to the adapter, so that no queue there can overflow.
//!
//! Each work request holds a place in its link's send queue and one in the shared completion queue,
//! signalled or not, because on failure every one of them is reported. A completion gives back the
//! places of all the link's earlier work requests too, so a request that nobody waits for may go
//! *silent*, without one. Silent ones hold under half of either queue, so the rest of the places come
//! back without a further post, and are enough for any request.

use std::collections::VecDeque;

use super::request::Request;
use crate::{LinkId, Token};

/// The most silent work requests in a row.
const LONGEST_SILENCE: usize = 15;

/// The requests of all links, from the caller's post until their completion.
pub(super) struct Queues {
    links: Vec<Queue>,
    /// The free places in the completion queue.
    room: usize,
    /// How many more of them may be held in silence.
    silent_room: usize,
    /// Places of abandoned links, whose entries may still lie in the completion queue.
    abandoned: usize,
    /// The links that have a backlog and perhaps room in their send queue, each once.
    turns: VecDeque<LinkId>,
}

#[derive(Default)]
struct Queue {
    backlog: VecDeque<Request>,
    /// Those that will yield a completion.
    posted: VecDeque<Posted>,
    /// The places in the send queue.
    depth: usize,
    used: usize,
    /// The places of the silent requests since the last of `posted`.
    silent: usize,
    has_answered: bool,
    has_turn: bool,
}

struct Posted {
    /// None once the caller has its completion, or if there is no caller.
    token: Option<Token>,
    /// Its own, and that of the silent requests before it.
    cost: usize,
}

fn under_half(places: usize) -> usize {
    (places - 1) / 2
}

impl Queues {
    pub(super) fn new(completion_capacity: usize) -> Self {
        let (links, turns) = Default::default();
        let silent_room = under_half(completion_capacity);
        Self { links, room: completion_capacity, silent_room, abandoned: 0, turns }
    }

    pub(super) fn add_link(&mut self, depth: usize) -> LinkId {
        self.links.push(Queue { depth, ..Queue::default() });
        LinkId(self.links.len() - 1)
    }

    pub(super) fn push(&mut self, link: LinkId, request: Request) {
        self.links[link.0].backlog.push_back(request);
        self.offer_turn(link);
    }

    fn offer_turn(&mut self, link: LinkId) {
        let queue = &mut self.links[link.0];
        if !queue.has_turn && !queue.backlog.is_empty() {
            queue.has_turn = true;
            self.turns.push_back(link);
        }
    }

    /// A request that fits now, and whether it is to yield a completion. From here it counts as posted.
    pub(super) fn next(&mut self) -> Option<(LinkId, Request, bool)> {
        loop {
            let link = *self.turns.front()?;
            let queue = &mut self.links[link.0];
            let cost = queue.backlog.front().map(Request::cost);
            let cost = cost.filter(|cost| queue.used + cost <= queue.depth);
            if cost.is_some_and(|cost| cost > self.room) {
                return None;
            }
            self.turns.pop_front();
            queue.has_turn = false;
            // A full send queue gets its next turn from its next completion.
            let Some(cost) = cost else { continue };
            let request = queue.backlog.pop_front()?;
            // Only a completion shows that a new link works.
            let is_silent = request.completes_when_posted
                && queue.has_answered
                && queue.silent + cost <= LONGEST_SILENCE.min(under_half(queue.depth))
                && cost <= self.silent_room;
            if is_silent {
                queue.silent += cost;
                self.silent_room -= cost;
            } else {
                let token = request.token.filter(|_| !request.completes_when_posted);
                queue.posted.push_back(Posted { token, cost: cost + queue.silent });
                self.silent_room += std::mem::take(&mut queue.silent);
            }
            queue.used += cost;
            self.room -= cost;
            self.offer_turn(link);
            return Some((link, request, !is_silent));
        }
    }

    /// Ends the link's oldest posted request, and returns its token if the caller awaits it.
    pub(super) fn complete(&mut self, link: LinkId) -> Option<Token> {
        let queue = &mut self.links[link.0];
        let Posted { token, cost } = queue.posted.pop_front()?;
        queue.has_answered = true;
        queue.used -= cost;
        self.room += cost;
        self.offer_turn(link);
        token
    }

    /// Ends every request of a link whose queue pair is gone, and returns their tokens.
    pub(super) fn abandon(&mut self, link: LinkId) -> impl Iterator<Item = Token> {
        let queue = &mut self.links[link.0];
        self.abandoned += std::mem::take(&mut queue.used);
        self.silent_room += std::mem::take(&mut queue.silent);
        let posted = queue.posted.drain(..).filter_map(|posted| posted.token);
        posted.chain(queue.backlog.drain(..).filter_map(|request| request.token))
    }

    /// To be called when the completion queue has just been found empty.
    pub(super) fn note_drained(&mut self) {
        self.room += std::mem::take(&mut self.abandoned);
    }

    pub(super) fn has_answered(&self, link: LinkId) -> bool {
        self.links[link.0].has_answered
    }

    /// Whether a completion is to come for the link.
    pub(super) fn is_busy(&self, link: LinkId) -> bool {
        !(self.links[link.0].posted.is_empty() && self.links[link.0].backlog.is_empty())
    }

    /// About how many of the link's work requests are not known to have arrived.
    pub(super) fn unfinished(&self, link: LinkId) -> usize {
        self.links[link.0].used + self.links[link.0].backlog.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::request::Transfer;
    use super::super::signal::Notice;
    use super::*;
    use crate::Direction;

    /// Holds what was posted as an adapter would, and fails the test if a queue overflows.
    struct Model {
        queues: Queues,
        capacity: usize,
        /// Each request, and whether it yields a completion.
        send_queues: Vec<VecDeque<(Request, bool)>>,
        /// Entries that abandoned links left in the completion queue.
        stale: usize,
        ended: Vec<Vec<u64>>,
    }

    impl Model {
        fn new(links: usize, depth: usize, capacity: usize) -> Self {
            let mut queues = Queues::new(capacity);
            (0..links).for_each(|index| assert_eq!(queues.add_link(depth), LinkId(index)));
            let (send_queues, ended) = (vec![VecDeque::new(); links], vec![Vec::new(); links]);
            Self { queues, capacity, send_queues, stale: 0, ended }
        }

        fn pump(&mut self) {
            while let Some((link, request, reports)) = self.queues.next() {
                self.send_queues[link.0].push_back((request, reports));
                assert!(held(&self.send_queues[link.0]) <= self.queues.links[link.0].depth);
                if request.completes_when_posted {
                    self.ended[link.0].extend(request.token.map(|token| token.0));
                }
            }
            assert!(self.send_queues.iter().map(held).sum::<usize>() + self.stale <= self.capacity);
        }

        /// Says whether there was a completion.
        fn complete(&mut self, link: usize) -> bool {
            let queue = &mut self.send_queues[link];
            let Some(last) = queue.iter().position(|&(_, reports)| reports) else { return false };
            let (request, _) = queue.drain(..=last).next_back().unwrap();
            let token = self.queues.complete(LinkId(link));
            assert_eq!(token, request.token.filter(|_| !request.completes_when_posted));
            self.ended[link].extend(token.map(|token| token.0));
            true
        }

        fn abandon(&mut self, link: usize) {
            self.stale += held(&std::mem::take(&mut self.send_queues[link]));
            self.ended[link].extend(self.queues.abandon(LinkId(link)).map(|token| token.0));
        }

        fn drain(&mut self) {
            self.stale = 0;
            self.queues.note_drained();
        }

        fn finish(&mut self) {
            self.drain();
            self.pump();
            while (0..self.send_queues.len()).filter(|&link| self.complete(link)).count() > 0 {
                self.pump();
            }
            let silent = self.send_queues.iter().map(held).sum::<usize>();
            assert_eq!(self.queues.room + silent, self.capacity);
            assert_eq!(self.queues.silent_room + silent, under_half(self.capacity));
        }
    }

    fn held(queue: &VecDeque<(Request, bool)>) -> usize {
        queue.iter().map(|(request, _)| request.cost()).sum()
    }

    fn request(token: u64, cost: usize) -> Request {
        let payload = (cost == 2).then_some(Transfer {
            direction: Direction::Put,
            local_address: 0,
            local_key: None,
            remote_address: 0,
            remote_key: 0,
            len: 1 << 20,
            stays_plain: true,
        });
        let (signal, token) = (Some(Notice::Immediate(0)), Some(Token(token)));
        Request { payload, signal, token, completes_when_posted: false }
    }

    #[test]
    fn one_in_16_of_the_requests_that_nobody_waits_for_yields_a_completion() {
        let mut model = Model::new(1, 64, 100);
        let completed = (0..40).filter(|&token| {
            let request = Request { completes_when_posted: true, ..request(token, 1) };
            model.queues.push(LinkId(0), request);
            model.pump();
            model.complete(0)
        });
        assert_eq!(Vec::from_iter(completed), [0, 16, 32]);
    }

    #[test]
    fn thousands_of_peers_share_one_small_completion_queue() {
        let mut model = Model::new(5600, 64, 2047);
        for link in 0..5600 {
            (0..8).for_each(|token| model.queues.push(LinkId(link), request(token, 2)));
        }
        model.finish();
        assert!(model.ended.iter().all(|tokens| tokens.iter().copied().eq(0..8)));
    }

    #[test]
    fn a_full_send_queue_does_not_hold_up_other_links() {
        let mut model = Model::new(2, 4, 100);
        (0..10).for_each(|token| model.queues.push(LinkId(0), request(token, 2)));
        model.queues.push(LinkId(1), request(10, 1));
        model.pump();
        assert_eq!([model.send_queues[0].len(), model.send_queues[1].len()], [2, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nothing_overflows_and_every_request_ends_once(
            depth in 2..8_usize,
            capacity in 2..16_usize,
            steps in prop::collection::vec((0..4_usize, 0..20_usize, any::<bool>()), 0..300),
        ) {
            let mut model = Model::new(4, depth, capacity);
            let mut pushed = vec![Vec::new(); 4];
            for (token, (link, step, completes_when_posted)) in (0..).zip(steps) {
                match step {
                    0..10 => {
                        let request = request(token, 1 + step % 2);
                        model.queues.push(LinkId(link), Request { completes_when_posted, ..request });
                        pushed[link].push(token);
                    }
                    10..18 => _ = model.complete(link),
                    18 => model.abandon(link),
                    _ => model.drain(),
                }
                model.pump();
            }
            model.finish();
            model.ended.iter_mut().for_each(|tokens| tokens.sort_unstable());
            prop_assert_eq!(model.ended, pushed);
        }
    }
}
