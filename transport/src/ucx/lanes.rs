//! What a connection's lanes mean for ordering.
//!
//! UCP 1.13 has no query for them, so this reads the descriptions that it prints. Anything that is
//! not recognised gets the careful treatment.

use crate::Medium;

/// A transport on a device, such as `rc_mlx5/mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Resource {
    pub(super) transport: String,
    pub(super) device: String,
}

impl Resource {
    /// The resources in the output of `ucp_context_print_info`.
    pub(super) fn list(description: &str) -> Vec<Self> {
        let lines = description.lines().filter(|line| line.contains(" resource "));
        lines.filter_map(|line| Self::parse(line.split_whitespace().last()?)).collect()
    }

    fn parse(word: &str) -> Option<Self> {
        let (transport, device) = word.split_once('/')?;
        Some(Self { transport: transport.to_owned(), device: device.to_owned() })
    }

    pub(super) fn medium(&self) -> Medium {
        match self.transport.as_str() {
            "tcp" => Medium::Tcp,
            "self" | "posix" | "sysv" | "xpmem" | "cma" | "knem" => Medium::Memory,
            _ => Medium::Fabric,
        }
    }

    /// A lane's device reads `mlx5_0:1.0`, with its path last.
    fn port(&self) -> Option<(String, u8)> {
        let (device, rest) = self.device.rsplit_once(':')?;
        let number = rest.split('.').next()?;
        Some((device.to_owned(), number.parse().ok()?)).filter(|_| self.medium() == Medium::Fabric)
    }

    pub(super) fn is_memory_queue(&self) -> bool {
        matches!(self.transport.as_str(), "posix" | "sysv")
    }

    fn is_network_stream(&self) -> bool {
        matches!(self.transport.as_str(), "tcp" | "ud_verbs" | "ud_mlx5")
    }

    fn is_reliable_rdma(&self) -> bool {
        matches!(self.transport.as_str(), "rc_verbs" | "rc_mlx5" | "dc_mlx5")
    }

    pub(super) fn is_dc(&self) -> bool {
        self.transport == "dc_mlx5"
    }

    /// Whether it is an adapter that writes to memory by itself.
    pub(super) fn is_rdma(&self) -> bool {
        self.is_reliable_rdma() || self.transport == "srd"
    }

    /// Whether it might itself write to memory that we register.
    fn may_write(&self) -> bool {
        !self.is_memory_queue() && !self.is_network_stream()
    }
}

/// How puts travel to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Puts {
    /// As our own [messages](super::messages), in one ordered stream.
    Messages,
    /// Through one queue in UCX's shared memory, from which the peer's worker copies them.
    Emulated,
    /// On the reliable connection that carries messages too. A message is received only once every
    /// earlier write on its connection has been placed.
    OneLane,
    /// Perhaps on other lanes than messages, or in no order.
    Scattered,
    /// As messages, though gets and probes use DC's reads. One DC target serves every peer, so closing
    /// an endpoint would not stop a lost peer's writes, whereas its messages are dropped.
    MessagesOverDc,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) puts: Puts,
    pub(super) medium: Medium,
    /// The RDMA device and port that carry long puts, if any does.
    pub(super) port: Option<(String, u8)>,
}

impl Route {
    /// Whether a probe or a flush may be answered by the peer's adapter.
    pub(super) fn has_adapter(&self) -> bool {
        !matches!(self.puts, Puts::Messages | Puts::Emulated)
    }

    /// From the output of `ucp_ep_print_info`.
    pub(super) fn of(description: &str) -> Self {
        let lanes: Option<Vec<_>> =
            description.lines().filter(|line| line.contains(" lane[")).map(Lane::parse).collect();
        let lanes = lanes.unwrap_or_default();
        // Messages take this lane, and so does what no other lane can write.
        let Some(Lane { resource, .. }) = lanes.iter().find(|lane| lane.roles.contains(&"am"))
        else {
            return Self { puts: Puts::Scattered, medium: Medium::Tcp, port: None };
        };
        let has_dc = lanes.iter().any(|lane| lane.resource.is_dc());
        let puts = match lanes.iter().filter(|lane| lane.resource.may_write()).count() {
            _ if resource.is_network_stream() => Puts::Messages,
            0 => Puts::Emulated,
            _ if has_dc => Puts::MessagesOverDc,
            1 if resource.is_reliable_rdma() => Puts::OneLane,
            _ => Puts::Scattered,
        };
        let writes = matches!(puts, Puts::OneLane | Puts::Scattered);
        let bulk = lanes.iter().find(|lane| writes && lane.roles.contains(&"rma_bw#0"));
        let port = bulk.map_or(resource, |lane| &lane.resource).port();
        Self { puts, medium: resource.medium(), port }
    }
}

struct Lane<'a> {
    resource: Resource,
    roles: Vec<&'a str>,
}

impl<'a> Lane<'a> {
    /// Reads `# lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] am wireup`.
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_once("]:")?.1.split_whitespace();
        let resource = Resource::parse(words.next()?.split_once(':')?.1)?;
        Some(Self { resource, roles: words.collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lanes: &[(&str, &str)]) -> Route {
        let line = |(resource, roles): &(&str, &str)| {
            format!("#   lane[0]:  1:{resource}.0 md[1]  -> md[1]/x/sysdev[255] {roles}\n")
        };
        Route::of(&lanes.iter().map(line).collect::<String>())
    }

    fn route(lanes: &[(&str, &str)]) -> (Puts, Medium) {
        let Route { puts, medium, .. } = read(lanes);
        (puts, medium)
    }

    #[test]
    fn the_port_is_that_of_the_long_puts() {
        let (first, second) = (("rc_mlx5/mlx5_0:1", "am"), ("rc_mlx5/mlx5_1:2", "rma_bw#0"));
        assert_eq!(read(&[first]).port, Some(("mlx5_0".into(), 1)));
        assert_eq!(read(&[first, second]).port, Some(("mlx5_1".into(), 2)));
        assert_eq!(read(&[("tcp/eth0:1", "am")]).port, None);
    }

    #[test]
    fn only_one_path_counts_as_ordered() {
        let (tcp, sysv) = (("tcp/lo", "am am_bw#0 wireup"), ("sysv/memory", "am"));
        assert_eq!(route(&[("cma/memory", "rma_bw#0"), tcp]), (Puts::Messages, Medium::Tcp));
        assert_eq!(route(&[sysv, ("posix/memory", "")]), (Puts::Emulated, Medium::Memory));
        assert_eq!(route(&[sysv, ("rc_mlx5/mlx5_0:1", "")]).0, Puts::Scattered);
        assert_eq!(route(&[("srd/rdmap0:1", "am")]), (Puts::Scattered, Medium::Fabric));

        let rc = ("rc_mlx5/mlx5_0:1", "rma_bw#0 am");
        assert_eq!(route(&[rc, ("ud_mlx5/mlx5_0:1", "")]), (Puts::OneLane, Medium::Fabric));
        assert_eq!(route(&[rc, ("rc_mlx5/mlx5_1:1", "")]).0, Puts::Scattered);
        assert_eq!(route(&[("rc_verbs/rxe0:1", "am")]).0, Puts::OneLane);
    }

    #[test]
    fn nothing_is_written_by_rdma_where_any_lane_is_dc() {
        let dc = ("dc_mlx5/mlx5_0:1", "rma_bw#0 am");
        assert_eq!(route(&[dc]), (Puts::MessagesOverDc, Medium::Fabric));
        let rc = ("rc_mlx5/mlx5_0:1", "am");
        assert_eq!(route(&[rc, ("dc_mlx5/mlx5_1:1", "rma_bw#0")]).0, Puts::MessagesOverDc);
        assert_eq!(route(&[("ud_mlx5/mlx5_0:1", "am")]).0, Puts::Messages);
    }

    #[test]
    fn an_unreadable_description_promises_nothing() {
        let careful = (Puts::Scattered, Medium::Tcp);
        assert_eq!(route(&[]), careful);
        assert_eq!(route(&[("rc_mlx5/mlx5_0:1", "am"), ("?", "")]), careful);
    }
}
