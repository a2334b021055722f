//! The shared heap: large blocks of a program's, in memory that the ranks of its node can map.
//!
//! `blocks` come from `segments`, which are mappings of one sparse `file`. Each byte lies in the
//! file at its own address, so a peer can map any block from that alone, and no mapping goes stale.
//!
//! All of this runs inside `malloc`. It may allocate only less than [`SMALLEST`], which is glibc's.
//! This crate is internal to Sidestep: its API may change in any release.

mod api;
mod blocks;
mod file;
mod fork;
mod gate;
mod huge;
mod mappings;
mod obstacle;
mod page_map;
mod process;
mod segments;
mod snapshot;
#[cfg(test)]
mod tests;

pub use api::{API, Api, Hold, adopt, adopted};
pub use blocks::{
    Contents, SMALLEST, allocate, contents_for_move, free, move_to, trim, usable_size,
};
pub use fork::{Refusal, fork_with, watch_forks};
pub use obstacle::Obstacle;
pub use page_map::{SegmentId, owns};
pub use segments::note_refusal;
pub use snapshot::note_stack;
