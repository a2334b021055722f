//! Links that are slow, lossy or cut, peers that are late or dead, and ports that cannot be had.

use sidestep_tests::*;

use crate::guest::{Link, VERBS, site};

/// The longest waits come first.
pub(crate) fn tests() -> Vec<Trial> {
    vec![
        site(2, VERBS).test("faults::a_minute_late", a_minute_late),
        site(4, VERBS).test("faults::loss", loss),
        site(4, VERBS).test("faults::killed_peer", killed_peer),
        site(4, VERBS).test("faults::pulled_cable", pulled_cable),
        site(2, VERBS).test("faults::last_acks_lost", last_acks_lost),
        site(4, VERBS).test("faults::reordering", reordering),
        site(4, VERBS).test("faults::slow_link_is_skipped", slow_link),
        site(2, VERBS).test("faults::no_device", no_device),
        site(2, VERBS).test("faults::port_down", port_down),
        site(2, VERBS).test("faults::wrong_gid_index", wrong_gid_index),
    ]
}

fn a_minute_late(site: Site) -> Result {
    site.cases(&["rank_a_minute_late"])?.run_all_taken()?.require_only_summary()
}

fn survive(site: Site, link: Link, fault: &str) -> Result<Outcome> {
    link.impair(fault)?;
    let outcome =
        link.serve(suites::seeded(site, &["mix", "one_call", "one_call"])?).run_all_taken()?;
    outcome.require_only_summary()?;
    Ok(outcome)
}

fn loss(site: Site) -> Result {
    survive(site, Link::Lossy, "loss 1%")?.require(Link::Lossy.drops()? > 0, "no packet was lost")
}

fn reordering(site: Site) -> Result {
    survive(site, Link::Reordering, "delay 2ms reorder 5%").map(drop)
}

fn slow_link(site: Site) -> Result {
    Link::Slow.impair("rate 8mbit")?;
    let outcome = Link::Slow.serve(site.cases(&["one_call"; 6])?).run()?;
    let reports = outcome.require_all_taken()?;
    let skips_of = |peer| reports.iter().filter_map(|r| r.skips_by_peer.get(&peer)).sum::<u64>();
    let skips: Vec<_> = (0..site.ranks).map(skips_of).collect();
    outcome.require(skips[1] > 0, format!("rank 1 was never skipped: {skips:?}"))
}

/// The program checks how soon each error comes, and that nothing lands after it.
fn require_rank_1_named(job: Job, site: Site) -> Result {
    let outcome = suites::survive_rank_1(site, job)?;
    let blames_rank_1 = |line: &&str| {
        let blamed =
            line.split_once(") died or was cut off").and_then(|(who, _)| who.rsplit_once("rank "));
        line.starts_with("sidestep: ") && blamed.is_some_and(|(_, who)| who.starts_with("1 ("))
    };
    let errors = outcome.stderr().lines().filter(blames_rank_1).count();
    outcome.require_eq("errors that name rank 1", errors, site.ranks - 1)
}

fn killed_peer(site: Site) -> Result {
    require_rank_1_named(site.cases(&["peer_killed_in_a_transfer"])?, site)
}

fn pulled_cable(site: Site) -> Result {
    require_rank_1_named(Link::Pulled.serve(site.cases(&["cable_pulled_in_a_transfer"])?), site)
}

/// The block is eager, but too long to go inline, so its sender waits for the ACK.
fn last_acks_lost(site: Site) -> Result {
    let job = site.cases(&["last_acks_lost"])?.args(["--max-block=4096"]);
    let outcome = Link::Mute.serve(job).run_all_taken()?;
    outcome.require(Link::Mute.drops()? > 0, "no ACK was lost")?;
    outcome.require_only_summary()
}

/// As in a container that was not given the devices.
fn no_device(site: Site) -> Result {
    let hide = r#"mount -t tmpfs tmpfs /dev/infiniband && exec "$@""#;
    let spoil = |job: Job| job.around_job(["unshare", "--mount", "sh", "-c", hide, "sh"]);
    suites::require_refusal(site, spoil, &["no RDMA device", "ibv_devices"])
}

fn port_down(site: Site) -> Result {
    Link::Down.impair("down")?;
    let port = format!("rxe{} port 1 is down", Link::Down.number());
    suites::require_refusal(
        site,
        |job| Link::Down.serve(job),
        &["rank 1 (", &port, "check its cable"],
    )
}

fn wrong_gid_index(site: Site) -> Result {
    let spoil = |job: Job| job.env("SIDESTEP_GID_INDEX", "9").env("SIDESTEP_DEVICE", "rxe0");
    suites::require_refusal(site, spoil, &["has no GID 9", "unset SIDESTEP_GID_INDEX", "10.77.0.1"])
}
