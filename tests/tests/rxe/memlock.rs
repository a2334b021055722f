//! Locked-memory limits. The guest's root lacks `CAP_IPC_LOCK`, so they bind.

use sidestep_tests::*;

use crate::guest::{VERBS, site};

pub(crate) fn tests() -> Vec<Trial> {
    vec![
        site(4, VERBS).test("memlock::of_64_kib_suffices", tiny),
        site(2, VERBS).test("memlock::of_8_mib_stages_64_mib", large_buffer),
        site(2, VERBS).test("memlock::of_one_page_is_named", too_small),
    ]
}

fn limited(job: Job, kibibytes: &str) -> Job {
    job.around_rank(["bash", "-c", &format!(r#"ulimit -l "{kibibytes}" && exec "$@""#), "bash"])
}

/// Rank 0 has no limit, yet must lay its mailbox out as the others do.
fn tiny(site: Site) -> Result {
    let cases = ["mix", "alloc_mem_on_any_side", "communicators_never_freed"];
    let job = suites::seeded(site, &cases)?.args(["--max-block=40000"]);
    let job = limited(job, "$((OMPI_COMM_WORLD_RANK ? 64 : 1 << 30))");
    job.run_all_taken().map(drop)
}

fn large_buffer(site: Site) -> Result {
    let job = site.cases(&["one_call", "one_call"])?.args(["--max-block=33554432"]);
    let outcome = limited(job, "8192").run()?;
    for report in outcome.require_all_taken()? {
        outcome.require_eq("staged bytes", report.bytes_on_path("staged"), 64 << 20)?;
    }
    outcome.require_messages(site.ranks, &["buffers are staged", "8388608", "ulimit -l"])?;
    outcome.require_eq("notices", outcome.stderr().matches("are staged").count(), site.ranks)
}

fn too_small(site: Site) -> Result {
    let words = ["RLIMIT_MEMLOCK", "is 4096 bytes", "ulimit -l unlimited"];
    suites::require_refusal(site, |job| limited(job, "4"), &words)
}
