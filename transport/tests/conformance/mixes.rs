//! Seeded random traffic among three nodes, in every direction at once.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use sidestep_transport::Await;

use crate::node::{Area, Node, Subject, Window, pattern, until};

const NODES: usize = 3;
const MOST_MOVES: usize = 24;
/// Move `i` has slot `i` of each area to itself. A slot starts with a signal word.
const SLOT: usize = 80 << 10;

#[derive(Clone, Debug)]
enum Kind {
    Put,
    PutAndSignal,
    Signal,
    Get,
}

#[derive(Clone, Debug)]
struct Move {
    origin: usize,
    target: usize,
    kind: Kind,
    offset: usize,
    len: usize,
    completion: Await,
    /// Who polls once afterwards, if anyone.
    poller: usize,
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let kind = prop::sample::select(&[Kind::Put, Kind::PutAndSignal, Kind::Signal, Kind::Get][..]);
    let len = prop_oneof![0..300_usize, 8100..8300_usize, 0..SLOT - 64];
    let completion = prop::sample::select(&[Await::Local, Await::Remote][..]);
    let one = (0..NODES, 1..NODES, kind, 8..64_usize, len, completion, 0..2 * NODES).prop_map(
        |(origin, step, kind, offset, len, completion, poller)| Move {
            origin,
            target: (origin + step) % NODES,
            kind,
            offset,
            len,
            completion,
            poller,
        },
    );
    prop::collection::vec(one, 1..MOST_MOVES)
}

struct Mesh {
    nodes: [Node; NODES],
    areas: [Area; NODES],
    /// By origin, then target.
    windows: [[Option<Window>; NODES]; NODES],
    round: u64,
}

impl Mesh {
    fn new(subject: &Subject) -> Self {
        let mut nodes = [(); NODES].map(|()| Node::open(subject));
        let areas = nodes.each_mut().map(|node| node.area((MOST_MOVES + 1) * SLOT));
        let mut windows = [[None; NODES]; NODES];
        for (a, b) in (0..NODES).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let [first, second] = nodes.get_disjoint_mut([a, b]).unwrap();
            let (forth, back) = first.join(second);
            windows[a][b] = Some(first.window(forth, &areas[b]));
            windows[b][a] = Some(second.window(back, &areas[a]));
        }
        Self { nodes, areas, windows, round: 0 }
    }

    fn play(&mut self, moves: &[Move]) {
        self.round += 1;
        let seed = |node: usize| self.round * NODES as u64 + node as u64;
        let mut model: [_; NODES] =
            std::array::from_fn(|node| pattern(seed(node), MOST_MOVES * SLOT));
        self.areas.iter().zip(&model).for_each(|(area, bytes)| area.write(0, bytes));

        for (index, one) in moves.iter().enumerate() {
            let &Move { origin, target, len, .. } = one;
            let (window, local) = (self.windows[origin][target].unwrap(), &self.areas[origin]);
            let (word, at) = (index * SLOT, index * SLOT + one.offset);
            let (payload, copy) = match one.kind {
                Kind::Put | Kind::PutAndSignal => {
                    (window.put(at, local, at, len), [origin, target])
                }
                Kind::Get => (window.get(at, local, at, len), [target, origin]),
                Kind::Signal => (None, [origin, target]),
            };
            if payload.is_some() {
                let [from, to] = model.get_disjoint_mut(copy).unwrap();
                to[at..at + len].copy_from_slice(&from[at..at + len]);
            }
            let signal = (window.signal(word, self.round << 32 | index as u64))
                .filter(|_| matches!(one.kind, Kind::PutAndSignal | Kind::Signal));
            if let Some(signal) = signal {
                model[target][word..word + 8].copy_from_slice(&signal.value.to_ne_bytes());
            }
            self.nodes[origin].post(window.link, payload, signal, one.completion);
            if let Some(node) = self.nodes.get_mut(one.poller) {
                node.poll();
            }
        }
        self.finish();
        for (node, (area, bytes)) in self.areas.iter().zip(&model).enumerate() {
            assert!(area.holds(0, bytes), "node {node} differs from the model");
        }
    }

    /// Closes the round with a signal on every link.
    fn finish(&mut self) {
        let word = |origin: usize| MOST_MOVES * SLOT + origin * 8;
        for (origin, node) in self.nodes.iter_mut().enumerate() {
            for window in self.windows[origin].iter().flatten() {
                node.post(window.link, None, window.signal(word(origin), self.round), Await::Local);
            }
        }
        until("the end of the round", || {
            self.nodes.iter_mut().for_each(Node::poll);
            let heard = |a: usize, b: usize| a == b || self.areas[a].word(word(b)) == self.round;
            self.nodes.iter().all(Node::is_idle)
                && (0..NODES).all(|a| (0..NODES).all(|b| heard(a, b)))
        });
    }
}

pub(crate) fn random_operations_match_a_model(subject: &Subject) {
    let mesh = RefCell::new(Mesh::new(subject));
    let mut runner = TestRunner::new(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(0x51de),
        failure_persistence: None,
        // A failed round leaves operations in flight, so another proves nothing.
        max_shrink_iters: 0,
        ..Config::default()
    });
    let play = |moves: Vec<Move>| {
        mesh.borrow_mut().play(&moves);
        Ok(())
    };
    runner.run(&moves(), play).unwrap();
}
