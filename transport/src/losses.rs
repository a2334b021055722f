//! Reads the counters in which the kernel or an adapter admits to having resent something.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use sidestep_util::{CheckedFd, open};

/// Reading takes at most one part in this many of the time. An adapter's firmware may be slow.
const DUTY: u32 = 100;

/// Episodes of recovery. A retransmission alone may be a probe that found nothing missing.
const TCP_COUNTERS: [&str; 4] =
    ["TCPRenoRecovery", "TCPSackRecovery", "TCPLossProbeRecovery", "TCPTimeouts"];
/// Episodes that turned out to have been reordering or delay.
const TCP_FALSE_ALARMS: [&str; 4] =
    ["TCPFullUndo", "TCPPartialUndo", "TCPDSACKUndo", "TCPLossUndo"];

/// What a requester counts when it must go back.
const RDMA_COUNTERS: [&str; 7] = [
    // ConnectX
    "packet_seq_err",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "roce_adp_retrans",
    // Broadcom
    "seq_err_naks_rcvd",
    "to_retransmits",
    // Soft-RoCE. Its `completer_retry_err` also rises whenever an old timer meets a new request.
    "rcvd_seq_err",
];

/// Tells whether a set of counters has risen. With none, it never has.
pub(crate) struct LossMeter {
    files: Vec<CheckedFd<File>>,
    parse: fn(&str) -> u64,
    total: u64,
    next_reading: Instant,
}

impl LossMeter {
    /// All TCP connections of this network namespace.
    pub(crate) fn tcp() -> Self {
        Self::new(open("/proc/thread-self/net/netstat"), tcp_recoveries)
    }

    /// All queue pairs on one RDMA port.
    pub(crate) fn rdma(device: &str, port: u8) -> Self {
        let folder = format!("/sys/class/infiniband/{device}/ports/{port}/hw_counters");
        let files = RDMA_COUNTERS.iter().flat_map(|name| open(Path::new(&folder).join(name)));
        Self::new(files, |text| text.trim().parse().unwrap_or(0))
    }

    fn new(files: impl IntoIterator<Item = File>, parse: fn(&str) -> u64) -> Self {
        let files = files.into_iter().flat_map(CheckedFd::new).collect();
        let mut meter = Self { files, parse, total: 0, next_reading: Instant::now() };
        meter.has_risen();
        meter
    }

    /// Whether the counters have risen since the last reading. It does not read at every call.
    pub(crate) fn has_risen(&mut self) -> bool {
        let start = Instant::now();
        if start < self.next_reading {
            return false;
        }
        let mut buffer = [0; 8192];
        let mut read = |file: &CheckedFd<File>| {
            let len = file.get().and_then(|file| file.read_at(&mut buffer, 0)).unwrap_or(0);
            str::from_utf8(&buffer[..len]).map_or(0, self.parse)
        };
        let total = self.files.iter().map(&mut read).sum();
        // A reading that was descheduled says nothing about the next one's cost.
        self.next_reading = start + (start.elapsed() * DUTY).min(Duration::from_millis(100));
        std::mem::replace(&mut self.total, total) < total
    }
}

/// `/proc/net/netstat` has a line of names, then a line of their values.
fn tcp_recoveries(netstat: &str) -> u64 {
    let mut lines =
        netstat.lines().filter(|line| line.starts_with("TcpExt:")).map(str::split_whitespace);
    let (Some(names), Some(values)) = (lines.next(), lines.next()) else { return 0 };
    let sum = |wanted: [&str; 4]| -> u64 {
        let counters = names.clone().zip(values.clone()).filter(|(name, _)| wanted.contains(name));
        counters.filter_map(|(_, value)| value.parse::<u64>().ok()).sum()
    };
    sum(TCP_COUNTERS).saturating_sub(sum(TCP_FALSE_ALARMS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recoveries_are_counted() {
        let netstat = "TcpExt: TCPLossProbes TCPSackRecovery TCPTimeouts\nTcpExt: 100 7 2\nIpExt: A\nIpExt: 5\n";
        assert_eq!(tcp_recoveries(netstat), 9);
        assert_eq!(tcp_recoveries(""), 0);
        assert_eq!(tcp_recoveries("TcpExt: TCPSackRecovery TCPDSACKUndo\nTcpExt: 7 3\n"), 4);
    }

    #[test]
    fn this_kernel_has_the_counters() {
        let netstat = std::fs::read_to_string("/proc/net/netstat").unwrap();
        assert!(
            TCP_COUNTERS.iter().all(|name| netstat.split_whitespace().any(|word| word == *name))
        );
    }
}
