//! Four threads transpose a 4 x 4 matrix, of which each holds one row.

use sidestep::{Settings, Team};

fn main() -> sidestep::Result<()> {
    let teams = Team::threads(4, Settings::from_env()?)?;
    let ranks: Vec<_> = teams.into_iter().map(|team| std::thread::spawn(|| rank(team))).collect();
    ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
}

fn rank(mut team: Team) -> sidestep::Result<()> {
    let row: Vec<usize> = (0..team.size()).map(|column| 10 * team.rank() + column).collect();
    // Any slice will do; peers reach this one directly.
    let mut column = team.alloc::<usize>(team.size())?;
    team.alltoall(&row, &mut column)?;
    assert_eq!(column[..], [0, 10, 20, 30].map(|row| row + team.rank()));
    println!("rank {} has {:?}", team.rank(), &column[..]);
    Ok(())
}
