//! From a call's arguments to one block for each peer.

use std::ops::Range;
use std::ptr::NonNull;

use sidestep::raw::{self, Block, Placement};

use crate::call::{Call, Form};
use crate::datatype::{Datatype, Datatypes};
use crate::error::{Fallback, Unserved};
use crate::gpu::is_host_memory;
use crate::host::abi::Handle;
use crate::job::Job;

/// `count` values of a datatype at `base`; without a datatype, `count` bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) base: usize,
    pub(crate) count: usize,
    pub(crate) datatype: Option<NonNull<Datatype>>,
}

impl Piece {
    const EMPTY: Self = Self { base: 0, count: 0, datatype: None };

    /// Gives the piece and its length.
    #[inline(always)]
    fn new(base: usize, count: usize, datatype: &Datatype) -> Result<(Self, usize), Fallback> {
        match datatype.element.size().checked_mul(count) {
            Some(0) => Ok((Self::EMPTY, 0)),
            // A null buffer is MPI_BOTTOM, which needs a datatype of absolute addresses.
            Some(bytes) if datatype.lowest_byte(base) != 0 => {
                Ok((Self { base, count, datatype: Some(datatype.into()) }, bytes))
            }
            _ => Err(Fallback::InvalidArguments),
        }
    }

    /// # Safety
    /// The datatype is alive, here and below.
    #[inline(always)]
    pub(crate) unsafe fn datatype(&self) -> Option<&Datatype> {
        // SAFETY: the pointer was made from a reference.
        self.datatype.map(|datatype| unsafe { datatype.as_ref() })
    }

    #[inline(always)]
    pub(crate) unsafe fn block(&self) -> Block {
        // SAFETY: the datatype is alive.
        match unsafe { self.datatype() } {
            Some(datatype) => Block::of(self.base as *mut u8, self.count, &datatype.element),
            None => Block::contiguous(self.base as *mut u8, self.count),
        }
    }

    pub(crate) unsafe fn is_dense(&self) -> bool {
        // SAFETY: the datatype is alive.
        unsafe { self.datatype() }.is_none_or(|datatype| datatype.element.is_dense())
    }

    pub(crate) unsafe fn is_on_gpu(&self) -> bool {
        // SAFETY: the datatype is alive.
        unsafe { self.datatype() }.is_some_and(|it| !is_host_memory(it.lowest_byte(self.base)))
    }

    unsafe fn span(&self) -> Option<Range<usize>> {
        // SAFETY: the datatype is alive.
        unsafe { self.datatype() }.map(|datatype| datatype.span(self.base, self.count))
    }
}

/// The pieces of one buffer: those in `listed` or, if that is empty, `first` and its like.
#[derive(Default)]
struct Side {
    first: Piece,
    stride: usize,
    listed: Vec<Piece>,
    /// From the lowest byte of all pieces to past the highest.
    span: Range<usize>,
    bytes: usize,
    is_opaque: bool,
    /// The buffer and the datatype of the alltoallv that `listed` was read from, if it still is that.
    read_from: Option<(usize, Handle)>,
    /// Its count and displacement for each peer.
    numbers: Vec<[i64; 2]>,
}

impl Side {
    #[inline(always)]
    fn piece(&self, peer: usize) -> Piece {
        match self.listed.get(peer) {
            Some(&piece) => piece,
            None => Piece {
                base: self.first.base.wrapping_add(peer.wrapping_mul(self.stride)),
                ..self.first
            },
        }
    }

    fn list(&mut self, peers: usize) -> &mut [Piece] {
        self.read_from = None;
        self.listed = (0..peers).map(|peer| self.piece(peer)).collect();
        &mut self.listed
    }
}

/// What one call sends to each peer, and receives from it.
#[derive(Default)]
pub(crate) struct Args {
    send: Side,
    receive: Side,
    is_in_place: bool,
    is_plain: bool,
    lists: (Vec<Block>, Vec<Block>),
    /// The send pieces that reach into a receive piece's span, by peer.
    overlapped: Vec<usize>,
    is_opaque: bool,
    peers: usize,
    bytes: usize,
}

impl Args {
    /// Plans `call`. The plan points into `datatypes`.
    ///
    /// Arguments count as invalid only where no host would run the call. Passing on one that it
    /// does run would leave this rank in the host's alltoall, and the others in ours. So a
    /// datatype is not even looked at if its count is zero.
    ///
    /// # Safety
    /// `call` is a program's call on a communicator of `peers` ranks.
    #[inline(always)]
    pub(crate) unsafe fn fill(
        &mut self,
        job: &Job,
        call: &Call,
        peers: usize,
        datatypes: &mut Datatypes,
    ) -> Result<(), Unserved> {
        let ([send, receive], in_place) = (call.buffers(), job.host.family.in_place());
        if receive == in_place {
            return Err(Fallback::InvalidArguments.into());
        }
        let (send_words, receive_words) = call.words.split_at(call.form.words_per_side());
        let mut reader = Reader { job, call, peers, datatypes };
        (self.is_in_place, self.peers) = (send == in_place, peers);
        self.is_plain = call.form == Form::Plain;
        // SAFETY: the caller's promise.
        unsafe {
            if send != in_place {
                reader.side(send, send_words, &mut self.send)?;
            }
            reader.side(receive, receive_words, &mut self.receive)?;
        }
        let sent = if send == in_place { &self.receive } else { &self.send };
        self.bytes = sent.bytes.saturating_add(self.receive.bytes);
        self.is_opaque = sent.is_opaque | self.receive.is_opaque;
        self.overlapped.clear();
        let (sent, received) = (&self.send.span, &self.receive.span);
        if send != in_place && sent.start < received.end && received.start < sent.end {
            // SAFETY: `datatypes` holds them.
            unsafe { self.find_overlaps() };
        }
        Ok(())
    }

    /// The standard forbids overlapping buffers, but hosts run such calls, and only this rank knows
    /// of them. So they cannot be passed on.
    #[inline(never)]
    unsafe fn find_overlaps(&mut self) {
        let (send, receive, peers) = (&self.send, &self.receive, 0..self.peers);
        if peers.clone().all(|peer| send.piece(peer) == receive.piece(peer)) {
            self.is_in_place = true;
            return;
        }
        // SAFETY: the caller's datatypes are alive.
        let span = |side: &Side, peer| unsafe { side.piece(peer).span() };
        let mut received: Vec<_> = peers.clone().filter_map(|peer| span(receive, peer)).collect();
        received.sort_unstable_by_key(|span| span.start);
        // Each now ends where the furthest so far does.
        for index in 1..received.len() {
            received[index].end = received[index].end.max(received[index - 1].end);
        }
        let is_hit = |sent: Range<usize>| {
            let before = &received[..received.partition_point(|it| it.start < sent.end)];
            before.last().is_some_and(|it| sent.start < it.end)
        };
        self.overlapped.extend(peers.filter(|&peer| span(send, peer).is_some_and(is_hit)));
    }

    /// The datatypes that it points into are gone.
    pub(crate) fn forget(&mut self) {
        (self.send.read_from, self.receive.read_from) = (None, None);
    }

    pub(crate) fn overlapped(&self) -> &[usize] {
        &self.overlapped
    }

    /// Whether some datatype could not be decoded, so that its blocks say only how long they are.
    pub(crate) fn is_opaque(&self) -> bool {
        self.is_opaque
    }

    /// Whether the blocks can be used as they are, if they are in host memory.
    #[inline]
    pub(crate) fn is_direct(&self) -> bool {
        !self.is_opaque && self.overlapped.is_empty()
    }

    /// Whether `call` names the same memory, or nearly, on both sides.
    pub(crate) fn is_aliased(&self, job: &Job, call: &Call) -> bool {
        !self.overlapped.is_empty() || self.is_in_place && !call.says_in_place(job)
    }

    /// The pieces to send, of which there are none in place, and those to receive.
    pub(crate) fn pieces_mut(&mut self) -> (&mut [Piece], &mut [Piece]) {
        let sent = if self.is_in_place { 0 } else { self.peers };
        (self.send.list(sent), self.receive.list(self.peers))
    }

    /// The bytes on both sides together.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.is_plain
    }

    #[inline]
    pub(crate) fn form(&self) -> raw::Form {
        if self.is_plain { raw::Form::Even } else { raw::Form::AtMost }
    }

    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        self.is_in_place
    }

    #[inline]
    pub(crate) fn placement(&self) -> Placement {
        if self.is_in_place { Placement::InPlace } else { Placement::Separate }
    }

    /// The length of a plain call's blocks, if each buffer is just those bytes, one block after
    /// another.
    ///
    /// # Safety
    /// As for [`blocks`](Self::blocks).
    pub(crate) unsafe fn dense_len(&self) -> Option<usize> {
        let len = |piece: &Piece| {
            // SAFETY: the caller's promise.
            let element = &unsafe { piece.datatype() }?.element;
            element.is_dense().then(|| piece.count * element.size())
        };
        len(&self.receive.first).filter(|&it| {
            !self.is_in_place && self.is_direct() && len(&self.send.first) == Some(it)
        })
    }

    pub(crate) unsafe fn args(&mut self) -> raw::CollArgs<'_> {
        let mut lists = std::mem::take(&mut self.lists);
        lists.0.clear();
        lists.1.clear();
        // SAFETY: the datatypes are alive.
        lists.extend((0..self.peers).map(|peer| unsafe { self.blocks(peer) }));
        self.lists = lists;
        let [send, recv] = [&self.lists.0, &self.lists.1].map(|list| raw::Blocks::Listed(list));
        // SAFETY: the program lends the blocks.
        unsafe { raw::CollArgs::new(self.form(), self.placement(), send, recv) }
    }

    /// The send and receive blocks for `peer`.
    ///
    /// # Safety
    /// The datatypes given to `fill` have not been cleared since.
    #[inline(always)]
    pub(crate) unsafe fn blocks(&self, peer: usize) -> (Block, Block) {
        let send = if self.is_in_place { &self.receive } else { &self.send };
        // SAFETY: the caller's promise.
        unsafe { (send.piece(peer).block(), self.receive.piece(peer).block()) }
    }
}

struct Reader<'a> {
    job: &'a Job,
    call: &'a Call<'a>,
    peers: usize,
    datatypes: &'a mut Datatypes,
}

impl Reader<'_> {
    /// Reads one side, whose arguments start at `words`.
    #[inline(always)]
    unsafe fn side(
        &mut self,
        buffer: usize,
        words: &[usize],
        side: &mut Side,
    ) -> Result<(), Unserved> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.call.form {
                Form::Plain => self.equal(buffer, [words[1], words[2]], side),
                _ => self.varying(buffer, [words[1], words[2], words[3]], side),
            }
        }
    }

    #[inline(always)]
    unsafe fn equal(
        &mut self,
        buffer: usize,
        [count, datatype]: [usize; 2],
        side: &mut Side,
    ) -> Result<(), Unserved> {
        let (job, binding) = (self.job, self.call.binding);
        let count = valid_count(binding.number(count))?;
        let (mut first, mut stride) = (Piece::EMPTY, 0);
        side.listed.clear();
        (side.span, side.bytes, side.is_opaque, side.read_from) = (0..0, 0, false, None);
        if count > 0 {
            // SAFETY: the caller's promise.
            let datatype = unsafe { self.datatypes.get(job, job.host.family.handle(datatype)) }?;
            let bytes;
            (first, bytes) = Piece::new(buffer, count, datatype)?;
            stride = count.wrapping_mul(datatype.element.extent() as usize);
            side.bytes = bytes.saturating_mul(self.peers);
            if bytes > 0 {
                side.span = datatype.span(buffer, count.wrapping_mul(self.peers));
                side.is_opaque = datatype.is_opaque;
            }
        }
        (side.first, side.stride) = (first, stride);
        Ok(())
    }

    #[inline(always)]
    unsafe fn varying(
        &mut self,
        buffer: usize,
        [counts, displacements, datatypes]: [usize; 3],
        side: &mut Side,
    ) -> Result<(), Unserved> {
        let Call { form, binding, .. } = *self.call;
        if counts == 0 {
            return Err(Fallback::InvalidArguments.into());
        }
        // An FFT makes the same call again and again, and comparing is quicker than reading.
        let source = (form == Form::V && displacements != 0)
            .then(|| (buffer, self.job.host.family.handle(datatypes)));
        // SAFETY: both arrays have an entry for each peer.
        let numbers =
            |peer| [counts, displacements].map(|it| unsafe { binding.number_at(it, peer) });
        if source.is_some()
            && side.read_from == source
            && side.numbers.len() == self.peers
            && side.numbers.iter().enumerate().all(|(peer, known)| *known == numbers(peer))
        {
            return Ok(());
        }
        (side.read_from, side.is_opaque) = (None, false);
        let (pieces, mut low, mut high, mut total) = (&mut side.listed, usize::MAX, 0, 0usize);
        let mut known: Option<NonNull<Datatype>> = None;
        if pieces.len() != self.peers {
            pieces.resize(self.peers, Piece::EMPTY);
        }
        for (peer, piece) in pieces.iter_mut().enumerate() {
            // SAFETY: the array has an entry for each peer.
            let count = valid_count(unsafe { binding.number_at(counts, peer) })?;
            if count == 0 {
                *piece = Piece::EMPTY;
                continue;
            }
            // SAFETY: so have the other two, and `self.datatypes` keeps what it has given.
            let (displacement, datatype) = unsafe {
                let datatype = match known {
                    Some(known) if form == Form::V => known.as_ref(),
                    _ if displacements == 0 || datatypes == 0 => {
                        return Err(Fallback::InvalidArguments.into());
                    }
                    _ => {
                        let handle = match form {
                            Form::W => self.job.host.handle_at(datatypes, peer),
                            _ => self.job.host.family.handle(datatypes),
                        };
                        let datatype = self.datatypes.get(self.job, handle)?;
                        side.is_opaque |= datatype.is_opaque;
                        known.insert(datatype.into()).as_ref()
                    }
                };
                (binding.number_at(displacements, peer), datatype)
            };
            let unit = if form == Form::W { 1 } else { datatype.element.extent() };
            let base = buffer.wrapping_add_signed(unit.wrapping_mul(displacement as isize));
            let bytes;
            (*piece, bytes) = Piece::new(base, count, datatype)?;
            if bytes > 0 {
                let Range { start, end } = datatype.span(base, count);
                (low, high, total) = (low.min(start), high.max(end), total.saturating_add(bytes));
            }
        }
        (side.span, side.bytes, side.read_from) = (low..high, total, source);
        if source.is_some() {
            side.numbers.clear();
            side.numbers.extend((0..self.peers).map(numbers));
        }
        Ok(())
    }
}

#[inline(always)]
fn valid_count(count: i64) -> Result<usize, Fallback> {
    usize::try_from(count).or(Err(Fallback::InvalidArguments))
}
