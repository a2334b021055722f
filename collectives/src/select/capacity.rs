//! Whether a team's links fit its adapters. Every rank reads the same claims, and so decides alike.
//!
//! The processes on an adapter get equal shares of its queue pairs, and each keeps all of its teams
//! within its own. So teams that know nothing of each other cannot exhaust the adapter together.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::transports::Fallback;
use crate::schedule::Reach;

/// What a rank asks of its adapter.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    /// The first rank of its machine.
    pub machine: usize,
    pub device: String,
    pub max_qp: usize,
    /// The job's processes on its machine, or 0 if the launcher does not say.
    pub local_size: usize,
    /// The links of all its process's teams, for each [`Reach`] that this one may have.
    pub links: [usize; 3],
}

/// Why not every pair can be linked.
#[derive(Debug)]
pub(crate) struct Shortage {
    /// The first that is over its share.
    pub rank: usize,
    pub cause: String,
    /// What does fit on every rank, if anything.
    pub reach: Option<Reach>,
}

/// `claims` has an entry for each rank, which is `None` if that rank knows of no limit.
pub(crate) fn shortage(claims: &[Option<Claim>], fallback: Fallback) -> Option<Shortage> {
    let (mut on_machine, mut on_device) = (HashMap::new(), HashMap::new());
    for claim in claims.iter().flatten() {
        *on_machine.entry(claim.machine).or_insert(0_usize) += 1;
        *on_device.entry((claim.machine, &claim.device)).or_insert(0_usize) += 1;
    }
    // The processes outside the team are taken to be spread over the devices as its own are.
    let sharers = |claim: &Claim| {
        let (ranks, own) = (on_machine[&claim.machine], on_device[&(claim.machine, &claim.device)]);
        own.saturating_mul(claim.local_size.max(ranks)).div_ceil(ranks)
    };
    // A host MPI that is left calls may link the same pairs. The kernel and storage take a few.
    let usable = |claim: &Claim| match fallback {
        Fallback::HostMpi => claim.max_qp / 2,
        Fallback::None => claim.max_qp - claim.max_qp / 8,
    };
    let fits = |claim: &Claim, reach| claim.links[reach as usize] <= usable(claim) / sharers(claim);

    let mut ranks = claims.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref()?)));
    let (rank, claim) = ranks.find(|(_, claim)| !fits(claim, Reach::All))?;
    let cause = format!(
        "{} has {} queue pairs (max_qp), of which Sidestep takes at most {}, but {} processes \
         share it and would need {} each to link every pair of ranks",
        claim.device,
        claim.max_qp,
        usable(claim),
        sharers(claim),
        claim.links[Reach::All as usize],
    );
    let all_fit = |&reach: &Reach| claims.iter().flatten().all(|claim| fits(claim, reach));
    Some(Shortage { rank, cause, reach: [Reach::Lanes, Reach::Partners].into_iter().find(all_fit) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::{Nodes, Partners};

    /// A team with `ranks` of each node's 128 processes, which take turns at the node's `devices`.
    fn claims(nodes: usize, ranks: usize, devices: usize, max_qp: usize) -> Vec<Option<Claim>> {
        let team = Nodes::new((0..nodes * ranks).map(|rank| rank / ranks));
        let for_partners = Partners::of(0, &team).most_remote;
        let claim = |rank| Claim {
            machine: rank / ranks,
            device: format!("mlx5_{}", rank % devices),
            max_qp,
            local_size: 128,
            links: [for_partners, for_partners + nodes - 1, (nodes - 1) * ranks],
        };
        (0..team.ranks()).map(claim).map(Some).collect()
    }

    /// `None` if all links fit, and else whether the lanes do.
    fn outcome(claims: &[Option<Claim>], fallback: Fallback) -> Option<bool> {
        shortage(claims, fallback).map(|it| it.reach == Some(Reach::Lanes))
    }

    #[test]
    fn full_nodes_link_every_pair_only_with_room_to_spare() {
        for fallback in [Fallback::HostMpi, Fallback::None] {
            let cases = [(9, 131_072), (9, 262_144), (17, 131_072), (17, 262_144)];
            let outcomes = cases.map(|(nodes, qps)| outcome(&claims(nodes, 128, 1, qps), fallback));
            assert_eq!(outcomes, [Some(true), None, Some(true), Some(true)]);
        }
        let seven = claims(7, 128, 1, 131_072);
        assert_eq!(outcome(&seven, Fallback::HostMpi), Some(true));
        assert_eq!(outcome(&seven, Fallback::None), None);
        assert_eq!(outcome(&claims(17, 128, 4, 131_072), Fallback::HostMpi), None);
    }

    #[test]
    fn processes_outside_the_team_keep_their_shares() {
        let mut half = claims(17, 64, 1, 131_072);
        assert_eq!(outcome(&half, Fallback::HostMpi), Some(true));
        half.iter_mut().flatten().for_each(|claim| claim.local_size = 0);
        assert_eq!(outcome(&half, Fallback::HostMpi), None);
    }

    #[test]
    fn one_small_adapter_decides_for_all_and_is_named() {
        let mut claims = claims(9, 128, 1, 262_144);
        claims[640..768].iter_mut().flatten().for_each(|claim| claim.max_qp = 1024);
        let Shortage { rank, cause, reach } = shortage(&claims, Fallback::None).unwrap();
        assert_eq!((rank, reach), (640, None));
        assert!(cause.starts_with("mlx5_0 has 1024 queue pairs (max_qp)"), "{cause}");
    }
}
