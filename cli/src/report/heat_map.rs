//! One figure for each pair of ranks, as a picture.

use std::collections::BTreeMap;

use sidestep::raw::report::Peer;
use sidestep_util::units::Seconds;

use super::job::Job;

/// Beyond this many ranks a cell stands for several, and shows their worst.
const MOST_CELLS: usize = 64;
const MOST_LABELS: usize = 8;
const SIDE: f64 = 320.0;
const MARGIN: f64 = 36.0;

pub(super) struct HeatMap {
    title: &'static str,
    /// What stands in for a map in which no pair has a figure.
    if_empty: &'static str,
    figure: fn(&Peer) -> Option<f64>,
    show: fn(f64) -> String,
}

pub(super) const HEAT_MAPS: [HeatMap; 3] = [
    HeatMap {
        title: "Wait for the peer to enter",
        if_empty: "No call had a peer.",
        figure: |peer| Some(peer.wait_seconds),
        show: |seconds| Seconds(seconds).to_string(),
    },
    HeatMap {
        title: "Mean round trip (RTT)",
        if_empty: "No round trip was timed.",
        figure: |it| (it.rtt_samples > 0).then(|| it.rtt_total_seconds / it.rtt_samples as f64),
        show: |seconds| Seconds(seconds).to_string(),
    },
    HeatMap {
        title: "Skips",
        if_empty: "Flow control had nothing to pace.",
        figure: |peer| (peer.rtt_samples > 0).then_some(peer.skips as f64),
        show: |skips| skips.to_string(),
    },
];

impl HeatMap {
    /// It holds only numbers and fixed words, so nothing needs escaping.
    pub(super) fn draw(&self, job: &Job) -> String {
        let per_cell = job.size.div_ceil(MOST_CELLS);
        // The worst figure in each cell, and whose it is.
        let mut cells = BTreeMap::new();
        for (&rank, report) in &job.reports {
            for peer in &report.peers {
                let Some(value) = (self.figure)(peer) else { continue };
                let new = (value, rank, peer.rank);
                let worst = cells.entry((rank / per_cell, peer.rank / per_cell)).or_insert(new);
                *worst = if value > worst.0 { new } else { *worst };
            }
        }
        let (title, most) = (self.title, cells.values().map(|cell| cell.0).fold(0.0, f64::max));
        if cells.is_empty() {
            return format!("<figure><h3>{title}</h3><p>{}</p></figure>\n", self.if_empty);
        }
        let (count, whole) = (job.size.div_ceil(per_cell), SIDE + MARGIN);
        let step = SIDE / count as f64;
        let mut svg = format!(
            "<figure><h3>{title}</h3>\
             <svg viewBox='-{MARGIN} -{MARGIN} {} {whole}' role='img' aria-label='{title}'>\
             <rect class='none' width='{SIDE}' height='{SIDE}'/>\
             <text x='{1}' y='-24'>peer</text>\
             <text transform='rotate(-90)' x='-{1}' y='-26'>rank</text>\n",
            whole + 8.0,
            SIDE / 2.0
        );
        for index in (0..count).step_by(count.div_ceil(MOST_LABELS)) {
            let (at, rank) = ((index as f64 + 0.5) * step, index * per_cell);
            svg += &format!(
                "<text x='{at:.1}' y='-6'>{rank}</text>\
                 <text transform='rotate(-90)' x='-{at:.1}' y='-6'>{rank}</text>\n"
            );
        }
        for ((row, column), (value, rank, peer)) in cells {
            let (x, y, size) = (column as f64 * step, row as f64 * step, step * 0.97);
            svg += &format!(
                "<rect x='{x:.1}' y='{y:.1}' width='{size:.1}' height='{size:.1}' fill='{}'>\
                 <title>rank {rank}, peer {peer}: {}</title></rect>\n",
                colour(if most > 0.0 { value / most } else { 0.0 }),
                (self.show)(value)
            );
        }
        let stops = [0.0, 0.25, 0.5, 0.75, 1.0].map(colour).join(",");
        svg + &format!(
            "</svg><figcaption>0<i style='background:linear-gradient(to right,{stops})'></i>{}\
             </figcaption></figure>\n",
            (self.show)(most)
        )
    }
}

/// From pale yellow to dark red, darker all the way, so that it reads without colour vision too.
fn colour(heat: f64) -> String {
    let heat = heat.clamp(0.0, 1.0);
    format!("hsl({:.0},90%,{:.0}%)", 50.0 - 50.0 * heat, 90.0 - 60.0 * heat)
}
