//! The closing line.

use sidestep_util::units::Seconds;
use sidestep_util::words::{counted, percent};

use super::format::{Identity, Report};

impl Report {
    /// The line that ends a run, without its newline.
    pub fn summary(&self) -> String {
        let Self { identity: Identity { rank, size, .. }, calls_taken, calls_passed, .. } = self;
        let who = format!("sidestep: rank {rank} of {size}");
        let run = Seconds(self.run_seconds);
        if calls_taken + calls_passed == 0 {
            return format!("{who}: no alltoall calls in the {run} run (0 taken, 0 passed)");
        }
        let taken = counted(*calls_taken, "alltoall call");
        let transports = self.counters.bytes_by_transport.keys().map(|name| (*name).to_owned());
        let reasons = self.passed_reasons.iter().map(|(reason, n)| format!("{reason}: {n}"));
        format!(
            "{who}: {taken} taken{}, {calls_passed} passed to the host MPI{}; \
             alltoall was {} of the {run} run{}",
            in_brackets(transports.collect()),
            in_brackets(reasons.collect()),
            share(self.alltoall_seconds, self.run_seconds),
            self.obstacle.as_ref().map_or(String::new(), |it| format!("; cannot set up on {it}")),
        )
    }
}

fn in_brackets(items: Vec<String>) -> String {
    if items.is_empty() { String::new() } else { format!(" ({})", items.join(", ")) }
}

fn share(part: f64, whole: f64) -> String {
    if whole > 0.0 && part >= 1e-3 * whole { percent(part, whole) } else { "under 0.1%".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_tells_what_was_done_even_if_nothing() {
        let of = |size| Identity { size, ..Identity::default() };
        let mut busy: Report = Report {
            identity: of(4),
            calls_taken: 120,
            calls_passed: 2,
            passed_reasons: [("only_tcp".into(), 2)].into(),
            alltoall_seconds: 1.0,
            run_seconds: 8.0,
            ..Report::default()
        };
        busy.counters.bytes_by_transport.extend([("ucx", 5), ("shm", 10)]);
        assert_eq!(
            busy.summary(),
            "sidestep: rank 0 of 4: 120 alltoall calls taken (shm, ucx), 2 passed to the host MPI \
             (only_tcp: 2); alltoall was 12.5% of the 8.0 s run"
        );
        let idle = Report { identity: of(2), run_seconds: 0.25, ..Report::default() };
        assert_eq!(
            idle.summary(),
            "sidestep: rank 0 of 2: no alltoall calls in the 250.0 ms run (0 taken, 0 passed)"
        );
        assert_eq!([share(1.0, 0.0), share(9.0, 3.0)], ["under 0.1%", "100.0%"]);
    }
}
