//! Each rank is a tokio task, which fills its next batch while the last one travels.

use sidestep::{Settings, Team};

const VALUES_PER_RANK: usize = 100_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let teams = Team::threads(3, Settings::from_env()?)?;
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let ranks: Vec<_> = teams.into_iter().map(|team| tokio::spawn(rank(team))).collect();
        for rank in ranks {
            rank.await??;
        }
        Ok(())
    })
}

async fn rank(mut team: Team) -> sidestep::Result<()> {
    let (rank, len) = (team.rank(), team.size() * VALUES_PER_RANK);
    let batch = |step: usize| vec![10 * step + rank; len];
    let (mut send, mut recv) = (batch(0), team.alloc(len)?);
    for step in 0..3 {
        // The request owns both buffers until it is over.
        let request = team.start_alltoall(send, recv);
        send = batch(step + 1);
        (_, recv) = request.await?;
        for (peer, block) in recv.chunks(VALUES_PER_RANK).enumerate() {
            assert!(block.iter().all(|&value| value == 10 * step + peer));
        }
    }
    println!("rank {rank} has received 3 batches");
    Ok(())
}
