//! Rank 0's server. It keeps no time: a rank says when it has waited long enough.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::config::Plan;
use super::handshake::{Applicant, interview};
use super::link::{Link, LinkError};
use super::meeting::{Decision, Meeting};
use super::wire::Message;
use crate::observe::say;
use crate::{Error, Result};

/// Connections that have yet to say who they are, beyond one for each empty seat. Past that the
/// oldest is dropped, so strays cannot use up the descriptors. A real rank would call again.
pub(super) const SPARE_CONNECTIONS: usize = 64;

/// How long a taken port may take to come free: a forked child may hold the last team's a moment.
const BIND_TIME: Duration = Duration::from_secs(1);

/// How long the last messages may take to leave.
const LINGER: Duration = Duration::from_secs(3);

const PAUSE: Duration = Duration::from_millis(20);

enum Event {
    Applied(Box<Applicant>, IpAddr),
    Heard(usize, std::result::Result<Message, LinkError>),
}

pub(super) struct Hub {
    plan: Plan,
    meeting: Meeting,
    /// Closed once all are seated, before any rank can go on to meet here for another team.
    listener: Option<TcpListener>,
    interviews: VecDeque<AbortHandle>,
    outboxes: Vec<Option<UnboundedSender<Message>>>,
    attendants: JoinSet<()>,
    has_warned: bool,
    events: (UnboundedSender<Event>, UnboundedReceiver<Event>),
}

impl Hub {
    /// The hub, and rank 0's own link to it.
    pub(super) async fn open(plan: &Plan) -> Result<(Self, Link)> {
        check_descriptors(plan.card.size)?;
        let mut hub = Self {
            plan: plan.clone(),
            meeting: Meeting::new(&plan.card),
            listener: Some(listen(plan).await?),
            interviews: VecDeque::new(),
            outboxes: vec![None; plan.card.size],
            attendants: JoinSet::new(),
            has_warned: false,
            events: unbounded_channel(),
        };
        let (near, far) = tokio::io::duplex(256 << 10);
        hub.seat(0, Link::new(far));
        Ok((hub, Link::new(near).admitted()))
    }

    /// Runs until a rank leaves or loses patience.
    pub(super) async fn serve(mut self) {
        let last_word = loop {
            let event = tokio::select! {
                Some(event) = self.events.1.recv() => event,
                call = accept(self.listener.as_ref()) => {
                    self.answer(call).await;
                    continue;
                }
            };
            match self.decide(event) {
                Decision::Wait => {}
                Decision::Deliver(rows) => {
                    let letters = rows.into_iter().map(Message::Letters);
                    letters.enumerate().for_each(|(rank, letters)| self.tell(rank, letters));
                }
                Decision::End(last_word) => break last_word,
            }
        };
        self.listener = None;
        (0..self.outboxes.len()).for_each(|rank| self.tell(rank, last_word.clone()));
        self.outboxes.clear();
        let _ = timeout(LINGER, self.attendants.join_all()).await;
    }

    async fn answer(&mut self, call: io::Result<(TcpStream, IpAddr)>) {
        let (stream, origin) = match call {
            Ok(call) => call,
            Err(cause) => {
                self.meeting.note(format!("rank 0 could not accept a connection: {cause}"));
                return sleep(PAUSE).await;
            }
        };
        self.interviews.retain(|interview| !interview.is_finished());
        if self.interviews.len() >= self.meeting.empty_seats() + SPARE_CONNECTIONS {
            self.interviews.pop_front().inspect(AbortHandle::abort);
        }
        let (secret, events) = (self.plan.secret.clone(), self.events.0.clone());
        let task = tokio::spawn(async move {
            if let Ok(applicant) = interview(Link::new(stream), &secret).await {
                let _ = events.send(Event::Applied(Box::new(applicant), origin));
            }
        });
        self.interviews.push_back(task.abort_handle());
        // Lets the interview start, and the dropped one close, before the next call is taken.
        tokio::task::yield_now().await;
    }

    fn decide(&mut self, event: Event) -> Decision {
        match event {
            Event::Heard(rank, Ok(message)) => self.meeting.hear(rank, message),
            Event::Heard(rank, Err(cause)) => self.meeting.lose(rank, &cause.to_string()),
            Event::Applied(applicant, origin) => {
                self.consider(*applicant, origin);
                Decision::Wait
            }
        }
    }

    fn consider(&mut self, Applicant { mut link, card, welcome }: Applicant, origin: IpAddr) {
        if let Err(cause) = self.meeting.admit(&card, origin, welcome.is_some()) {
            // It may be a stranger, who must neither end the job nor fill its log.
            if welcome.is_none() && !std::mem::replace(&mut self.has_warned, true) {
                say(format_args!("at {}, {cause}. Rank 0 goes on waiting", self.plan.address));
            }
            let refusal = Message::Failed { missing: Vec::new(), cause };
            // It fits the socket's empty buffer, so the task ends at once.
            tokio::spawn(async move { link.send(&refusal).await });
            return;
        }
        self.seat(card.rank, link);
        self.tell(card.rank, Message::Welcome(welcome.expect("it knew the secret")));
        if self.meeting.empty_seats() == 0 {
            self.listener = None;
        }
    }

    fn seat(&mut self, rank: usize, link: Link) {
        let (sender, outbox) = unbounded_channel();
        self.outboxes[rank] = Some(sender);
        self.attendants.spawn(attend(rank, link.admitted(), outbox, self.events.0.clone()));
    }

    fn tell(&self, rank: usize, message: Message) {
        if let Some(outbox) = &self.outboxes[rank] {
            // An attendant that has ended has reported why.
            let _ = outbox.send(message);
        }
    }
}

/// Carries one rank's messages, so that a slow rank holds up nobody else's.
async fn attend(
    rank: usize,
    mut link: Link,
    mut outbox: UnboundedReceiver<Message>,
    events: UnboundedSender<Event>,
) {
    let cause = loop {
        let step = tokio::select! {
            outgoing = outbox.recv() => match outgoing {
                Some(message) => link.send(&message).await,
                None => return link.close().await,
            },
            incoming = link.receive() => {
                incoming.map(|message| drop(events.send(Event::Heard(rank, Ok(message)))))
            }
        };
        if let Err(cause) = step {
            break cause;
        }
    };
    let _ = events.send(Event::Heard(rank, Err(cause)));
}

async fn accept(listener: Option<&TcpListener>) -> io::Result<(TcpStream, IpAddr)> {
    let Some(listener) = listener else { return std::future::pending().await };
    let (stream, origin) = listener.accept().await?;
    Ok((stream, origin.ip().to_canonical()))
}

async fn listen(Plan { address, .. }: &Plan) -> Result<TcpListener> {
    let deadline = Instant::now() + BIND_TIME;
    loop {
        match address.listen() {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                sleep(PAUSE).await;
            }
            Err(cause) => {
                return Err(Error::Bootstrap(format!(
                    "rank 0 cannot listen at {address}: {cause}. If no other process is rank 0 \
                     too, choose another port, as with SIDESTEP_RENDEZVOUS=HOST:PORT"
                )));
            }
        }
    }
}

fn check_descriptors(size: usize) -> Result<()> {
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let needed = (open + size + SPARE_CONNECTIONS) as u64;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < needed => Err(Error::Bootstrap(format!(
            "rank 0 needs {needed} file descriptors to meet {size} ranks, and `ulimit -n` is {limit}"
        ))),
        _ => Ok(()),
    }
}
