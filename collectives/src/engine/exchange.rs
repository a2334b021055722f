//! The arguments of a call, in a form that outlasts the function that was given them.

use std::ptr;
use std::sync::Arc;

use sidestep_transport::Access;

use crate::args::Block;
use crate::engine::{Engine, Form, Placement, Progress};
use crate::memory::Registration;

/// Which bytes a call sends and receives.
#[derive(Clone)]
pub struct Exchange {
    placement: Placement,
    blocks: Blocks,
    registrations: Vec<Arc<Registration>>,
}

#[derive(Clone)]
enum Blocks {
    Even { send: Row, recv: Row },
    Listed(Form, Vec<(Block, Block)>),
}

/// Equal blocks, side by side.
#[derive(Clone, Copy)]
struct Row {
    start: usize,
    block_len: usize,
}

impl Row {
    #[inline(always)]
    fn nth(self, peer: usize) -> Block {
        let start = ptr::with_exposed_provenance_mut(self.start + peer * self.block_len);
        Block::contiguous(start, self.block_len)
    }
}

impl Exchange {
    /// Each side is its start, and the bytes in each of its blocks.
    #[inline]
    pub fn even(placement: Placement, send: (*mut u8, usize), recv: (*mut u8, usize)) -> Self {
        let [send, recv] = [send, recv]
            .map(|(start, block_len)| Row { start: start.expose_provenance(), block_len });
        Self { placement, blocks: Blocks::Even { send, recv }, registrations: Vec::new() }
    }

    /// What goes to, and comes from, each rank in turn.
    pub fn listed(
        form: Form,
        placement: Placement,
        blocks: impl Iterator<Item = (Block, Block)>,
    ) -> Self {
        Self {
            placement,
            blocks: Blocks::Listed(form, blocks.collect()),
            registrations: Vec::new(),
        }
    }

    /// Makes a network register its memory once, and not in every call.
    ///
    /// # Safety
    /// The blocks must stay mapped until it is dropped, and it must serve one team, of `size` ranks.
    pub(crate) unsafe fn persist(&mut self, size: usize) {
        if self.placement == Placement::InPlace {
            // Such calls are staged.
            return;
        }
        let (sent, received): (Vec<_>, Vec<_>) = (0..size).map(|peer| self.pair(peer)).unzip();
        // SAFETY: the caller's promise, and no other call sees what lies between the blocks.
        let registrations = unsafe {
            [
                Registration::of_blocks(&received, Access::ReadWrite),
                Registration::of_blocks(&sent, Access::Read),
            ]
        };
        self.registrations = registrations.into_iter().flatten().map(Arc::new).collect();
    }

    /// # Safety
    /// As for [`Engine::start`].
    #[inline]
    pub(crate) unsafe fn enter(&self, engine: &mut Engine) -> Progress {
        // SAFETY: the caller's promise.
        engine.with_registrations(&self.registrations, |engine| unsafe {
            match &self.blocks {
                &Blocks::Even { send, recv } => engine
                    .start(Form::Even, self.placement, |peer| (send.nth(peer), recv.nth(peer))),
                Blocks::Listed(form, blocks) => {
                    engine.start(*form, self.placement, |peer| blocks[peer])
                }
            }
        })
    }

    fn pair(&self, peer: usize) -> (Block, Block) {
        match &self.blocks {
            Blocks::Even { send, recv } => (send.nth(peer), recv.nth(peer)),
            Blocks::Listed(_, blocks) => blocks[peer],
        }
    }
}
