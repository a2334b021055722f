//! Shows what was measured, and what was chosen.

use std::io::{self, Write};

use sidestep_util::units::Bytes;

use super::Candidate;
use super::verdict::Row;

pub(super) fn print(
    out: &mut impl Write,
    rows: &[Row],
    winners: &[Option<Candidate>],
) -> io::Result<()> {
    // The smallest size has every candidate.
    let rivals: Vec<_> = rows[0].rivals().collect();
    let names: String = rivals.iter().map(|rival| format!("{rival:>8}")).collect();
    writeln!(out, "\n{:>10}{:>12}{names}  chosen", "per peer", "default µs")?;
    for (row, winner) in rows.iter().zip(winners) {
        let cell = |&rival| {
            let mark = if row.is_unsteady(rival) { '?' } else { 'x' };
            row.speedup(rival).map_or("-".into(), |it| format!("{it:.2}{mark}"))
        };
        let cells: String = rivals.iter().map(|rival| format!("{:>8}", cell(rival))).collect();
        let (size, winner) =
            (Bytes(row.bytes as u64).exact(), winner.unwrap_or(Candidate::Default));
        writeln!(out, "{size:>10}{:12.2}{cells}  {winner}", row.default_us())?;
    }
    if rows.iter().any(|row| row.rivals().any(|rival| row.is_unsteady(rival))) {
        writeln!(out, "?: not faster in every pass, so not chosen. Is the machine busy?")?;
    }
    Ok(())
}
