//! The blocking call that the MPI library makes: any layout, in host or GPU memory.

use std::ptr;

use sidestep::raw::{self, Awareness, Block, Blocks, CollArgs, Element, Layout, Memory, Placement};

use crate::rank::{Rank, Rng, UNTOUCHED, assert_same, seed};

/// The bytes in each block.
const LEN: usize = 48 * 1024 * 3;

/// What a block repeats.
struct Datatype {
    layout: Layout,
    extent: usize,
}

impl Datatype {
    fn all() -> Vec<Self> {
        let spaced = |len, extent| Self { layout: Layout::bytes(len), extent };
        let fields = Layout::concat([Layout::bytes(8).at(16), Layout::bytes(4).at(4)]);
        vec![
            spaced(1, 1),
            spaced(3, 5),
            spaced(2, 6),
            spaced(8, 24),
            spaced(48, 64),
            spaced(LEN / 3, LEN / 3 + 7),
            Self { layout: fields, extent: 28 },
            Self { layout: Layout::bytes(4).repeat(LEN / 8, -8).at(LEN as isize), extent: LEN + 4 },
        ]
    }

    fn count(&self) -> usize {
        LEN / self.layout.size()
    }

    fn span(&self) -> usize {
        self.count() * self.extent
    }

    fn image(&self, size: usize, seed_of: impl Fn(usize) -> u64) -> Vec<u8> {
        let runs = self.layout.clone().repeat(self.count(), self.extent as isize).runs();
        let mut bytes = vec![UNTOUCHED; size * self.span()];
        for (peer, block) in bytes.chunks_mut(self.span()).enumerate() {
            let payload = Rng(seed_of(peer)).bytes(LEN);
            let mut rest = &payload[..];
            for &(start, len) in &runs {
                block[start as usize..][..len].copy_from_slice(&rest[..len]);
                rest = &rest[len..];
            }
        }
        bytes
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Host,
    Gpu,
}

fn exchange(
    rank: &mut Rank,
    call: usize,
    (awareness, placement): (Awareness, Placement),
    mut places: [Place; 2],
) {
    let (all, me, size) = (Datatype::all(), rank.me, rank.size);
    let mut types = [&all[(call + me) % all.len()], &all[(3 * call + 2 * me + 1) % all.len()]];
    if placement == Placement::InPlace {
        (types[1], places[1]) = (types[0], places[0]);
    }
    let expected = types[1].image(size, |peer| seed(call, peer, me));
    let sent = types[0].image(size, |peer| seed(call, me, peer));
    let mut host = [sent, vec![UNTOUCHED; expected.len()]];
    let gpu = host.each_ref().map(|bytes| rank.buffer(bytes.len()));
    let bases = [0, 1].map(|side| match places[side] {
        Place::Host => host[side].as_mut_ptr(),
        Place::Gpu => {
            rank.stream.upload(&host[side], gpu[side].as_slice()).unwrap();
            ptr::without_provenance_mut(gpu[side].as_slice().address() as usize)
        }
    });
    let elements = types.map(|it| Element::new(it.layout.clone(), it.extent as isize));
    let block = |side: usize, peer: usize| {
        let base = bases[side].wrapping_add(peer * types[side].span());
        Block::of(base, types[side].count(), &elements[side])
    };
    let result = usize::from(placement == Placement::Separate);
    let [send, recv] =
        [0, result].map(|side| Blocks::Even { first: block(side, 0), stride: types[side].span() });
    let memory = if places == [Place::Host; 2] { Memory::Host } else { Memory::HostOrCuda };
    // SAFETY: each block lies in its buffer.
    let args = unsafe { CollArgs::new(raw::Form::Listed, placement, send, recv) };
    raw::exchange_any_memory(&mut rank.team, (awareness, memory), args, &mut || {}).unwrap();
    match places[result] {
        Place::Host => assert_same(&host[result], &expected),
        Place::Gpu => rank.expect(gpu[result].as_slice(), &expected),
    }
}

pub(crate) fn strided_blocks(rank: &mut Rank) {
    for call in 0..Datatype::all().len() {
        for placement in [Placement::Separate, Placement::InPlace] {
            exchange(rank, call, (Awareness::Shared, placement), [Place::Gpu; 2]);
        }
    }
}

/// In a new team, so that ranks come to use their GPUs one after another.
pub(crate) fn host_and_gpu_ranks(rank: &mut Rank) {
    rank.team = rank.factory.team();
    mix_places(rank, Awareness::Shared);
}

pub(crate) fn cuda_after_the_vote(rank: &mut Rank) {
    mix_places(rank, Awareness::Alone);
}

fn mix_places(rank: &mut Rank, awareness: Awareness) {
    for call in 0..10 {
        let mut rng = Rng(seed(call, rank.me, 0));
        let places = match call {
            0..4 => [if rank.me % 3 < call { Place::Gpu } else { Place::Host }; 2],
            _ => [(); 2].map(|()| [Place::Host, Place::Gpu, Place::Gpu][rng.below(3)]),
        };
        for placement in [Placement::Separate, Placement::InPlace] {
            exchange(rank, call, (awareness, placement), places);
        }
    }
}
