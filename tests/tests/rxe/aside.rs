//! Under `auto`, RDMA that cannot serve leaves the calls to the host MPI.

use sidestep_tests::*;

use crate::guest::{Link, site};

pub(crate) fn tests() -> Vec<Trial> {
    let nodes = |nodes| Route { nodes, ..Route::SHM_AND_VERBS };
    vec![
        site(3, nodes(&[0, 0, 1])).test("aside::active_port_that_drops_all", dead_link),
        site(3, nodes(&[0, 0, 1])).test("aside::one_page_to_pin", one_page_to_pin),
        site(4, nodes(&[0, 1, 2, 3])).test("aside::late_links_are_made_by_a_new_team", late_links),
    ]
}

fn require_handed_back(site: Site, spoil: impl FnOnce(Job) -> Job, words: &[&str]) -> Result {
    suites::handed_back(site, spoil, "cannot_set_up")?.require_messages(1, words)
}

fn dead_link(site: Site) -> Result {
    Link::Dead.impair("loss 100%")?;
    require_handed_back(site, |job| Link::Dead.serve(job), &["cannot set up", "SIDESTEP_DEVICE"])
}

fn one_page_to_pin(site: Site) -> Result {
    let limit = ["bash", "-c", r#"ulimit -l 4 && exec "$@""#, "bash"];
    require_handed_back(site, |job| job.around_rank(limit), &["cannot set up", "RLIMIT_MEMLOCK"])
}

fn late_links(site: Site) -> Result {
    let job = site.cases(&["one_call", "in_place_displacements"])?.env("SIDESTEP_PRECONNECT", "0");
    job.env("SIDESTEP_ALGORITHM", "bruck").run_all_taken().map(drop)
}
