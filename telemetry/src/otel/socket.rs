//! A connection that needs only tokio's timers. Where a Rust program has turned on tokio's signals,
//! every I/O driver shares one descriptor, which a thread with a table of its own cannot.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use sidestep_util::StdioGuard;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One task both reads and writes it.
pub(super) struct Socket {
    stream: TcpStream,
    last_progress: Instant,
    pause: Pin<Box<Sleep>>,
}

impl Socket {
    /// Blocks, and tries each of the host's addresses until the deadline.
    pub(super) fn connect(address: &str, deadline: Instant) -> io::Result<Self> {
        let mut failure = Errno::ADDRNOTAVAIL;
        for address in address.to_socket_addrs()? {
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let connect = || {
                let guard = StdioGuard::hold();
                let socket =
                    net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
                // A plug that was held during the wait would keep its number from the program.
                drop(guard);
                let left = deadline.saturating_duration_since(Instant::now()).max(SHORTEST_PAUSE);
                sockopt::set_socket_timeout(&socket, Timeout::Send, Some(left))?;
                net::connect(&socket, &address).map(|()| TcpStream::from(socket))
            };
            match connect() {
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    stream.set_nonblocking(true)?;
                    let pause = Box::pin(sleep(SHORTEST_PAUSE));
                    return Ok(Self { stream, last_progress: Instant::now(), pause });
                }
                Err(Errno::INPROGRESS) => return Err(ErrorKind::TimedOut.into()),
                Err(cause) => failure = cause,
            }
        }
        Err(failure.into())
    }

    /// The pause before the next try grows with the silence.
    fn retry(
        &mut self,
        context: &mut Context<'_>,
        tried: io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if !tried.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock) {
            self.last_progress = Instant::now();
            return Poll::Ready(tried);
        }
        let pause = (self.last_progress.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.pause.set(sleep(pause));
        if self.pause.as_mut().poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let tried = self.stream.read(buffer.initialize_unfilled());
        self.retry(context, tried).map_ok(|len| buffer.advance(len))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let tried = self.stream.write(bytes);
        self.retry(context, tried)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.stream.shutdown(Shutdown::Write))
    }
}
