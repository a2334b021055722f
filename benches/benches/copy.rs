//! The copy loops: contiguous with each kind of store, and strided with each length of run.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use sidestep::raw::{Block, Element, Layout, Stores};

fn contiguous(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("contiguous");
    for len in [32 << 10, 1 << 20, 64 << 20] {
        let (from, mut to) = (vec![1u8; len], vec![2u8; len]);
        group.throughput(Throughput::Bytes(len as u64));
        for stores in [Stores::Cached, Stores::Streaming] {
            group.bench_function(BenchmarkId::new(format!("{stores:?}"), len), |bencher| {
                // SAFETY: both vectors have `len` bytes.
                bencher.iter(|| unsafe {
                    stores.copy(from.as_ptr(), black_box(to.as_mut_ptr()), len)
                });
            });
        }
    }
    group.finish();
}

fn strided(criterion: &mut Criterion) {
    const LEN: usize = 256 << 10;
    let mut group = criterion.benchmark_group("strided");
    group.throughput(Throughput::Bytes(LEN as u64));
    let (mut spread, mut packed) = (vec![1u8; 2 * LEN], vec![2u8; LEN]);
    for run in [8, 24, 128, 4096] {
        let element = Element::new(Layout::bytes(run), 2 * run as isize);
        let (block, len) = (Block::of(spread.as_mut_ptr(), LEN / run, &element), LEN / run * run);
        let packed = packed.as_mut_ptr();
        group.bench_function(BenchmarkId::new("pack", run), |bencher| {
            // SAFETY: the block takes every other run of `spread`, and fits `packed`.
            bencher.iter(|| unsafe { block.pack(0..len, black_box(packed), Stores::Cached) });
        });
        group.bench_function(BenchmarkId::new("unpack", run), |bencher| {
            // SAFETY: as above.
            bencher.iter(|| unsafe { block.unpack(0..len, black_box(packed), Stores::Cached) });
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    contiguous(&mut criterion);
    strided(&mut criterion);
    criterion.final_summary();
}
