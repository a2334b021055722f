//! Control messages among the ranks, carried by the team's engine.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sidestep_telemetry::{Collective, Communicator, Ticket};
use sidestep_transport::Key;

use crate::args::{Blocks, CollArgs, Form, Placement};
pub(super) use crate::engine::Liveness as Lifeline;
use crate::engine::{self, EngineHandle, TagHandle};
use crate::protocol::Cause;
use crate::{Context, Error, Member, Result};

/// Starts each letter, so that a peer's payload is not taken for one.
const SEAL: [u8; 4] = *b"gpu1";
/// Within every eager limit.
const LETTER: usize = 192;

/// The team's engine for the length of a call, and what to do while waiting.
pub(crate) struct Talk<'a> {
    engine: &'a mut EngineHandle,
    idle: &'a mut dyn FnMut(),
}

/// Room for one letter to and from each rank.
#[derive(Default)]
pub(crate) struct Mail {
    outgoing: Vec<[u8; LETTER]>,
    incoming: Vec<[u8; LETTER]>,
}

impl<'a> Talk<'a> {
    pub(crate) fn new(engine: &'a mut EngineHandle, idle: &'a mut dyn FnMut()) -> Self {
        // The requests in flight come first.
        engine.with(|_| ());
        Self { engine, idle }
    }

    pub(super) fn rank(&self) -> usize {
        self.engine.rank
    }

    pub(super) fn size(&self) -> usize {
        self.engine.size
    }

    pub(super) fn context(&self) -> &Context {
        &self.engine.context
    }

    pub(super) fn member(&self, rank: usize) -> Member {
        self.engine.peek(|engine| engine.roster().members[rank].clone())
    }

    /// Gives the team's error, if it has failed.
    pub(super) fn check(&self) -> Result<()> {
        self.engine.peek(|engine| engine.check())
    }

    /// Fails the team.
    pub(super) fn refuse(&mut self, error: Error) -> Error {
        self.engine.refuse(error)
    }

    /// Fails the team unless a block's two lengths agree. Each comes after its rank.
    pub(super) fn compare(
        &mut self,
        sender: (usize, u64),
        receiver: (usize, u64),
        takes_less: bool,
    ) -> Result<()> {
        Cause::compare(sender, receiver, takes_less).map_err(|cause| self.engine.fail(cause))
    }

    /// Where a page of a peer's heap is in this process, if it shares memory with this rank.
    pub(super) fn map(
        &self,
        peer: usize,
        key: &Key,
        page: (u64, usize),
    ) -> Option<(*mut u8, Lifeline)> {
        self.engine.peek(|engine| engine.map(peer, key, page))
    }

    pub(super) fn communicator(&self) -> Option<Communicator> {
        self.engine.peek(|engine| engine.communicator().cloned())
    }

    /// Tells telemetry of a call whose bytes the engine does not move.
    pub(super) fn announce(&mut self, call: Collective) -> Option<Ticket> {
        self.engine.with(|engine| engine.announce(call))
    }

    /// The engine's calls in `steps` count as one call of the program, which has these arguments.
    pub(super) fn as_one_call<T>(
        &mut self,
        args: &CollArgs<'_>,
        steps: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.engine.with(|engine| engine.begin_steps(args));
        let outcome = steps(self);
        self.engine.with(|engine| engine.end_steps());
        outcome
    }

    /// An ordinary call on host memory.
    pub(crate) fn run(&mut self, args: CollArgs<'_>) -> Result<()> {
        self.engine.run(args, self.idle)
    }

    /// Sends `outgoing[p]` to each rank `p`, and gives what they sent.
    pub(super) fn exchange_bytes(&mut self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.engine.exchange_bytes(&outgoing, self.idle)
    }

    /// Collective.
    pub(super) fn open_tag(&mut self) -> Result<TagHandle> {
        self.engine.open_tag(self.idle)
    }

    /// Sends `said[p]` to each rank `p`, and fills `heard` with what they sent.
    pub(crate) fn swap<T: Serialize + DeserializeOwned>(
        &mut self,
        mail: &mut Mail,
        said: impl Iterator<Item = T>,
        mut heard: impl FnMut(T),
    ) -> Result<()> {
        mail.outgoing.clear();
        mail.outgoing.extend(said.map(|message| write_letter(&message)));
        mail.incoming.resize(self.engine.size, [0; LETTER]);
        let (outgoing, incoming) = (mail.outgoing.as_mut_ptr(), mail.incoming.as_mut_ptr());
        assert_eq!(mail.outgoing.len(), self.engine.size, "one letter for each rank");
        let [sent, received] = [outgoing, incoming].map(|all| Blocks::dense(all.cast(), LETTER));
        // SAFETY: both vectors have a letter for each rank.
        let args = unsafe { CollArgs::new(Form::Listed, Placement::Separate, sent, received) };
        self.engine.run_internal(args, self.idle)?;
        for (peer, letter) in mail.incoming.iter().enumerate() {
            heard(read_letter(letter).ok_or_else(|| {
                let peer = self.member(peer);
                Error::InvalidArgument(format!(
                    "{peer} made a host call where this rank made a GPU one"
                ))
            })?);
        }
        Ok(())
    }

    /// Returns once every rank has come here.
    pub(crate) fn meet(&mut self) -> Result<()> {
        self.engine.run_internal(CollArgs::EMPTY, self.idle)
    }

    /// Meets, and gives the largest of each number over all ranks.
    pub(crate) fn most(&mut self, mail: &mut Mail, own: [u64; 2]) -> Result<[u64; 2]> {
        let (mut most, said) = (own, std::iter::repeat_n(own, self.engine.size));
        self.swap(mail, said, |theirs| most = [most[0].max(theirs[0]), most[1].max(theirs[1])])?;
        Ok(most)
    }

    pub(crate) fn wait_until(&mut self, is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        engine::wait_until(self.idle, is_over)
    }
}

pub(crate) fn write_letter(message: &impl Serialize) -> [u8; LETTER] {
    let mut letter = [0; LETTER];
    postcard::to_slice(&(SEAL, message), &mut letter).expect("every message fits a letter");
    letter
}

pub(crate) fn read_letter<T: DeserializeOwned>(letter: &[u8; LETTER]) -> Option<T> {
    postcard::from_bytes(letter.strip_prefix(&SEAL)?).ok()
}
