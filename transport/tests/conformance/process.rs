//! Runs each case in a process of its own, and gives it peers that can be stopped and killed.
//!
//! A case thus has its own environment, cannot lend its sockets to another's children, and fails
//! if a library prints anything or crashes on the way out.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

use rustix::net::{RecvFlags, recv};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use sidestep_transport::{Await, Key, LinkId, ProcessId};

use crate::node::{Area, Node, Subject, Window};

/// In a subject's environment, it runs each case under `scripts/standin`, with these options.
pub(crate) const STANDIN: &str = "CONFORMANCE_STANDIN";
const CASE: &str = "CONFORMANCE_CASE";
const ROLE: &str = "CONFORMANCE_PEER";
const SERVES: &str = "serves";
const EXITS: &str = "exits";

/// The size of a [`Peer`]'s area.
pub(crate) const PEER_AREA: usize = 1 << 20;

fn rerun(name: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"]).env(CASE, name);
    command
}

pub(crate) fn isolate(path: &str, subject: &Subject, case: fn(&Subject)) {
    if env::var_os(CASE).is_some() {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        // SAFETY: it only sets a timer, which ends a case that hangs inside a call.
        unsafe { libc::alarm(300) };
        return match env::var(ROLE).as_deref() {
            Ok(SERVES) => serve(subject),
            Ok(EXITS) => connect_while_exiting(subject),
            _ => case(subject),
        };
    }
    let (_crate, name) = path.split_once("::").unwrap();
    let mut command = rerun(name);
    if let Some((_, options)) = subject.environment.iter().find(|(name, _)| *name == STANDIN) {
        let mut standin = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/standin"));
        standin.args(options.split_whitespace()).arg(command.get_program());
        standin.args(command.get_args()).env(CASE, name);
        command = standin;
    }
    let output = command.envs(subject.environment.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}\n{text}", output.status);
    let from_harness = |line: &str| {
        matches!(line, "" | "." | "running 1 test")
            || line.starts_with("test result: ok")
            || line.ends_with("has been running for over 60 seconds")
    };
    assert!(text.contains("running 1 test"), "the case did not run:\n{text}");
    assert!(!String::from_utf8_lossy(&output.stdout).contains(" UCX "), "on stdout:\n{text}");
    assert!(text.lines().all(from_harness) || text.contains(MAY_PRINT), "not quiet:\n{text}");
}

const MAY_PRINT: &str = "this case lets libraries print";

/// For a case that provokes a complaint, which UCX must still keep off stdout.
pub(crate) fn allow_output() {
    println!("{MAY_PRINT}");
}

/// A node in a child process. It registers one area, and polls until it is killed.
pub(crate) struct Peer {
    /// Known once it has joined.
    pub(crate) id: ProcessId,
    child: Child,
    socket: UnixStream,
}

impl Peer {
    /// Call it before opening a transport, or the child may inherit that one's descriptors.
    pub(crate) fn spawn() -> Self {
        Self::spawn_as(SERVES)
    }

    /// A peer that connects, and that nothing polls afterwards.
    pub(crate) fn spawn_exiting() -> Self {
        Self::spawn_as(EXITS)
    }

    fn spawn_as(role: &str) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        let mut command = rerun(&env::var(CASE).unwrap());
        let child = command.env(ROLE, role).stdin(OwnedFd::from(theirs)).spawn().unwrap();
        Self { id: ProcessId(0), child, socket }
    }

    /// Returns its name and invitation, once it has connected.
    pub(crate) fn swap_invitations(&mut self, node: &mut Node) -> (ProcessId, Vec<u8>) {
        let theirs = swap_invitations(&mut self.socket, node);
        receive(&mut self.socket);
        theirs
    }

    pub(crate) fn join(&mut self, node: &mut Node) -> Window {
        let invitation;
        (self.id, invitation) = swap_invitations(&mut self.socket, node);
        let link = node.transport.connect(self.id, &invitation).unwrap().id;
        receive_window(&mut self.socket, node, link)
    }

    /// Makes it put to and get from `area` for ever.
    pub(crate) fn flood(&mut self, area: &Area) {
        send_area(&mut self.socket, area);
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub(crate) fn stop(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).unwrap();
        assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        // Both fail only if it has been killed already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn socket_to_parent() -> UnixStream {
    UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap())
}

/// A transport's threads stand down when `exit` begins, so this connects from an exit handler.
fn connect_while_exiting(subject: &Subject) {
    static NODE: Mutex<Option<Node>> = Mutex::new(None);
    extern "C" fn connect_and_hang() {
        let mut socket = socket_to_parent();
        connect(&mut socket, NODE.lock().unwrap().as_mut().unwrap());
        send(&mut socket, &[]);
        thread::sleep(Duration::MAX);
    }
    // SAFETY: the handler takes nothing. Being registered first, it runs after the transport's.
    unsafe { libc::atexit(connect_and_hang) };
    *NODE.lock().unwrap() = Some(Node::open(subject));
}

fn serve(subject: &Subject) {
    let mut socket = socket_to_parent();
    let mut node = Node::open(subject);
    let link = connect(&mut socket, &mut node);
    let area = node.area(PEER_AREA);
    send_area(&mut socket, &area);
    while recv(&socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_err() {
        (0..16).for_each(|_| node.poll());
        thread::sleep(Duration::from_micros(200));
    }
    let window = receive_window(&mut socket, &mut node, link);
    loop {
        flood(&mut node, &area, &window);
        node.finish();
    }
}

fn send_area(socket: &mut UnixStream, area: &Area) {
    send(socket, area.handle.key.as_bytes());
    send(socket, &(area.address as u64).to_ne_bytes());
}

fn receive_window(socket: &mut UnixStream, node: &mut Node, link: LinkId) -> Window {
    let key = Key::new(&receive(socket)).unwrap();
    node.import(link, &key, u64::from_ne_bytes(receive(socket).try_into().unwrap()))
}

fn connect(socket: &mut UnixStream, node: &mut Node) -> LinkId {
    let (peer, invitation) = swap_invitations(socket, node);
    node.transport.connect(peer, &invitation).unwrap().id
}

fn swap_invitations(socket: &mut UnixStream, node: &mut Node) -> (ProcessId, Vec<u8>) {
    send(socket, &node.id.0.to_ne_bytes());
    let peer = ProcessId(u128::from_ne_bytes(receive(socket).try_into().unwrap()));
    send(socket, &node.transport.invite(peer).unwrap());
    (peer, receive(socket))
}

fn send(socket: &mut UnixStream, message: &[u8]) {
    socket.write_all(&message.len().to_ne_bytes()).unwrap();
    socket.write_all(message).unwrap();
}

fn receive(socket: &mut UnixStream) -> Vec<u8> {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len).unwrap();
    let mut message = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut message).unwrap();
    message
}

/// Puts in the first half of the areas and gets in the second, more than a socket's buffers hold.
pub(crate) fn flood(node: &mut Node, local: &Area, window: &Window) {
    const HALF: usize = PEER_AREA / 2;
    for round in 0..12 {
        let put = window.put(8, local, 8, HALF - 8);
        node.post(window.link, put, None, Await::Remote);
        node.post(window.link, put, window.signal(0, round + 1), Await::Local);
        let at = HALF + round as usize * 32_768;
        node.post(window.link, window.get(at, local, at, 32_768), None, Await::Remote);
    }
}
