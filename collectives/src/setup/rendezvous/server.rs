//! Rank 0's server. It keeps no time: a rank says when it has waited long enough.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Resource, getrlimit};
use sidestep_util::warn;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::config::Config;
use super::coordinator::{Coordinator, Decision};
use super::handshake::{Candidate, challenge_client};
use super::link::{Link, LinkError};
use super::wire::Message;
use crate::{Error, Result};

/// Connections that have yet to say who they are, beyond one for each absent rank. Past that the
/// oldest is dropped, so strays cannot use up the descriptors. A real rank would connect again.
pub(super) const SPARE_CONNECTIONS: usize = 64;

/// How long a taken port may take to come free: a forked child may hold the last team's a moment.
const BIND_TIME: Duration = Duration::from_secs(1);

/// How long the last messages may take to leave.
const LINGER: Duration = Duration::from_secs(3);

const PAUSE: Duration = Duration::from_millis(20);

enum Event {
    Greeted(Box<Candidate>, IpAddr),
    Received(usize, std::result::Result<Message, LinkError>),
}

pub(super) struct Server {
    config: Config,
    coordinator: Coordinator,
    /// Closed once all have joined, before any rank can go on to meet here for another team.
    listener: Option<TcpListener>,
    handshakes: VecDeque<AbortHandle>,
    outboxes: Vec<Option<UnboundedSender<Message>>>,
    member_tasks: JoinSet<()>,
    has_warned: bool,
    events: (UnboundedSender<Event>, UnboundedReceiver<Event>),
}

impl Server {
    /// The server, and rank 0's own connection to it.
    pub(super) async fn open(config: &Config) -> Result<(Self, Link)> {
        check_descriptors(config.identity.size)?;
        let mut server = Self {
            config: config.clone(),
            coordinator: Coordinator::new(&config.identity),
            listener: Some(listen(config).await?),
            handshakes: VecDeque::new(),
            outboxes: vec![None; config.identity.size],
            member_tasks: JoinSet::new(),
            has_warned: false,
            events: unbounded_channel(),
        };
        let (near, far) = tokio::io::duplex(256 << 10);
        server.add_member(0, Link::new(far));
        Ok((server, Link::new(near).admitted()))
    }

    /// Runs until a rank leaves or times out.
    pub(super) async fn serve(mut self) {
        let last_message = loop {
            let event = tokio::select! {
                Some(event) = self.events.1.recv() => event,
                accepted = accept(self.listener.as_ref()) => {
                    self.on_accept(accepted).await;
                    continue;
                }
            };
            match self.decide(event) {
                Decision::Wait => {}
                Decision::Deliver(rows) => {
                    let payloads = rows.into_iter().map(Message::Data);
                    payloads.enumerate().for_each(|(rank, payloads)| self.send(rank, payloads));
                }
                Decision::End(last_message) => break last_message,
            }
        };
        self.listener = None;
        (0..self.outboxes.len()).for_each(|rank| self.send(rank, last_message.clone()));
        self.outboxes.clear();
        let _ = timeout(LINGER, self.member_tasks.join_all()).await;
    }

    async fn on_accept(&mut self, accepted: io::Result<(TcpStream, IpAddr)>) {
        let (stream, origin) = match accepted {
            Ok(accepted) => accepted,
            Err(cause) => {
                self.coordinator.note(format!("rank 0 could not accept a connection: {cause}"));
                return sleep(PAUSE).await;
            }
        };
        self.handshakes.retain(|task| !task.is_finished());
        if self.handshakes.len() >= self.coordinator.absent() + SPARE_CONNECTIONS {
            self.handshakes.pop_front().inspect(AbortHandle::abort);
        }
        let (secret, events) = (self.config.secret.clone(), self.events.0.clone());
        let task = tokio::spawn(async move {
            if let Ok(candidate) = challenge_client(Link::new(stream), &secret).await {
                let _ = events.send(Event::Greeted(Box::new(candidate), origin));
            }
        });
        self.handshakes.push_back(task.abort_handle());
        // Lets the handshake start, and the dropped one close, before the next is accepted.
        tokio::task::yield_now().await;
    }

    fn decide(&mut self, event: Event) -> Decision {
        match event {
            Event::Received(rank, Ok(message)) => self.coordinator.on_message(rank, message),
            Event::Received(rank, Err(cause)) => self.coordinator.on_loss(rank, &cause.to_string()),
            Event::Greeted(candidate, origin) => {
                self.consider(*candidate, origin);
                Decision::Wait
            }
        }
    }

    fn consider(&mut self, Candidate { mut link, identity, welcome }: Candidate, origin: IpAddr) {
        if let Err(cause) = self.coordinator.admit(&identity, origin, welcome.is_some()) {
            // It may be a stranger, who must neither end the job nor fill its log.
            if welcome.is_none() && !std::mem::replace(&mut self.has_warned, true) {
                warn(format_args!("at {}, {cause}. Rank 0 goes on waiting", self.config.address));
            }
            let refusal = Message::Failed { missing: Vec::new(), cause };
            // It fits the socket's empty buffer, so the task ends at once.
            tokio::spawn(async move { link.send(&refusal).await });
            return;
        }
        self.add_member(identity.rank, link);
        self.send(identity.rank, Message::Welcome(welcome.expect("it knew the secret")));
        if self.coordinator.absent() == 0 {
            self.listener = None;
        }
    }

    fn add_member(&mut self, rank: usize, link: Link) {
        let (sender, outbox) = unbounded_channel();
        self.outboxes[rank] = Some(sender);
        self.member_tasks.spawn(serve_member(rank, link.admitted(), outbox, self.events.0.clone()));
    }

    fn send(&self, rank: usize, message: Message) {
        if let Some(outbox) = &self.outboxes[rank] {
            // A task that has ended has reported why.
            let _ = outbox.send(message);
        }
    }
}

/// Carries one rank's messages, so that a slow rank holds up nobody else's.
async fn serve_member(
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
                incoming.map(|message| drop(events.send(Event::Received(rank, Ok(message)))))
            }
        };
        if let Err(cause) = step {
            break cause;
        }
    };
    let _ = events.send(Event::Received(rank, Err(cause)));
}

async fn accept(listener: Option<&TcpListener>) -> io::Result<(TcpStream, IpAddr)> {
    let Some(listener) = listener else { return std::future::pending().await };
    let (stream, origin) = listener.accept().await?;
    Ok((stream, origin.ip().to_canonical()))
}

async fn listen(Config { address, .. }: &Config) -> Result<TcpListener> {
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
