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

    pub(super) fn is_memory_queue(&self) -> bool {
        matches!(self.transport.as_str(), "posix" | "sysv")
    }

    fn is_network_stream(&self) -> bool {
        matches!(self.transport.as_str(), "tcp" | "ud_verbs" | "ud_mlx5")
    }

    fn is_reliable_rdma(&self) -> bool {
        matches!(self.transport.as_str(), "rc_verbs" | "rc_mlx5" | "dc_mlx5")
    }

    /// Whether it is an adapter that writes to memory by itself.
    pub(super) fn is_rdma(&self) -> bool {
        self.is_reliable_rdma() || self.transport == "srd"
    }

    /// UCX 1.18 lets ConnectX-8 place writes out of order, and its fence stops that only from 1.22.
    /// No description says which adapter this is.
    fn has_unsound_fence(&self, minor: u32) -> bool {
        self.transport.ends_with("_mlx5") && (18..22).contains(&minor)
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
    /// As RDMA writes on one lane.
    OneLane,
    /// On several lanes, partly emulated, or in no order that a fence restores.
    Scattered,
}

impl Puts {
    /// Whether a fence that does not block keeps a signal behind earlier puts.
    pub(super) fn fence_orders(self) -> bool {
        match self {
            Self::Messages | Self::OneLane => true,
            // UCX puts no barrier between two copies, and the reader may be another thread.
            Self::Emulated => cfg!(target_arch = "x86_64"),
            Self::Scattered => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) puts: Puts,
    pub(super) medium: Medium,
}

impl Route {
    /// From the output of `ucp_ep_print_info` in UCX 1.`minor`.
    pub(super) fn of(description: &str, minor: u32) -> Self {
        let lanes: Option<Vec<_>> =
            description.lines().filter(|line| line.contains(" lane[")).map(Lane::parse).collect();
        let lanes = lanes.unwrap_or_default();
        // What no other lane can write falls back on this one.
        let Some(Lane { resource, roles }) = lanes.iter().find(|lane| lane.roles.contains(&"am"))
        else {
            return Self { puts: Puts::Scattered, medium: Medium::Tcp };
        };
        // From 1.16, a lane that lacks this role writes short puts and emulates the others.
        let writes_all = minor < 16 || roles.contains(&"rma_bw#0");
        let puts = match lanes.iter().filter(|lane| lane.resource.may_write()).count() {
            _ if resource.is_network_stream() => Puts::Messages,
            0 => Puts::Emulated,
            _ if resource.has_unsound_fence(minor) => Puts::Scattered,
            1 if resource.is_reliable_rdma() && writes_all => Puts::OneLane,
            _ => Puts::Scattered,
        };
        Self { puts, medium: resource.medium() }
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

    fn route(minor: u32, lanes: &[(&str, &str)]) -> (Puts, Medium) {
        let line = |(resource, roles): &(&str, &str)| {
            format!("#   lane[0]:  1:{resource}.0 md[1]  -> md[1]/x/sysdev[255] {roles}\n")
        };
        let route = Route::of(&lanes.iter().map(line).collect::<String>(), minor);
        (route.puts, route.medium)
    }

    #[test]
    fn only_one_path_counts_as_ordered() {
        let (tcp, sysv) = (("tcp/lo", "am am_bw#0 wireup"), ("sysv/memory", "am"));
        assert_eq!(route(22, &[("cma/memory", "rma_bw#0"), tcp]), (Puts::Messages, Medium::Tcp));
        assert_eq!(route(22, &[sysv, ("posix/memory", "")]), (Puts::Emulated, Medium::Memory));
        assert_eq!(route(22, &[sysv, ("rc_mlx5/mlx5_0:1", "")]).0, Puts::Scattered);
        assert_eq!(route(22, &[("srd/rdmap0:1", "am")]), (Puts::Scattered, Medium::Fabric));

        let rc = ("rc_mlx5/mlx5_0:1", "rma_bw#0 am");
        assert_eq!(route(22, &[rc, ("ud_mlx5/mlx5_0:1", "")]), (Puts::OneLane, Medium::Fabric));
        assert_eq!(route(22, &[rc, ("rc_mlx5/mlx5_1:1", "")]).0, Puts::Scattered);
        assert_eq!(route(22, &[("rc_verbs/rxe0:1", "am")]).0, Puts::Scattered);
        assert_eq!(route(13, &[("rc_verbs/rxe0:1", "am")]).0, Puts::OneLane);
    }

    #[test]
    fn a_signal_waits_where_the_fence_ignores_out_of_order_placement() {
        for transport in ["rc_mlx5/mlx5_0:1", "dc_mlx5/mlx5_0:1"] {
            let orders = |minor| route(minor, &[(transport, "rma_bw#0 am")]).0.fence_orders();
            assert_eq!([17, 18, 21, 22].map(orders), [true, false, false, true]);
        }
        assert_eq!(route(20, &[("rc_verbs/mlx5_0:1", "rma_bw#0 am")]).0, Puts::OneLane);
        assert_eq!(route(20, &[("ud_mlx5/mlx5_0:1", "am")]).0, Puts::Messages);
    }

    #[test]
    fn an_unreadable_description_promises_nothing() {
        let careful = (Puts::Scattered, Medium::Tcp);
        assert_eq!(route(13, &[]), careful);
        assert_eq!(route(13, &[("rc_mlx5/mlx5_0:1", "am"), ("?", "")]), careful);
    }
}
