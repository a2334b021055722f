//! Ranks on threads, meeting over loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::TcpSocket;

use super::super::launcher::Placement;
use super::super::server::SPARE_CONNECTIONS;
use super::super::wire::{self, BANNER, FRAME_LIMIT, Message};
use super::super::{Rendezvous, session};
use crate::setup::Bootstrap;
use crate::{Context, Error, FlowMode, Result, Settings, Team};

const MOMENT: Duration = Duration::from_millis(100);

/// A port that is bound but not listened on. Rank 0 can take it, and the kernel gives it to no
/// other program.
struct ReservedPort {
    _reservation: TcpSocket,
    address: SocketAddr,
    size: usize,
}

impl ReservedPort {
    fn new(size: usize) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self { address: socket.local_addr().unwrap(), _reservation: socket, size }
    }

    fn rank(&self, rank: usize) -> Rendezvous {
        let rendezvous = Rendezvous::new(&self.address.to_string(), rank, self.size).unwrap();
        rendezvous.timeout(Duration::from_secs(60)).job("ours").secret("hush")
    }

    /// A connection that rank 0 has accepted.
    fn stray(&self) -> TcpStream {
        loop {
            if let Ok(mut stream) = TcpStream::connect(self.address) {
                stream.read_exact(&mut [0; BANNER.len()]).unwrap();
                return stream;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn form_and_check(rendezvous: &Rendezvous, context: &Context) -> Result<()> {
    let mut team = Team::from_rendezvous(rendezvous, context)?;
    let (rank, size) = (rendezvous.rank(), rendezvous.size());
    let mut data: Vec<_> = (0..size).map(|to| [rank, to]).collect();
    team.alltoall_in_place(&mut data)?;
    assert!(data.into_iter().eq((0..size).map(|from| [from, rank])));
    Ok(())
}

fn join(rendezvous: &Rendezvous) -> Result<()> {
    form_and_check(rendezvous, &Context::new(Settings::default()))
}

fn start(rendezvous: Rendezvous) -> JoinHandle<Result<()>> {
    thread::spawn(move || join(&rendezvous))
}

/// A rank that does `work` in place of the set-up.
fn start_bare(
    rendezvous: Rendezvous,
    work: impl FnOnce(&mut dyn Bootstrap) -> Result<()> + Send + 'static,
) -> JoinHandle<Result<()>> {
    thread::spawn(move || session::run(&rendezvous.config(&Settings::default())?, work))
}

fn finish(ranks: impl IntoIterator<Item = JoinHandle<Result<()>>>) {
    Vec::from_iter(ranks).into_iter().for_each(|rank| rank.join().unwrap().unwrap());
}

fn round(bootstrap: &mut dyn Bootstrap) -> Result<()> {
    bootstrap.exchange(vec![Vec::new(); bootstrap.size()]).map(drop)
}

#[track_caller]
fn assert_says(outcome: Result<()>, expected: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(expected), "{error}");
    error
}

#[test]
fn ranks_arrive_in_any_order() {
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]] {
        let port = ReservedPort::new(4);
        finish(order.map(|rank| {
            thread::sleep(MOMENT / 10);
            start(port.rank(rank))
        }));
    }
}

#[test]
fn one_rendezvous_forms_team_after_team_even_inside_a_runtime() {
    let port = ReservedPort::new(3);
    finish([0, 1, 2].map(|rank| port.rank(rank)).map(|rendezvous| {
        thread::spawn(move || {
            let context = Context::new(Settings::default());
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime
                .block_on(async { (0..20).try_for_each(|_| form_and_check(&rendezvous, &context)) })
        })
    }));
}

#[test]
fn a_process_that_came_late_for_one_team_is_not_in_the_next() {
    let port = ReservedPort::new(2);
    let late = port.rank(1).config(&Settings::default()).unwrap();
    finish([0, 1].map(|rank| start(port.rank(rank))));
    let host = start(port.rank(0));
    assert_says(session::run(&late, round), "it was not in rank 0's last team");
    finish([host, start(port.rank(1))]);
}

#[test]
fn a_lone_rank_needs_no_address() {
    join(&Rendezvous::at(Placement::new(0, 1).unwrap())).unwrap();
}

#[test]
fn many_ranks_and_long_payloads_get_through() {
    for (size, len) in [(100, 10), (3, 1 << 20)] {
        let port = ReservedPort::new(size);
        let payload = move |from: usize, to: usize| [from as u8, to as u8].repeat(len + to);
        finish((0..size).map(|rank| {
            start_bare(port.rank(rank), move |bootstrap| {
                let incoming =
                    bootstrap.exchange((0..size).map(|to| payload(rank, to)).collect())?;
                assert!(incoming.into_iter().eq((0..size).map(|from| payload(from, rank))));
                Ok(())
            })
        }));
    }
}

#[test]
fn a_time_out_names_the_missing_ranks_to_everyone_and_why_one_was_turned_away() {
    let port = ReservedPort::new(6);
    let host = start(port.rank(0));
    assert_says(join(&port.rank(4).secret("wrong")), "SIDESTEP_RENDEZVOUS_SECRET");
    let impatient = start(port.rank(2).timeout(10 * MOMENT));
    for rank in [host, impatient] {
        let expected = "ranks 1, 3-5 of 6 did not arrive; rank 4 from 127.0.0.1 was turned away";
        let error = assert_says(rank.join().unwrap(), expected);
        assert!(matches!(error, Error::RanksMissing { ranks, .. } if ranks == [1, 3, 4, 5]));
    }
}

#[test]
fn a_missing_rank_0_is_named() {
    let port = ReservedPort::new(2);
    let error = assert_says(join(&port.rank(1).timeout(MOMENT)), "did not answer in 100 ms");
    assert!(matches!(error, Error::RanksMissing { ranks, .. } if ranks == [0]));
}

#[test]
fn a_rank_that_stalls_between_rounds_is_named() {
    let port = ReservedPort::new(2);
    let (release, released) = std::sync::mpsc::channel::<()>();
    let stalled = start_bare(port.rank(0), move |it| round(it).map(|()| _ = released.recv()));
    let waiting = start_bare(port.rank(1).timeout(10 * MOMENT), |it| round(it).and(round(it)));
    assert_says(waiting.join().unwrap(), "rank 0 of 2 arrived, and then stopped answering");
    drop(release);
    finish([stalled]);
}

#[test]
fn a_rank_that_leaves_is_named_at_once() {
    for (leaver, name) in [(0, "rank 0 left"), (2, "rank 2 from 127.0.0.1 left")] {
        let port = ReservedPort::new(3);
        let work = |rank| {
            move |it: &mut dyn Bootstrap| {
                (0..1 + usize::from(rank != leaver)).try_for_each(|_| round(it))
            }
        };
        let mut ranks = Vec::from([0, 1, 2].map(|rank| start_bare(port.rank(rank), work(rank))));
        finish([ranks.remove(leaver)]);
        ranks.into_iter().for_each(|rank| drop(assert_says(rank.join().unwrap(), name)));
    }
}

#[test]
fn those_who_do_not_belong_are_turned_away_and_the_job_goes_on() {
    let port = ReservedPort::new(3);
    let (host, twins) = (start(port.rank(0)), [1, 1].map(|rank| start(port.rank(rank))));
    while !twins.iter().any(JoinHandle::is_finished) {
        thread::sleep(MOMENT / 100);
    }
    let (mut refused, joined): (Vec<_>, _) = twins.into_iter().partition(JoinHandle::is_finished);
    assert_says(refused.remove(0).join().unwrap(), "rank 1 from 127.0.0.1 is there already");

    let mut larger = port.rank(2);
    (larger.place.rank, larger.place.size) = (8, 9);
    assert_says(join(&larger), "it is one of 9 ranks, and rank 0 one of 3");
    assert_says(join(&port.rank(2).job("theirs")), "job `theirs`, and rank 0 to `ours`");
    assert_says(join(&port.rank(0)), "rank 0 cannot listen at 127.0.0.1");
    let stranger = port.rank(2).job("theirs").secret("wrong");
    assert!(!assert_says(join(&stranger), "SECRET").to_string().contains("ours"));
    finish(joined.into_iter().chain([host, start(port.rank(2))]));
}

#[test]
fn stray_connections_are_dropped_and_the_job_goes_on() {
    let port = ReservedPort::new(2);
    let host = start(port.rank(0));
    let is_dropped = |mut stream: TcpStream| {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let end = stream.read_to_end(&mut Vec::new());
        !matches!(end, Err(cause) if cause.kind() == std::io::ErrorKind::WouldBlock)
    };
    let early = wire::encode(&Message::TimedOut, FRAME_LIMIT).unwrap();
    for words in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[1, 16, 0, 0], &[0; 4], &early] {
        let mut stream = port.stray();
        stream.write_all(words).unwrap();
        assert!(is_dropped(stream), "{words:?}");
    }
    let mut silent: Vec<_> = (0..SPARE_CONNECTIONS + 2).map(|_| port.stray()).collect();
    assert!(is_dropped(silent.remove(0)));
    finish([host, start(port.rank(1))]);
}

#[test]
fn a_rank_does_not_trust_whatever_listens() {
    let frame = |message| wire::encode(&message, FRAME_LIMIT).unwrap();
    let pretence =
        [BANNER.into(), frame(Message::Challenge([0; 16])), frame(Message::Welcome([0; 32]))];
    for (answer, expected, is_spoken_to) in [
        (b"SSH-2.0\r\n".into(), "other than a Sidestep rendezvous", false),
        (b"sidestep\x01".into(), "the same Sidestep release", false),
        (pretence.concat(), "does not know the secret", true),
    ] {
        let (port, answer): (_, Vec<u8>) = (ReservedPort::new(2), answer);
        let listener = TcpListener::bind(port.address).unwrap();
        let rank = start(port.rank(1));
        let (mut stream, mut heard) = (listener.accept().unwrap().0, Vec::new());
        stream.write_all(&answer).unwrap();
        assert_says(rank.join().unwrap(), expected);
        stream.read_to_end(&mut heard).unwrap();
        assert_eq!(!heard.is_empty(), is_spoken_to);
        assert!(!heard.windows(4).any(|bytes| bytes == b"hush"));
    }
}

#[test]
fn settings_that_differ_are_the_error_on_every_rank() {
    let port = ReservedPort::new(2);
    let ranks = [(0, FlowMode::Rtt), (1, FlowMode::Off)].map(|(rank, flow)| {
        let (rendezvous, settings) = (port.rank(rank), Settings::builder().flow(flow).build());
        thread::spawn(move || form_and_check(&rendezvous, &Context::new(settings?)))
    });
    for rank in ranks {
        assert_says(rank.join().unwrap(), "SIDESTEP_FLOW is `rtt` on rank 0");
    }
}

#[test]
fn a_team_counts_as_met_only_at_its_own_host() {
    let port = ReservedPort::new(2);
    let other = start(port.rank(1));
    join(&port.rank(0)).and(other.join().unwrap()).unwrap();
    let mut elsewhere = port.rank(0);
    elsewhere.place.host = Some("127.0.0.2".into());
    let has_met = |it: Rendezvous| it.config(&Settings::default()).unwrap().identity.has_met;
    assert_eq!([port.rank(0), elsewhere].map(has_met), [true, false]);
}
