//! Tells a node that is still at work from one whose launch has died, where no time-out would.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

use super::store::Attempt;

const INTERVAL: Duration = Duration::from_secs(10);
/// Counted and not timed, so that a suspended job is not taken for a dead one.
const MOST_MISSED: u32 = 60;

#[derive(Default)]
pub(super) struct Heartbeat {
    last: Option<Instant>,
    beats: u64,
    /// By node: its count, and for how many of our beats that has stood.
    seen: HashMap<usize, (Vec<u8>, u32)>,
}

impl Heartbeat {
    /// Shows that node `own` lives. Returns one of `others` that has not for ten minutes.
    pub(super) fn tick(
        &mut self,
        attempt: &Attempt,
        own: usize,
        mut others: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        if self.last.is_some_and(|last| last.elapsed() < INTERVAL) {
            return None;
        }
        (self.last, self.beats) = (Some(Instant::now()), self.beats + 1);
        let file = |node| attempt.0.join(format!("heartbeat-{node}"));
        let _ = fs::write(file(own), self.beats.to_string());
        others.find(|&node| {
            let (count, missed) = self.seen.entry(node).or_default();
            let now = fs::read(file(node)).unwrap_or_default();
            *missed = if now == *count { *missed + 1 } else { 0 };
            *count = now;
            *missed >= MOST_MISSED
        })
    }
}

#[test]
fn only_a_node_that_has_stopped_is_given_up_on() {
    let folder = tempfile::tempdir().unwrap();
    let attempt = Attempt(folder.path().into());
    let mut nodes = [(); 3].map(|()| Heartbeat::default());
    let mut beat = |node: usize, others| {
        nodes[node].last = None;
        nodes[node].tick(&attempt, node, others)
    };
    let given_up = (0..200).find_map(|turn| {
        beat(1, 0..0);
        (turn <= 70).then(|| beat(2, 0..0));
        Some((turn, beat(0, 1..3)?))
    });
    assert_eq!(given_up, Some((70 + MOST_MISSED, 2)));
}
