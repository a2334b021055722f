//! From the arguments of an alltoall, in any spelling, to one block for each peer.

use std::ffi::c_int;
use std::ptr::NonNull;

use sidestep::raw::Block;

use crate::datatype::{Datatype, Datatypes};
use crate::error::{Pass, Stop};
use crate::host::Fortran;
use crate::host::abi::Handle;
use crate::run::Run;

/// The most arguments that any entry point takes.
pub(crate) const MAX_WORDS: usize = 12;

/// Which of the three functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Buffer, count and datatype.
    Plain,
    /// Buffer, counts, displacements in elements, and datatype.
    V,
    /// Buffer, counts, displacements in bytes, and datatypes.
    W,
}

impl Form {
    pub(crate) const fn words_per_side(self) -> usize {
        if matches!(self, Self::Plain) { 3 } else { 4 }
    }

    /// The arguments up to and including the communicator.
    pub(crate) const fn words(self) -> usize {
        2 * self.words_per_side() + 1
    }
}

/// How the arguments are passed.
#[derive(Clone, Copy)]
pub(crate) enum Binding<'a> {
    C,
    /// The `_c` functions: counts and displacements have 64 bits.
    LargeCount,
    /// Everything is passed by address.
    Fortran(&'a Fortran),
}

/// The arguments of one call, as it arrived.
pub(crate) struct Call<'a> {
    pub(crate) form: Form,
    pub(crate) binding: Binding<'a>,
    pub(crate) words: &'a [usize],
}

impl Call<'_> {
    /// The send and receive buffers, as C would pass them.
    #[inline(always)]
    pub(crate) fn buffers(&self) -> [usize; 2] {
        let [send, receive] = [self.words[0], self.words[self.form.words_per_side()]];
        match self.binding {
            Binding::Fortran(fortran) => [fortran.buffer(send), fortran.buffer(receive)],
            _ => [send, receive],
        }
    }

    /// # Safety
    /// The words are those of a program's call.
    #[inline(always)]
    pub(crate) unsafe fn comm(&self, run: &Run) -> Handle {
        let word = self.words[self.form.words() - 1];
        match self.binding {
            // SAFETY: the caller's promise.
            Binding::Fortran(fortran) => fortran.comm(unsafe { *(word as *const c_int) }),
            _ => run.host.family.handle(word),
        }
    }
}

impl Binding<'_> {
    #[inline(always)]
    unsafe fn number(self, word: usize) -> i64 {
        match self {
            Self::C => (word as c_int).into(),
            Self::LargeCount => word as i64,
            // SAFETY: Fortran passes the address of an `INTEGER`.
            Self::Fortran(_) => unsafe { self.number_at(word, 0) },
        }
    }

    #[inline(always)]
    unsafe fn number_at(self, array: usize, index: usize) -> i64 {
        // SAFETY: the caller passes one of the call's arrays, and a rank.
        unsafe {
            match self {
                Self::LargeCount => *(array as *const i64).add(index),
                _ => (*(array as *const c_int).add(index)).into(),
            }
        }
    }

    #[inline(always)]
    unsafe fn datatype(self, run: &Run, word: usize) -> Handle {
        match self {
            // SAFETY: Fortran passes the address of a handle.
            Self::Fortran(_) => unsafe { self.datatype_at(run, word, 0) },
            _ => run.host.family.handle(word),
        }
    }

    #[inline(always)]
    unsafe fn datatype_at(self, run: &Run, array: usize, index: usize) -> Handle {
        // SAFETY: the caller passes one of the call's arrays, and a rank.
        unsafe {
            match self {
                Self::Fortran(fortran) => fortran.datatype(*(array as *const c_int).add(index)),
                _ => run.host.handle_at(array, index),
            }
        }
    }
}

/// `count` values of a datatype at `base`; without a datatype, `count` bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) base: usize,
    pub(crate) count: usize,
    pub(crate) datatype: Option<NonNull<Datatype>>,
}

impl Piece {
    const EMPTY: Self = Self { base: 0, count: 0, datatype: None };

    /// Gives the piece and its length.
    #[inline(always)]
    fn new(base: usize, count: usize, datatype: &Datatype) -> Result<(Self, usize), Pass> {
        match datatype.element.size().checked_mul(count) {
            Some(0) => Ok((Self::EMPTY, 0)),
            // A null buffer is MPI_BOTTOM, which needs a datatype of absolute addresses.
            Some(bytes) if datatype.lowest_byte(base) != 0 => {
                Ok((Self { base, count, datatype: Some(datatype.into()) }, bytes))
            }
            _ => Err(Pass::InvalidArguments),
        }
    }

    #[inline(always)]
    unsafe fn block(&self) -> Block {
        match self.datatype {
            Some(datatype) => {
                // SAFETY: the caller promises that the datatype is alive.
                Block::of(self.base as *mut u8, self.count, unsafe { &datatype.as_ref().element })
            }
            None => Block::contiguous(self.base as *mut u8, self.count),
        }
    }
}

/// What one call sends to each peer, and receives from it.
#[derive(Default)]
pub(crate) struct Plan {
    /// Empty in place.
    pub(crate) sends: Vec<Piece>,
    pub(crate) receives: Vec<Piece>,
    bytes: usize,
}

impl Plan {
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
        run: &Run,
        call: &Call,
        peers: usize,
        datatypes: &mut Datatypes,
    ) -> Result<(), Stop> {
        let ([send, receive], in_place) = (call.buffers(), run.host.family.in_place());
        if receive == in_place {
            return Err(Pass::InvalidArguments.into());
        }
        let (send_words, receive_words) = call.words.split_at(call.form.words_per_side());
        let mut reader = Reader { run, call, peers, datatypes, bytes: 0 };
        self.sends.clear();
        self.receives.clear();
        // SAFETY: the caller's promise.
        unsafe {
            if send != in_place {
                reader.side(send, send_words, &mut self.sends)?;
            }
            reader.side(receive, receive_words, &mut self.receives)?;
        }
        self.bytes = reader.bytes;
        // MPICH refuses aliased buffers, and Open MPI has its own result for them.
        if call.form == Form::Plain && send == receive && self.is_aliased() {
            return Err(Pass::InvalidArguments.into());
        }
        Ok(())
    }

    fn is_aliased(&self) -> bool {
        self.bytes > 0 && self.sends == self.receives
    }

    /// The bytes on both sides together.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        self.sends.is_empty()
    }

    /// The length of a plain call's blocks, if each buffer is just those bytes, one block after
    /// another.
    ///
    /// # Safety
    /// As for [`blocks`](Self::blocks).
    pub(crate) unsafe fn dense_len(&self) -> Option<usize> {
        let len = |piece: &Piece| {
            // SAFETY: the caller's promise.
            let element = unsafe { &piece.datatype?.as_ref().element };
            element.is_dense().then(|| piece.count * element.size())
        };
        len(self.sends.first()?).filter(|&sent| self.receives.first().and_then(len) == Some(sent))
    }

    /// The send and receive blocks for `peer`.
    ///
    /// # Safety
    /// The datatypes given to `fill` have not been cleared since.
    #[inline(always)]
    pub(crate) unsafe fn blocks(&self, peer: usize) -> (Block, Block) {
        let receive = &self.receives[peer];
        // SAFETY: the caller's promise.
        unsafe { (self.sends.get(peer).unwrap_or(receive).block(), receive.block()) }
    }
}

struct Reader<'a> {
    run: &'a Run,
    call: &'a Call<'a>,
    peers: usize,
    datatypes: &'a mut Datatypes,
    bytes: usize,
}

impl Reader<'_> {
    /// Reads one side, whose arguments start at `words`.
    #[inline(always)]
    unsafe fn side(
        &mut self,
        buffer: usize,
        words: &[usize],
        pieces: &mut Vec<Piece>,
    ) -> Result<(), Stop> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.call.form {
                Form::Plain => self.equal(buffer, [words[1], words[2]], pieces),
                _ => self.varying(buffer, [words[1], words[2], words[3]], pieces),
            }
        }
    }

    #[inline(always)]
    unsafe fn equal(
        &mut self,
        buffer: usize,
        [count, datatype]: [usize; 2],
        pieces: &mut Vec<Piece>,
    ) -> Result<(), Stop> {
        let (run, binding) = (self.run, self.call.binding);
        // SAFETY: the caller's promise.
        let count = valid_count(unsafe { binding.number(count) })?;
        let (mut first, mut stride) = (Piece::EMPTY, 0);
        if count > 0 {
            // SAFETY: the caller's promise.
            let datatype = unsafe { self.datatypes.get(run, binding.datatype(run, datatype)) }?;
            let bytes;
            (first, bytes) = Piece::new(buffer, count, datatype)?;
            stride = count.wrapping_mul(datatype.element.extent() as usize);
            self.bytes = self.bytes.saturating_add(bytes.saturating_mul(self.peers));
        }
        let base = |peer: usize| first.base.wrapping_add(peer.wrapping_mul(stride));
        pieces.extend((0..self.peers).map(|peer| Piece { base: base(peer), ..first }));
        Ok(())
    }

    #[inline(always)]
    unsafe fn varying(
        &mut self,
        buffer: usize,
        [counts, displacements, datatypes]: [usize; 3],
        pieces: &mut Vec<Piece>,
    ) -> Result<(), Stop> {
        let Call { form, binding, .. } = *self.call;
        if counts == 0 {
            return Err(Pass::InvalidArguments.into());
        }
        for peer in 0..self.peers {
            // SAFETY: the caller's promise.
            let count = valid_count(unsafe { binding.number_at(counts, peer) })?;
            if count == 0 {
                pieces.push(Piece::EMPTY);
                continue;
            }
            if displacements == 0 || datatypes == 0 {
                return Err(Pass::InvalidArguments.into());
            }
            // SAFETY: the caller's promise.
            let (displacement, datatype) = unsafe {
                let handle = match form {
                    Form::W => binding.datatype_at(self.run, datatypes, peer),
                    _ => binding.datatype(self.run, datatypes),
                };
                (binding.number_at(displacements, peer), self.datatypes.get(self.run, handle)?)
            };
            let unit = if form == Form::W { 1 } else { datatype.element.extent() };
            let base = buffer.wrapping_add_signed(unit.wrapping_mul(displacement as isize));
            let (piece, bytes) = Piece::new(base, count, datatype)?;
            self.bytes = self.bytes.saturating_add(bytes);
            pieces.push(piece);
        }
        Ok(())
    }
}

#[inline(always)]
fn valid_count(count: i64) -> Result<usize, Pass> {
    usize::try_from(count).or(Err(Pass::InvalidArguments))
}
