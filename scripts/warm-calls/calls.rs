//! The Rust calls that scripts/instructions counts. It takes the arguments of `calls.c`.

use std::time::Duration;
use std::{env, thread};

use sidestep::{Context, Rendezvous, Result, Settings, Team};

#[unsafe(no_mangle)]
#[inline(never)]
fn counted(call: &mut dyn FnMut() -> Result<()>) {
    call().unwrap();
}

fn main() -> Result<()> {
    let args: Vec<_> = env::args().collect();
    let rank = env::var("OMPI_COMM_WORLD_RANK").unwrap().parse().unwrap();
    let place = Rendezvous::new(&env::var("SIDESTEP_RENDEZVOUS").unwrap(), rank, 2)?;
    let mut team = Team::from_rendezvous(&place, &Context::new(Settings::from_env()?))?;
    for column in args[2..].chunks(3) {
        let block: usize = column[1].parse().unwrap();
        let (mut library, mut heap) = (team.alloc::<u8>(4 * block)?, vec![0; 4 * block + 4096]);
        let page = heap.as_ptr().align_offset(4096);
        let memory = if column[2] == "library" { &mut library[..] } else { &mut heap[page..] };
        let (send, recv) = memory[..4 * block].split_at_mut(2 * block);
        let blocks = [0..block, block..2 * block];
        for form in ["alltoall", "alltoallv"] {
            for _ in 0..args[1].parse().unwrap() {
                if rank == 0 {
                    println!("Rust {form}\t{}", column[0]);
                    thread::sleep(Duration::from_micros(200));
                }
                match form {
                    "alltoall" => counted(&mut || team.alltoall(send, recv)),
                    _ => counted(&mut || team.alltoallv(send, &blocks, recv, &blocks)),
                }
            }
        }
    }
    Ok(())
}
