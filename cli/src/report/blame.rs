//! Who was late, and whose link was congested.
//!
//! Every figure is a time that one rank measured on its own clock. A rank is named only on the word
//! of most of its peers, and only for what a busy machine cannot explain.

use std::collections::BTreeMap;

use serde::Serialize;
use sidestep::raw::report::Peer;

use super::job::Job;
use super::read::Report;

/// Less lateness in a whole run is noise.
const LEAST_LATENESS: f64 = 0.01;
const LEAST_PART_OF_RUN: f64 = 0.03;
/// Below this, one wait may be a hiccup, and steady lateness may be a slower core.
const CLEAR_LATENESS: f64 = 1.0;
/// So there, the lateness must be this part of the rank's time between calls.
const LEAST_PART_OF_TIME_AWAY: f64 = 1.0 / 3.0;
/// The part of the lateness that waiting for a core must leave unexplained.
const LEAST_UNEXPLAINED: f64 = 0.25;

const LEAST_SAMPLES: u64 = 16;
const LEAST_OBSERVERS: usize = 2;
/// A congested rank's round trips over the usual ones.
const CONGESTED_RATIO: f64 = 1.5;
/// A late rank's port gets all its peers' data at once, which lengthens its round trips anyway.
const LATE_AND_CONGESTED_RATIO: f64 = 4.0;
/// An acknowledgement may need several looks by its target, each a whole gap away.
const REACTIONS_EXCUSED: f64 = 4.0;
/// The part of its time that a typical rank spends without a core on a busy machine.
const BUSY: f64 = 0.25;

#[derive(Serialize)]
pub(super) struct Late {
    pub rank: usize,
    pub host: Option<String>,
    /// What a typical peer lost to it.
    pub seconds: f64,
    pub calls: u64,
}

#[derive(Serialize)]
pub(super) struct Congested {
    pub rank: usize,
    pub host: Option<String>,
    pub devices: Vec<String>,
    pub rtt_seconds: f64,
    pub usual_rtt_seconds: f64,
    pub skips: u64,
    pub forced_sends: u64,
}

#[derive(Default, Serialize)]
pub(super) struct Blame {
    pub late: Vec<Late>,
    pub congested: Vec<Congested>,
    /// Whether round trips were timed among enough ranks to compare them.
    pub links_compared: bool,
    /// Whether most ranks were short of a core, or some rank was excused for that.
    pub busy_machine: bool,
    #[serde(skip)]
    usual_reaction: f64,
}

/// What one rank has seen of one peer.
#[derive(Clone, Copy)]
struct View<'a> {
    observer: &'a Report,
    peer: &'a Peer,
    /// The observer's round trip to a typical peer, if it has timed several.
    usual_rtt: Option<f64>,
}

impl Blame {
    pub(super) fn of(job: &Job) -> Self {
        let mut views = BTreeMap::<_, Vec<_>>::new();
        for observer in job.reports.values() {
            let rtts: Vec<_> = observer.peers.iter().filter_map(rtt).collect();
            let usual_rtt = (rtts.len() > 1).then(|| lower_median(rtts));
            for peer in &observer.peers {
                views.entry(peer.rank).or_default().push(View { observer, peer, usual_rtt });
            }
        }
        let usual = |figure: fn(&Report) -> Option<f64>| {
            lower_median(job.reports.values().map(|it| figure(it).unwrap_or(0.0)).collect())
        };
        let mut blame = Self {
            busy_machine: usual(|it| Some(it.core_wait_seconds? / it.run_seconds.max(1.0))) > BUSY,
            usual_reaction: usual(|it| it.reaction_seconds),
            ..Self::default()
        };
        for (rank, views) in views {
            let late = blame.lateness(job, rank, &views);
            let has_report = job.reports.contains_key(&rank);
            let ratio = match late {
                Some(_) if has_report => LATE_AND_CONGESTED_RATIO,
                _ => CONGESTED_RATIO,
            };
            let congested = blame.congestion(job, rank, &views, ratio);
            // Only its own report could tell lateness from being held up by its link.
            blame.late.extend(late.filter(|_| has_report || congested.is_none()));
            blame.congested.extend(congested);
        }
        blame
    }

    fn lateness(&mut self, job: &Job, rank: usize, views: &[View]) -> Option<Late> {
        let own = job.reports.get(&rank);
        let own_time = own.map_or(0.0, time_in_calls);
        // A rank behind a slow link comes late too, but from the last call and not from its work.
        let lost = |View { observer, peer, .. }: &View| {
            let back = job.pair(rank, observer.identity.rank).map_or(0.0, |it| it.wait_seconds);
            (peer.wait_seconds - back).min(time_in_calls(observer) - own_time)
        };
        let hiccup = |view: &View| match view.peer.longest_wait_seconds {
            ..CLEAR_LATENESS => view.peer.longest_wait_seconds,
            _ => 0.0,
        };
        let steady = by_calls(views, |view| lost(view) - hiccup(view))?;
        let active = match own {
            Some(own) => own.active_seconds,
            None => by_calls(views, |view| view.observer.active_seconds)?,
        };
        let least = (LEAST_PART_OF_TIME_AWAY * (active - own_time)).min(CLEAR_LATENESS);
        let least = least.max(LEAST_LATENESS).max(LEAST_PART_OF_RUN * active);
        if steady < least {
            return None;
        }
        let unexplained = steady - own.and_then(|own| own.core_wait_seconds).unwrap_or(0.0);
        if unexplained < least.max(LEAST_UNEXPLAINED * steady) {
            self.busy_machine = true;
            return None;
        }
        let calls = views.iter().map(|view| view.peer.calls).max()?;
        Some(Late { rank, host: job.host(rank), seconds: by_calls(views, lost)?, calls })
    }

    fn congestion(
        &mut self,
        job: &Job,
        rank: usize,
        views: &[View],
        least_ratio: f64,
    ) -> Option<Congested> {
        let timed: Vec<_> = views.iter().filter_map(|it| rtt(it.peer).zip(it.usual_rtt)).collect();
        if timed.len() < LEAST_OBSERVERS {
            return None;
        }
        self.links_compared = true;
        let typical = |figure: fn(f64, f64) -> f64| {
            lower_median(timed.iter().map(|&(rtt, usual)| figure(rtt, usual)).collect())
        };
        if typical(|rtt, usual| rtt / usual) < least_ratio {
            return None;
        }
        let own = job.reports.get(&rank);
        let reaction =
            own.map_or(2.0 * self.usual_reaction, |it| it.reaction_seconds.unwrap_or(0.0));
        // What all ranks suffer alike is in the usual round trip, and only makes it less exact.
        let excused =
            self.usual_reaction + REACTIONS_EXCUSED * (reaction - self.usual_reaction).max(0.0);
        if typical(|rtt, usual| rtt - usual) <= excused {
            self.busy_machine = true;
            return None;
        }
        let sum = |count: fn(&Peer) -> u64| total(views.iter().map(|view| count(view.peer)));
        Some(Congested {
            rank,
            host: job.host(rank),
            devices: own.iter().flat_map(|own| own.devices.values().cloned()).collect(),
            rtt_seconds: typical(|rtt, _| rtt),
            usual_rtt_seconds: typical(|_, usual| usual),
            skips: sum(|peer| peer.skips),
            forced_sends: sum(|peer| peer.forced_sends),
        })
    }
}

/// The time in the calls that Sidestep served.
pub(super) fn time_in_calls(report: &Report) -> f64 {
    report.sizes.iter().map(|size| size.seconds).sum()
}

/// A sum that no file can overflow.
pub(super) fn total(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

/// The mean round trip, if enough were timed.
fn rtt(peer: &Peer) -> Option<f64> {
    let is_known = peer.rtt_samples >= LEAST_SAMPLES && peer.rtt_total_seconds > 0.0;
    is_known.then(|| peer.rtt_total_seconds / peer.rtt_samples as f64)
}

fn lower_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2]
}

/// The median of a figure, in which each observer counts by the calls that it shared with the peer.
fn by_calls(views: &[View], figure: impl Fn(&View) -> f64) -> Option<f64> {
    let mut weighed: Vec<_> = views.iter().map(|it| (figure(it), it.peer.calls as f64)).collect();
    weighed.retain(|&(_, calls)| calls > 0.0);
    weighed.sort_by(|a, b| a.0.total_cmp(&b.0));
    let half = weighed.iter().map(|(_, calls)| calls).sum::<f64>() / 2.0;
    let (mut below, mut middle) = (0.0, Vec::new());
    for (value, calls) in weighed {
        middle.extend((below <= half && half <= below + calls).then_some(value));
        below += calls;
    }
    Some(middle.first()?.midpoint(*middle.last()?))
}
