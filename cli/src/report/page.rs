//! The findings as one HTML file, which needs no script and loads nothing.

use sidestep::raw::report::State;
use sidestep_util::units::{Bytes, Seconds};
use sidestep_util::words::percent;

use super::findings::Findings;
use super::heat_map::HEAT_MAPS;
use super::job::Job;
use super::prose;
use crate::layout::printable;

const STYLE: &str = include_str!("page.css");
/// Up to this many ranks, their table starts open.
const FEW_RANKS: usize = 32;

enum Cell {
    Text(String),
    Number(String),
    /// A part and its whole.
    Bar(f64, f64),
}

pub(super) fn draw(job: &Job, findings: &Findings) -> String {
    let heading = escape(&prose::heading(job, findings));
    let mut page = format!(
        "<!doctype html>\n<html lang='en'>\n<meta charset='utf-8'>\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <meta http-equiv='Content-Security-Policy' \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Sidestep: {heading}</title>\n<style>\n{STYLE}</style>\n\
         <h1>{heading}</h1>\n<dl>\n"
    );
    for (title, lines) in prose::sections(findings) {
        page += &format!("<dt>{title}</dt>\n<dd>");
        page.extend(lines.iter().map(|line| format!("<p>{}</p>\n", escape(line))));
        page += "</dd>\n";
    }
    page += "</dl>\n<h2>Peer by peer</h2>\n<p>Each row is what one rank measured. A dark column is \
             a peer that all found slow. Grey has no figure. Point at a cell for its value.</p>\n\
             <div class='maps'>\n";
    page.extend(HEAT_MAPS.iter().map(|map| map.draw(job)));
    page += "</div>\n";

    let served: f64 = findings.sizes.iter().map(|size| size.seconds).sum();
    let ranks = job.reports.len() as f64;
    let row = |name: String, calls: u64, seconds: f64| {
        let each = seconds * ranks / calls.max(1) as f64;
        [Cell::Text(name), number(calls), time(each), time(seconds), Cell::Bar(seconds, served)]
    };
    let columns = |first| [first, "Calls, all ranks", "Mean call", "Time per rank", "Share"];
    let sizes = findings.sizes.iter();
    let sizes = sizes.map(|it| row(format!("up to {}", Bytes(it.up_to)), it.calls, it.seconds));
    page += "<h2>Time by message size</h2>\n";
    page += &table(columns("Longest block"), sizes);
    let named = findings.communicators.iter();
    let named = named.map(|it| row(prose::communicator(&it.name, it.size), it.calls, it.seconds));
    page += "<h2>Time by communicator</h2>\n";
    page += &table(columns("Communicator"), named);

    let open = if job.size <= FEW_RANKS { " open" } else { "" };
    page += &format!("<details{open}><summary><h2>Ranks</h2></summary>\n");
    page + &table_of_ranks(job, findings) + "</details>\n</html>\n"
}

fn table_of_ranks(job: &Job, findings: &Findings) -> String {
    let rows = job.reports.iter().map(|(rank, report)| {
        let marks = [
            (findings.late_ranks.contains(rank), "late"),
            (findings.congested_ranks.contains(rank), "congested"),
            (!report.errors.is_empty(), "failed"),
            (report.state == State::Running, "not finished"),
        ];
        let marks: Vec<_> = marks.iter().filter(|(holds, _)| *holds).map(|it| it.1).collect();
        let devices: Vec<_> = report.devices.values().map(String::as_str).collect();
        [
            number(*rank),
            Cell::Text(report.identity.host.clone()),
            Cell::Text(devices.join(", ")),
            time(report.alltoall_seconds),
            time(report.wait_seconds),
            report.core_wait_seconds.map_or(number("unknown"), time),
            Cell::Text(marks.join(", ")),
        ]
    });
    table(["Rank", "Host", "Device", "In alltoall", "Waiting", "Without a core", "Found"], rows)
}

fn number(value: impl ToString) -> Cell {
    Cell::Number(value.to_string())
}

fn time(seconds: f64) -> Cell {
    number(Seconds(seconds))
}

fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [Cell; N]>) -> String {
    let rows: Vec<_> = rows.collect();
    let Some(first) = rows.first() else { return "<p>Sidestep took no call.</p>\n".into() };
    let class = |cell: &Cell| if matches!(cell, Cell::Number(_)) { " class='number'" } else { "" };
    let mut html = String::from("<div class='table'><table>\n<tr>");
    html.extend(titles.iter().zip(first).map(|(it, cell)| format!("<th{}>{it}</th>", class(cell))));
    for row in &rows {
        html += "</tr>\n<tr>";
        for cell in row {
            let content = match cell {
                Cell::Text(text) | Cell::Number(text) => escape(&printable(text)),
                Cell::Bar(part, whole) => {
                    let share = percent(*part, *whole);
                    format!("<span class='bar'><i style='width:{share}'></i></span> {share}")
                }
            };
            html += &format!("<td{}>{content}</td>", class(cell));
        }
    }
    html + "</tr>\n</table></div>\n"
}

fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(text.into(), |text, (sign, entity)| text.replace(*sign, entity))
}
