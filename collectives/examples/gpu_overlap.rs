//! Two ranks swap GPU buffers on 16 SMs, while a kernel computes on the rest.

use std::error::Error;
use std::thread;

use sidestep::gpu::{Device, DeviceBuffer, Kernel, Role, Share, ShareOptions, Stream};
use sidestep::{Settings, Team};

const PTX: &str = include_str!("../../gpu/kernels/workload.ptx");
const BLOCK: usize = 64 << 20;
const CALLS: usize = 20;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() {
    if let Err(error) = run() {
        eprintln!("gpu_overlap: {error}");
        std::process::exit(1);
    }
}

fn run() -> Result<()> {
    let device = Device::open(0)?;
    let split = Share::new(&device, ShareOptions::default())?.split(16)?;
    let kernel = Kernel::load(&device, PTX, c"compute")?;
    let marks = DeviceBuffer::new(&device, 1024)?;
    let mut ranks = Vec::new();
    for (team, role) in
        Team::threads(2, Settings::default())?.into_iter().zip([Role::Send, Role::Recv])
    {
        ranks.push(Rank::new(team, split.communication.stream(role))?);
    }

    let compute = split.compute.stream(Role::Compute);
    let start = compute.record()?;
    // SAFETY: the kernel takes a number of rounds, and 1024 bytes in which it marks its SMs.
    unsafe { kernel.launch(compute, 32_768, 256, &[50_000, marks.as_slice().address()]) }?;
    let end = compute.record()?;
    thread::scope(|scope| {
        let threads: Vec<_> =
            ranks.iter_mut().map(|rank| scope.spawn(|| rank.exchange())).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })?;
    let exchanged = split.communication.stream(Role::Send).record()?;
    device.synchronize()?;
    ranks.iter().try_for_each(Rank::check)?;

    let (few, many) = (split.communication.sm_count(), split.compute.sm_count());
    println!("{CALLS} alltoalls on {few} SMs ended after {:.1?}", exchanged.since(&start)?);
    println!("the kernel on {many} SMs ended after {:.1?}", end.since(&start)?);
    Ok(())
}

struct Rank {
    team: Team,
    stream: Stream,
    send: DeviceBuffer,
    recv: DeviceBuffer,
}

impl Rank {
    fn new(team: Team, stream: &Stream) -> Result<Self> {
        let len = team.size() * BLOCK;
        let send = DeviceBuffer::new(stream.device(), len)?;
        stream.upload(&vec![team.rank() as u8 + 1; len], send.as_slice())?;
        let recv = DeviceBuffer::new(stream.device(), len)?;
        Ok(Self { team, stream: stream.clone(), send, recv })
    }

    fn exchange(&mut self) -> Result<()> {
        for _ in 0..CALLS {
            self.team.alltoall_on(&self.stream, self.send.as_slice(), self.recv.as_slice())?;
        }
        Ok(self.team.synchronize()?)
    }

    fn check(&self) -> Result<()> {
        let mut received = vec![0; self.team.size() * BLOCK];
        self.stream.download(self.recv.as_slice(), &mut received)?;
        for (block, sender) in received.chunks(BLOCK).zip(1..) {
            assert!(block.iter().all(|&byte| byte == sender));
        }
        Ok(())
    }
}
