//! One request of ours, from its start to its completion. A persistent one does that many times.

use std::ffi::c_int;
use std::sync::Arc;

use sidestep::Error;
use sidestep::raw::{self, CollArgs, Ticket};

use super::channel::Channel;
use super::member::Member;
use crate::args::Args;
use crate::bounce::Bounces;
use crate::call::Form;
use crate::datatype::Datatype;
use crate::error::{Failure, contain};
use crate::host::abi::SUCCESS;
use crate::job::Job;

/// The fields drop in order: a team ends its open call before the blocks go.
pub(super) struct Exchange {
    state: State,
    persistent: Option<(raw::Persistent, Channel)>,
    pub(super) member: Arc<Member>,
    bounces: Option<Box<Bounces>>,
    /// Strided blocks point into these.
    _datatypes: Vec<Arc<Datatype>>,
}

enum State {
    Inactive,
    Running(Ticket),
    /// With its error class, of which the program has yet to hear.
    Over(c_int),
}

impl Exchange {
    /// # Safety
    /// The program lends the call's blocks until the result completes, or while it is active if it is
    /// made persistent.
    pub(super) unsafe fn new(job: &Job, member: Arc<Member>, args: &Args) -> Result<Self, Failure> {
        let (is_on_gpu, mut bounces) = (args.has_gpu_block(), None);
        if is_on_gpu && !job.gpu.loaded().is_reached_by(job.host) {
            return Err(Failure::GpuRequest);
        } else if is_on_gpu || !args.is_direct() {
            bounces.insert(Box::new(Bounces::new(job, args, true)?)).keep_datatypes(job.host)?;
        }
        Ok(Self {
            state: State::Inactive,
            persistent: None,
            member,
            bounces,
            _datatypes: args.strided_datatypes(),
        })
    }

    /// For a call that has been started on dense blocks in host memory.
    pub(super) fn running(member: Arc<Member>, ticket: Ticket) -> Self {
        let state = State::Running(ticket);
        Self { state, persistent: None, member, bounces: None, _datatypes: Vec::new() }
    }

    fn coll<'a>(&'a self, args: &Args<'a>) -> CollArgs<'a> {
        // SAFETY: the blocks are lent, and those that are not direct have bounce buffers.
        unsafe { self.bounces.as_ref().map_or_else(|| args.coll(), |it| it.coll(args)) }
    }

    /// Starts a nonblocking call with the `args` that it was made for.
    pub(super) fn start(&mut self, job: &Job, args: &Args) -> Result<(), Failure> {
        // As with the blocking call, some ranks may omit this one.
        if args.is_empty && args.call().form() == Form::Plain {
            job.recorder().take_empty();
            self.state = State::Running(Ticket::DONE);
            return Ok(());
        }
        self.fill(job)?;
        let channel = self.member.channel.as_ref().expect("only such a member's calls are taken");
        self.state = State::Running(channel.with_team(|team| raw::start(team, self.coll(args))));
        Ok(())
    }

    /// Whether nothing is left for a wait to do.
    pub(super) fn is_done(&self) -> bool {
        self.bounces.is_none() && matches!(&self.state, State::Running(it) if it.is_done())
    }

    pub(super) fn make_persistent(&mut self, args: &Args, channel: Channel) {
        // SAFETY: the blocks last as long as the request, and only this team starts it.
        let call = channel.with_team(|team| unsafe { raw::persist(team, self.coll(args)) });
        self.persistent = Some((call, channel));
    }

    pub(super) fn is_persistent(&self) -> bool {
        self.persistent.is_some()
    }

    pub(super) fn is_active(&self) -> bool {
        !matches!(self.state, State::Inactive)
    }

    /// `MPI_Start`. Gives an error class.
    pub(super) fn restart(&mut self, job: &Job) -> c_int {
        if self.is_active() || !self.is_persistent() {
            return job.report(Failure::Request("started a request that is active"));
        }
        let outcome = contain(|| {
            let filled = self.fill(job);
            let (call, channel) = self.persistent.as_ref().expect("it is persistent");
            filled.inspect_err(|failure| refuse(channel, failure))?;
            self.state = State::Running(channel.with_team(|it| raw::start_persistent(it, call)));
            Ok(())
        });
        outcome.unwrap_or(Err(Failure::Panic)).map_or_else(|it| job.report(it), |()| SUCCESS)
    }

    fn fill(&mut self, job: &Job) -> Result<(), Failure> {
        // SAFETY: the request is being started, so the blocks are lent.
        self.bounces.as_mut().map_or(Ok(()), |it| unsafe { it.fill(job) })
    }

    /// Does what can be done, or waits. Says whether it is not running any more.
    #[inline]
    pub(super) fn advance(&mut self, job: &Job, waits: bool) -> bool {
        if self.is_done() {
            self.state = State::Over(SUCCESS);
        }
        let State::Running(ticket) = &mut self.state else { return true };
        let outcome = contain(|| {
            let outcome = if waits { ticket.see_out() } else { ticket.test()? };
            // SAFETY: the request has yet to complete, so the blocks are lent.
            let drain = |()| self.bounces.as_mut().map_or(Ok(()), |it| unsafe { it.drain(job) });
            Some(outcome.map_err(Failure::from).and_then(drain))
        });
        let Some(outcome) = outcome.unwrap_or(Some(Err(Failure::Panic))) else { return false };
        self.state = State::Over(outcome.map_or_else(|it| job.report(it), |()| SUCCESS));
        true
    }

    /// The error class, if it is over.
    pub(super) fn outcome(&self) -> Option<c_int> {
        if let State::Over(code) = self.state { Some(code) } else { None }
    }

    pub(super) fn deactivate(&mut self) {
        self.state = State::Inactive;
    }
}

/// Fails the team in place of a call, so that the peers get an error instead of waiting.
pub(super) fn refuse(channel: &Channel, failure: &Failure) {
    channel.with_team(|team| raw::refuse(team, Error::InvalidArgument(failure.to_string())));
}
