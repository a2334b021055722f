//! The persistent calls.

use std::fmt;
use std::ops::{DerefMut, Range};

use bytemuck::Pod;

use super::owned::{OwnedSlice, slice};
use super::request::Request;
use super::team::Team;
use crate::engine::{Persistent, Ticket};
use crate::{Error, Result};

/// A call that is made many times on the same buffers.
///
/// Its arguments are checked once. A network registers its buffers on the first call, and they
/// stay registered until it is dropped.
///
/// ```
/// # let mut team = sidestep::Team::threads(1, Default::default())?.remove(0);
/// let mut plan = team.plan_alltoall(vec![0u32; team.size()], vec![0; team.size()])?;
/// for step in 0..10 {
///     plan.send_mut().fill(step);
///     plan = team.start(plan).wait()?;
///     assert!(plan.recv().iter().all(|&value| value == step));
/// }
/// # Ok::<(), sidestep::Error>(())
/// ```
pub struct Plan<S, R>(Box<Parts<S, R>>);

/// Boxed, as a plan moves in and out of a request at every call.
struct Parts<S, R> {
    /// Declared before the buffers, which it keeps registered.
    call: Persistent,
    team: u64,
    send: S,
    recv: R,
}

impl<T, S: DerefMut<Target = [T]>, R: DerefMut<Target = [T]>> Plan<S, R> {
    /// What the next call sends.
    pub fn send(&self) -> &[T] {
        &self.0.send
    }

    /// What the next call sends, to fill.
    pub fn send_mut(&mut self) -> &mut [T] {
        &mut self.0.send
    }

    /// What the last call received.
    pub fn recv(&self) -> &[T] {
        &self.0.recv
    }

    /// The send buffer and the receive buffer at once.
    pub fn buffers_mut(&mut self) -> (&mut [T], &mut [T]) {
        (&mut self.0.send, &mut self.0.recv)
    }

    /// Ends the registrations, and gives the send buffer and the receive buffer back.
    pub fn into_buffers(self) -> (S, R) {
        (self.0.send, self.0.recv)
    }
}

impl<S, R> fmt::Debug for Plan<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").finish_non_exhaustive()
    }
}

/// Persistent calls. Making a plan is not collective.
impl Team {
    /// A plan for [`alltoall`](Self::alltoall).
    ///
    /// # Errors
    /// If a buffer does not divide by the team's size, which fails the team.
    pub fn plan_alltoall<T: Pod, S: OwnedSlice<T>, R: OwnedSlice<T>>(
        &mut self,
        mut send: S,
        mut recv: R,
    ) -> Result<Plan<S, R>> {
        let (sent, received) = (slice(&mut send), slice(&mut recv));
        // SAFETY: a plan keeps the buffers, lends them only between calls, and drops its call first.
        let call = unsafe {
            self.checker.even(Some(sent), received).map(|args| self.engine.persist(args))
        };
        self.plan(call, send, recv)
    }

    /// A plan for [`alltoallv`](Self::alltoallv).
    ///
    /// # Errors
    /// If there is not one block per rank, a block is out of bounds or two receive blocks overlap.
    /// That fails the team.
    pub fn plan_alltoallv<T: Pod, S: OwnedSlice<T>, R: OwnedSlice<T>>(
        &mut self,
        mut send: S,
        send_blocks: &[Range<usize>],
        mut recv: R,
        recv_blocks: &[Range<usize>],
    ) -> Result<Plan<S, R>> {
        let (sent, received) = ((slice(&mut send), send_blocks), (slice(&mut recv), recv_blocks));
        // SAFETY: a plan keeps the buffers, lends them only between calls, and drops its call first.
        let call = unsafe {
            self.checker.listed(Some(sent), received).map(|args| self.engine.persist(args))
        };
        self.plan(call, send, recv)
    }

    /// Starts the call of one of this team's plans. The request gives the plan back.
    #[inline]
    pub fn start<S: Send, R: Send>(&mut self, plan: Plan<S, R>) -> Request<Plan<S, R>> {
        let ticket = if plan.0.team == self.engine.id {
            self.engine.start_persistent(&plan.0.call)
        } else {
            let error = Error::InvalidArgument("the plan was made by another team".into());
            Ticket::failed(self.engine.refuse(error))
        };
        Request::new(ticket, plan)
    }

    fn plan<S, R>(&mut self, call: Result<Persistent>, send: S, recv: R) -> Result<Plan<S, R>> {
        let call = call.map_err(|error| self.engine.refuse(error))?;
        Ok(Plan(Box::new(Parts { call, team: self.engine.id, send, recv })))
    }
}
