//! What each pair says on entering a call, and what follows from it.

use serde::{Deserialize, Serialize};
use sidestep_gpu::raw::{Allocation, Export, MemoryKind, Queue};

use super::DeviceSide;
use super::chunks::staging_chunk;
use super::control::Talk;
use super::gpu::Located;
use super::leader::Manifest;
use super::peers::Reach;
use crate::args::Placement;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Greeting {
    sends: u64,
    expects: u64,
    is_in_place: bool,
    /// `None` if the pair's blocks must go through host memory.
    landing: Option<Landing>,
    /// The same in all of a rank's greetings.
    needs: Needs,
}

/// What a rank needs of the whole team, or what any rank does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Needs {
    /// It has a GPU that the peers have not been told of.
    pub links: bool,
    /// It uses its GPU in this call.
    pub gpu: bool,
    /// The desk cannot serve it.
    pub own_streams: bool,
    /// A leader cannot serve it.
    pub own_kernel: bool,
    /// The SMs of its stream. A leader serves only ranks that have as many as it has.
    sms: u32,
    /// How often its staging must be filled.
    pub rounds: u64,
}

impl Needs {
    fn and(self, other: Self) -> Self {
        Self {
            links: self.links | other.links,
            gpu: self.gpu | other.gpu,
            own_streams: self.own_streams | other.own_streams,
            own_kernel: self.own_kernel | other.own_kernel | (self.sms != other.sms),
            sms: self.sms,
            rounds: self.rounds.max(other.rounds),
        }
    }
}

/// Where the reader's kernel may write its block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Landing {
    /// In the writer's process.
    pub address: u64,
    /// The allocation around it, for a reader in another process.
    pub export: Option<Export>,
    /// It takes a chunk in each round, not the whole block.
    pub is_staged: bool,
}

impl DeviceSide {
    /// Swaps greetings with every rank, and gives what the team needs.
    pub(super) fn greet(
        &mut self,
        talk: &mut Talk<'_>,
        placement: Placement,
        queue: Option<&Queue<'_>>,
    ) -> Result<Needs> {
        let (rank, is_in_place) = (talk.rank(), placement == Placement::InPlace);
        let desk = self.links.desk.as_ref().zip(queue).filter(|_| !is_in_place);
        let may_be_led = self.links.is_time_shared && queue.is_some() && !is_in_place;
        self.manifest = may_be_led.then(|| Manifest::of(&self.pairs)).flatten();
        let mut needs = Needs {
            links: queue.is_some() && !self.links.is_announced(),
            gpu: queue.is_some(),
            own_streams: !desk.is_some_and(|(desk, queue)| desk.hand_in(rank, queue, &self.pairs)),
            own_kernel: self.manifest.is_none(),
            sms: queue.map_or(0, |queue| queue.stream().sm_count()),
            rounds: 0,
        };
        let (chunk, mut staged) = (staging_chunk(self.links.most_peers), 0);
        self.said.clear();
        for (peer, pair) in self.pairs.iter().enumerate() {
            let stays = peer == rank && is_in_place;
            let is_pushed = needs.gpu && !needs.links && !pair.has_host_block() && !stays;
            let reach = self.links.reach(peer, rank).filter(|_| is_pushed && pair.longest() > 0);
            let landing = match (reach, &mut self.gpu) {
                (Some(reach), Some(gpu)) => match in_place_of(&pair.recv, reach, placement) {
                    Some(landing) => Some(landing),
                    None => {
                        let staging = gpu.staging()?;
                        let address = staging.start + (staged * chunk) as u64;
                        staged += 1;
                        needs.rounds =
                            needs.rounds.max(pair.recv.block.len().div_ceil(chunk) as u64);
                        landing_at(address, &staging, reach)
                            .map(|it| Landing { is_staged: true, ..it })
                    }
                },
                _ => None,
            };
            let (sends, expects) = (pair.send.block.len() as u64, pair.recv.block.len() as u64);
            self.said.push(Greeting { sends, expects, is_in_place, landing, needs });
        }

        self.heard.clear();
        let said = self.said.iter().map(|&greeting| Greeting { needs, ..greeting });
        talk.swap(&mut self.mail, said, |greeting| self.heard.push(greeting))?;
        if let Some(peer) = self.heard.iter().position(|theirs| theirs.is_in_place != is_in_place) {
            let peer = talk.member(peer);
            return Err(Error::InvalidArgument(format!(
                "either this rank or {peer} works in place; all ranks must, or none"
            )));
        }
        Ok(self.heard.iter().fold(needs, |all, theirs| all.and(theirs.needs)))
    }

    /// Also cuts each receive block to what its peer sends.
    pub(super) fn compare_lengths(&mut self, talk: &mut Talk<'_>, takes_less: bool) -> Result<()> {
        let rank = talk.rank();
        for (peer, (ours, theirs)) in self.said.iter().zip(&self.heard).enumerate() {
            talk.compare((peer, theirs.sends), (rank, ours.expects), takes_less)?;
            talk.compare((rank, ours.sends), (peer, theirs.expects), takes_less)?;
            self.pairs[peer].recv.block.truncate(theirs.sends as usize);
        }
        Ok(())
    }

    /// This rank's landing and the peer's, if the pair pushes. Both sides find the same.
    pub(super) fn landings(&self, peer: usize) -> Option<(Landing, Landing)> {
        self.said[peer].landing.zip(self.heard[peer].landing)
    }
}

/// The receive block itself, if the peer can write all of it at once.
fn in_place_of(recv: &Located, reach: &Reach, placement: Placement) -> Option<Landing> {
    let Some(allocation) = recv.home.allocation() else { return Some(Landing::default()) };
    let start = recv.block.as_contiguous().filter(|_| placement == Placement::Separate)?;
    landing_at(start.addr() as u64, &allocation, reach)
}

fn landing_at(address: u64, allocation: &Allocation, reach: &Reach) -> Option<Landing> {
    let export = match reach {
        Reach::SameGpu => None,
        _ if allocation.kind != MemoryKind::Exportable => return None,
        Reach::OtherGpu { .. } => None,
        Reach::OtherProcess(_) => Some(Export::of(allocation).ok()?),
    };
    Some(Landing { address, export, is_staged: false })
}

#[cfg(test)]
mod tests {
    use super::super::control::{read_letter, write_letter};
    use super::*;

    #[test]
    fn the_longest_greeting_fits_a_letter() {
        let longest = postcard::to_allocvec(&([u64::MAX; 4], [[u8::MAX; 32]; 2])).unwrap();
        let export = Some(postcard::from_bytes(&longest).unwrap());
        let greeting = Greeting {
            sends: u64::MAX,
            expects: u64::MAX,
            is_in_place: true,
            landing: Some(Landing { address: u64::MAX, export, is_staged: true }),
            needs: Needs { rounds: u64::MAX, sms: u32::MAX, ..Needs::default() },
        };
        assert_eq!(read_letter(&write_letter(&greeting)), Some(greeting));
    }

    #[test]
    fn payload_is_not_a_greeting() {
        assert_eq!(read_letter::<Greeting>(&write_letter(&()).map(|_| 0)), None);
    }
}
