//! The registration cache, on pages that a driver has pinned.

use sidestep_tests::*;

use crate::guest::{VERBS, site};

pub(crate) fn tests() -> Vec<Trial> {
    vec![
        site(2, VERBS).test("cache::replaced_buffers", replaced_buffers),
        site(2, Route::UCX_RDMA).test("cache::after_ibv_fork_init", fork_safe),
    ]
}

pub(crate) fn program() -> Program {
    Program::c("replacing", &["replacing.c", "support"]).args(["-rdynamic"])
}

fn replaced_buffers(site: Site) -> Result {
    Job::new(site, program().build(site.mpi)?).run_all_taken().map(drop)
}

/// libibverbs then keeps registered pages out of a forked child. The first way is to fork.
fn fork_safe(site: Site) -> Result {
    let job = Job::new(site, program().build(site.mpi)?).args(["1"]);
    job.env("RDMAV_FORK_SAFE", "1").run_all_taken().map(drop)
}
