//! A plain alltoall from C that differs from the thread's last one at most in its buffers.
//!
//! Reading the arguments anew would take a third of a small call.

use sidestep::raw::{Blocks, CollArgs, Form, Placement};

use crate::args::Reader;
use crate::call::Call;
use crate::gpu::HostBuffers;
use crate::job::Job;

/// A call whose datatypes were dense. It holds until a handle is freed.
pub(crate) struct Repeat {
    words: [usize; 7],
    block_len: usize,
    buffer_len: usize,
}

impl Repeat {
    /// For the call that `reader` has just read.
    #[inline(always)]
    pub(crate) fn of(call: Call, reader: &Reader, ranks: usize) -> Option<Self> {
        let (words, block_len) = call.as_plain().zip(reader.dense_len)?;
        Some(Self { words, block_len, buffer_len: block_len.saturating_mul(ranks) })
    }

    /// `None` leaves the call to be read in full.
    ///
    /// # Safety
    /// The words are those of the program's open call, and no handle has been freed since this one.
    #[inline(always)]
    pub(crate) unsafe fn args<'a>(
        &self,
        job: &Job,
        [send, send_count, send_type, recv, recv_count, recv_type, comm]: [usize; 7],
        host_buffers: &mut HostBuffers,
    ) -> Option<CollArgs<'a>> {
        let in_place = job.host.family.in_place();
        let is_buffer = |buffer| buffer != 0 && buffer != in_place;
        let is_repeat = send_count as u32 == self.words[1] as u32
            && send_type == self.words[2]
            && recv_count as u32 == self.words[4] as u32
            && recv_type == self.words[5]
            && comm == self.words[6]
            && is_buffer(send)
            && is_buffer(recv)
            && send.abs_diff(recv) >= self.buffer_len
            && host_buffers.contains(&job.gpu, [send, recv]);
        let [send, recv] = [send, recv].map(|it| Blocks::dense(it as *mut u8, self.block_len));
        // SAFETY: the program lends both buffers, which are dense, apart and in host memory.
        is_repeat.then(|| unsafe { CollArgs::new(Form::Even, Placement::Separate, send, recv) })
    }
}
