//! The guest's devices, and the routes over them.

use std::process::Command;

use sidestep_tests::*;

pub(crate) const VERBS: Route = Route::VERBS;

pub(crate) fn site(ranks: usize, route: Route) -> Site {
    Site { machine: Machine::RxeGuest, ..Site::open(ranks, route) }
}

/// Devices 0 to 3 stay sound. Each fault has a link of its own, so tests can overlap.
#[derive(Clone, Copy)]
pub(crate) enum Link {
    Lossy = 4,
    Reordering,
    Slow,
    Pulled,
    Down,
    Scanned,
    Mute,
    Dead,
}

pub(crate) const DEVICES: usize = Link::Dead as usize + 1;

impl Link {
    pub(crate) fn number(self) -> usize {
        self as usize
    }

    pub(crate) fn impair(self, fault: &str) -> Result {
        let link = self.number().to_string();
        output(Command::new("rxe-link").arg(link).args(fault.split(' '))).map(drop)
    }

    /// Puts rank 1 of `job` on this link.
    pub(crate) fn serve(self, job: Job) -> Job {
        job.rank_env(1, "SIDESTEP_DEVICE", format!("rxe{}", self.number()))
            .env("TEST_LINK", self.number().to_string())
    }

    /// How many packets its port on the bridge has dropped.
    pub(crate) fn drops(self) -> Result<u64> {
        let port = format!("port{}", self.number());
        let text = output(Command::new("tc").args(["-s", "-j", "qdisc", "show", "dev", &port]))?;
        let queues: Vec<serde_json::Value> = serde_json::from_str(&text)?;
        Ok(queues.iter().filter_map(|queue| queue["drops"].as_u64()).sum())
    }
}
