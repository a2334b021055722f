//! A blocking call in a team that does not greet, as it was formed before any rank loaded CUDA.
//!
//! The peers make an ordinary call, so this rank must too: host memory stands in for its GPU blocks.

use std::ptr;

use sidestep_gpu::Stream;
use sidestep_gpu::raw::{Queue, RelaxedCapture, Rows};

use super::control::Talk;
use super::gpu::{Located, Pair};
use super::staging::HostBuffer;
use super::{Call, DeviceSide, chunks};
use crate::Result;
use crate::args::{Block, Blocks, CollArgs, Form, Placement};

impl DeviceSide {
    /// `exchange` is given the blocks, in host memory.
    ///
    /// # Safety
    /// The blocks must be valid until it returns.
    pub(crate) unsafe fn exchange_alone(
        &mut self,
        talk: &mut Talk<'_>,
        call: &Call<'_>,
        exchange: impl FnOnce(&mut Talk<'_>, CollArgs<'_>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            self.admit(talk, call).and_then(|stream| match stream {
                Some(stream) => self.exchange_stand_ins(talk, call, &stream, exchange),
                None => exchange(talk, call.args),
            })
        };
        outcome.map_err(|error| talk.refuse(error))
    }

    unsafe fn exchange_stand_ins(
        &mut self,
        talk: &mut Talk<'_>,
        &Call { form, placement, .. }: &Call<'_>,
        stream: &Stream,
        exchange: impl FnOnce(&mut Talk<'_>, CollArgs<'_>) -> Result<()>,
    ) -> Result<()> {
        let _mode = RelaxedCapture::new()?;
        let mut len = 0usize;
        let mut place = |located: &Located| {
            let offset = located.home.allocation().map(|_| len)?;
            len = len.saturating_add(located.block.len().next_multiple_of(16));
            Some(offset)
        };
        let offsets = self.pairs.iter().map(|Pair { send, recv }| match placement {
            Placement::Separate => [place(send), place(recv)],
            Placement::InPlace => [place(recv); 2],
        });
        let offsets: Vec<_> = offsets.collect();
        self.stand_in.take_if(|buffer| buffer.len() < len);
        let buffer = match &mut self.stand_in {
            Some(buffer) => buffer,
            none => none.insert(HostBuffer::new(&self.context, len)?),
        };
        let (start, address) = (buffer.start(), buffer.address(stream.device())?);

        let (mut packs, mut unpacks, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for (Pair { send, recv }, [sent, received]) in self.pairs.iter().zip(offsets) {
            let stand_in = |block: &Block, offset| {
                Block::contiguous(ptr::with_exposed_provenance_mut(start + offset), block.len())
            };
            let (mut send, mut recv) = (send.block, recv.block);
            if let Some(offset) = sent {
                // SAFETY: the caller's promise.
                unsafe { chunks::pack(&send, 0..send.len(), address + offset as u64, &mut packs) };
                send = stand_in(&send, offset);
            }
            if let Some(offset) = received {
                // SAFETY: the caller's promise.
                unsafe {
                    // What a shorter block leaves untouched goes back as it came.
                    if form == Form::AtMost && placement == Placement::Separate {
                        chunks::pack(&recv, 0..recv.len(), address + offset as u64, &mut packs);
                    }
                    chunks::unpack(&recv, 0..recv.len(), address + offset as u64, &mut unpacks)
                };
                recv = stand_in(&recv, offset);
            }
            blocks.push((send, recv));
        }
        // SAFETY: the caller's promise, and each stand-in has room for its block.
        unsafe {
            copy(talk, stream, &packs)?;
            let (sent, received): (Vec<_>, Vec<_>) = blocks.into_iter().unzip();
            exchange(
                talk,
                CollArgs::new(form, placement, Blocks::Listed(&sent), Blocks::Listed(&received)),
            )?;
            copy(talk, stream, &unpacks)
        }
    }
}

unsafe fn copy(talk: &mut Talk<'_>, stream: &Stream, copies: &[Rows]) -> Result<()> {
    // SAFETY: the caller's promise, and this waits for whatever was enqueued.
    let enqueued = unsafe { Queue::new(stream)?.copy(copies) };
    let end = stream.record()?;
    talk.wait_until(|| Ok(end.is_done()?))?;
    Ok(enqueued?)
}
