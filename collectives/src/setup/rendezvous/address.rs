//! Where rank 0 listens, and how the others get there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use std::{fmt, io};

use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::time::timeout;

use super::wire::MOST_RANKS;

/// For each of a host's addresses, so that a dead one does not hide the next.
const CONNECT_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// A name means every interface, as many hosts resolve their own name to loopback. So does an
    /// address that is not this host's own, which may be forwarded here.
    pub(super) fn listen(&self) -> io::Result<TcpListener> {
        let particular = self.literal().into_iter();
        let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let is_private = self.literal().is_some_and(|ip| ip.is_loopback());
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for ip in particular.chain(any.into_iter().filter(|_| !is_private)) {
            outcome = bind(SocketAddr::new(ip, self.port));
            if !matches!(&outcome, Err(cause) if cause.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    }

    pub(super) async fn connect(&self) -> io::Result<TcpStream> {
        let candidates = match self.literal() {
            Some(ip) => vec![SocketAddr::new(ip, self.port)],
            None => lookup_host((&*self.host, self.port)).await?.collect(),
        };
        let mut outcome = Err(io::Error::other("the name has no address"));
        for candidate in candidates {
            let connected = timeout(CONNECT_TIME, connect(candidate)).await;
            outcome = connected.unwrap_or_else(|elapsed| Err(elapsed.into()));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn literal(&self) -> Option<IpAddr> {
        let is_localhost = self.host.eq_ignore_ascii_case("localhost");
        if is_localhost { Some(Ipv4Addr::LOCALHOST.into()) } else { self.host.parse().ok() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&sidestep_util::address::join(&self.host, self.port))
    }
}

/// Reusable, so that the remains of a job's connections do not keep the next job off the port.
fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(address)?;
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.bind(address)?;
    socket.listen(MOST_RANKS as u32)
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = socket_for(address)?.connect(address).await?;
    // While nobody listens, the kernel may pick that very port for this end and join it to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}
