//! A wait, as people read it.

use std::fmt::{self, Display};

use sidestep_util::units::Seconds;
use sidestep_util::words::some_of;

use super::format::{Awaited, Waiting};

impl Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (host {}, pid {})", self.rank, self.host.escape_debug(), self.pid)
    }
}

impl Waiting {
    /// Which call it is, worded to follow "in".
    pub fn place(&self) -> String {
        match self.communicator.as_str() {
            "" => format!("alltoall call {} of a group of {} ranks", self.call, self.size),
            name => format!("alltoall call {} on {name:?}", self.call),
        }
    }

    /// Who is to do what, worded to follow "for". In a first call that is not known.
    pub fn awaited(&self) -> Option<String> {
        let [absent, unfinished] = [&self.absent, &self.unfinished].map(|it| some_of(it.iter()));
        Some(match (self.absent.is_empty(), self.unfinished.is_empty()) {
            (false, true) => format!("{absent} to enter it"),
            (true, false) => format!("{unfinished} to go on with it"),
            (false, false) => format!("{absent} to enter it, and for {unfinished} to go on"),
            (true, true) => return None,
        })
    }
}

/// Worded to follow the rank that waits.
impl Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unknown = "its other ranks to enter it; in a first call it cannot see which are \
                       missing, but `sidestep report` can, with SIDESTEP_REPORT set";
        let (time, awaited) = (Seconds(self.seconds), self.awaited());
        write!(
            f,
            "has waited {time} in {} for {}",
            self.place(),
            awaited.as_deref().unwrap_or(unknown)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_one_line_however_many_ranks_and_whatever_their_names() {
        let awaited = |rank| Awaited { rank, host: "a\nb".into(), pid: 7 };
        let mut waiting = Waiting { size: 99, call: 3, seconds: 600.0, ..Waiting::default() };
        waiting.absent.extend([1, 2].map(awaited));
        assert_eq!(
            waiting.to_string(),
            "has waited 10.0 min in alltoall call 3 of a group of 99 ranks for \
             rank 1 (host a\\nb, pid 7) and rank 2 (host a\\nb, pid 7) to enter it"
        );
        waiting.communicator = "rows\x1b[2J".into();
        waiting.unfinished.extend((3..99).map(awaited));
        let line = waiting.to_string();
        assert!(line.ends_with("and 88 more to go on") && !line.contains(char::is_control));
    }
}
