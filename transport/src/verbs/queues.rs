//! Decides when a request may go to the adapter, so that no queue there can overflow.
//!
//! Each work request holds a place in its link's send queue and one in the shared completion queue,
//! signalled or not, because on failure every one of them is reported. The last work request of each
//! request is signalled, so every place that is held comes back without a further post.

use std::collections::VecDeque;

use super::request::Request;
use crate::{LinkId, Token};

/// The requests of all links, from the caller's post until their completion.
pub(super) struct Queues {
    links: Vec<Queue>,
    /// The free places in the completion queue.
    room: usize,
    /// Places of abandoned links, whose entries may still lie in the completion queue.
    abandoned: usize,
    /// The links that have a backlog and perhaps room in their send queue, each once.
    turns: VecDeque<LinkId>,
}

#[derive(Default)]
struct Queue {
    backlog: VecDeque<Request>,
    posted: VecDeque<Posted>,
    /// The places in the send queue.
    depth: usize,
    /// The sum of the posted costs.
    used: usize,
    has_turn: bool,
}

struct Posted {
    /// None once the caller has its completion, or if there is no caller.
    token: Option<Token>,
    cost: usize,
}

impl Queues {
    pub(super) fn new(completion_capacity: usize) -> Self {
        let (links, turns) = Default::default();
        Self { links, room: completion_capacity, abandoned: 0, turns }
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

    /// A request that fits now. From here it counts as posted.
    pub(super) fn next(&mut self) -> Option<(LinkId, Request)> {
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
            queue.posted.push_back(Posted { token: request.token, cost });
            queue.used += cost;
            self.room -= cost;
            self.offer_turn(link);
            return Some((link, request));
        }
    }

    /// Takes the token of the request posted last, for a completion ahead of the adapter's.
    pub(super) fn take_newest_token(&mut self, link: LinkId) -> Option<Token> {
        self.links[link.0].posted.back_mut()?.token.take()
    }

    /// Ends the link's oldest posted request, and returns its token if the caller awaits it.
    pub(super) fn complete(&mut self, link: LinkId) -> Option<Token> {
        let queue = &mut self.links[link.0];
        let Posted { token, cost } = queue.posted.pop_front()?;
        queue.used -= cost;
        self.room += cost;
        self.offer_turn(link);
        token
    }

    /// Ends every request of a link whose queue pair is gone, and returns their tokens.
    pub(super) fn abandon(&mut self, link: LinkId) -> impl Iterator<Item = Token> {
        let queue = &mut self.links[link.0];
        self.abandoned += std::mem::take(&mut queue.used);
        let posted = queue.posted.drain(..).filter_map(|posted| posted.token);
        posted.chain(queue.backlog.drain(..).filter_map(|request| request.token))
    }

    /// To be called when the completion queue has just been found empty.
    pub(super) fn note_drained(&mut self) {
        self.room += std::mem::take(&mut self.abandoned);
    }

    /// How many of the link's requests the adapter has not finished.
    pub(super) fn unfinished(&self, link: LinkId) -> usize {
        self.links[link.0].posted.len() + self.links[link.0].backlog.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::request::{RemoteAddress, Word};
    use super::*;

    /// Holds what was posted as an adapter would, and fails the test if a queue overflows.
    struct Model {
        queues: Queues,
        capacity: usize,
        send_queues: Vec<VecDeque<Request>>,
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
            let held = |queue: &VecDeque<Request>| queue.iter().map(Request::cost).sum::<usize>();
            while let Some((link, request)) = self.queues.next() {
                self.send_queues[link.0].push_back(request);
                assert!(held(&self.send_queues[link.0]) <= self.queues.links[link.0].depth);
            }
            assert!(self.send_queues.iter().map(held).sum::<usize>() + self.stale <= self.capacity);
        }

        fn complete(&mut self, link: usize) {
            if let Some(request) = self.send_queues[link].pop_front() {
                assert_eq!(self.queues.complete(LinkId(link)), request.token);
                self.ended[link].extend(request.token.map(|token| token.0));
            }
        }

        fn abandon(&mut self, link: usize) {
            self.stale += self.send_queues[link].drain(..).map(|r| r.cost()).sum::<usize>();
            self.ended[link].extend(self.queues.abandon(LinkId(link)).map(|token| token.0));
        }

        fn drain(&mut self) {
            self.stale = 0;
            self.queues.note_drained();
        }

        fn finish(&mut self) {
            self.drain();
            self.pump();
            while self.send_queues.iter().any(|queue| !queue.is_empty()) {
                (0..self.send_queues.len()).for_each(|link| self.complete(link));
                self.pump();
            }
            assert_eq!(self.queues.room, self.capacity);
        }
    }

    fn request(token: u64, cost: usize) -> Request {
        let word = Word { remote: RemoteAddress::default(), value: 0 };
        let payload = (cost == 2).then(|| word.as_transfer());
        Request { payload, signal: Some(word), token: Some(Token(token)), ..Default::default() }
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
        fn nothing_overflows_and_every_request_ends_once_in_order(
            depth in 2..8_usize,
            capacity in 2..16_usize,
            steps in prop::collection::vec((0..4_usize, 0..20_usize), 0..300),
        ) {
            let mut model = Model::new(4, depth, capacity);
            let mut pushed = vec![Vec::new(); 4];
            for (token, (link, step)) in (0..).zip(steps) {
                match step {
                    0..10 => {
                        model.queues.push(LinkId(link), request(token, 1 + step % 2));
                        pushed[link].push(token);
                    }
                    10..18 => model.complete(link),
                    18 => model.abandon(link),
                    _ => model.drain(),
                }
                model.pump();
            }
            model.finish();
            prop_assert_eq!(model.ended, pushed);
        }
    }
}
