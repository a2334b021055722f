//! The shared heap: `malloc`'s promises, one copy for its blocks, and jobs that must do without it.

use sidestep_tests::*;

const PROMISES: &[&str] = &[
    "allocated_before_init",
    "whole_family",
    "refusals",
    "realloc_keeps_the_bytes",
    "untouched_pages_cost_nothing",
    "freed_memory_goes_back",
    "thread_with_its_own_descriptors",
    "buffers_come_and_go",
    "spawning_copies_nothing",
    "fork_beside_a_thread_that_leaves_the_heap_alone",
    "one_call",
];
const WITHOUT_ROOM: &[&str] = &["fork_without_room_beside_a_gpu", "fork_above_half_of_the_limit"];
const FORKED: &str = "the program forked when the heap could not be copied";

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    for mpi in Mpi::ALL {
        let site = Site::new(mpi, 2, Route::AUTO);
        tests.extend([
            site.test("heap::keeps_promises", |site| all_direct(job(site, PROMISES)?)),
            site.test("heap::address_space_limit", address_space_limit),
            needs::private_mounts(site.test("heap::fork_in_a_full_cgroup", fork_in_a_full_cgroup)),
        ]);
    }
    let site = Site::open(2, Route::AUTO);
    for (case, ranks, words) in [
        ("fork_among_threads", 2, FORKED),
        ("write_just_before_the_fork", 2, FORKED),
        ("write_just_before_forkpty", 2, FORKED),
        ("fork_among_threads_beside_a_gpu", 2, "other threads keep using it"),
        ("fork_on_a_stack_from_the_heap", 2, FORKED),
        ("fork_beside_a_stack_from_the_heap", 2, FORKED),
        ("descriptor_replaced", 2, "the program has closed its descriptor"),
        ("runs_out", 1, "ran out of address space"),
    ] {
        let test = move |site| goes_on(job(site, &["one_call", case])?, ranks, words);
        tests.push(site.test(&format!("heap::{case}"), test));
    }
    tests.extend([
        site.test("heap::own_allocator", own_allocator),
        site.test("heap::is_suggested", is_suggested),
        site.test("heap::fork_near_an_address_space_limit", |site| {
            fork_without_room(job(site, WITHOUT_ROOM)?)
        }),
        site.test("heap::cannot_start", cannot_start),
        needs::core_dumps(
            site.test("heap::core_dump", |site| all_direct(job(site, &["core_dump", "one_call"])?)),
        ),
        Site::open(3, Route::AUTO).test("heap::every_form", every_form),
        Site::open(2, Route::VERBS).test("heap::registrations", registrations),
    ]);
    tests
}

fn program() -> Program {
    Program::c("heap", &["heap", "support"]).args(["-fno-builtin"])
}

fn job(site: Site, cases: &[&str]) -> Result<Job> {
    let job = Job::new(site, program().build(site.mpi)?).args(cases);
    Ok(job.env("SIDESTEP_SHARED_HEAP", "on").env("SIDESTEP_CMA", "off"))
}

fn all_direct(job: Job) -> Result {
    let outcome = job.run()?;
    for report in outcome.require_all_taken()? {
        let is_direct = report.bytes_on_path("direct") > 0 && report.bytes_on_path("staged") == 0;
        outcome.require(is_direct, format!("not all in one copy: {report:?}"))?;
    }
    outcome.require_only_summary()
}

/// The job succeeds, and says why it lacked the heap on so many lines.
fn goes_on(job: Job, lines: usize, words: &str) -> Result {
    let outcome = job.run_all_taken()?;
    outcome.require_messages(lines, &["the shared heap", words])?;
    outcome.require_eq("lines beside the summary", outcome.stderr().lines().count() - 1, lines)
}

fn fork_without_room(job: Job) -> Result {
    let outcome = job.run_all_taken()?;
    outcome.require_messages(2, &["fork fails", "there is no room to copy it"])?;
    outcome.require_messages(2, &[FORKED])
}

fn address_space_limit(site: Site) -> Result {
    let outcome = job(site, &["under_an_address_space_limit"])?.run()?;
    for report in outcome.require_all_taken()? {
        let paths = ["direct", "staged"].map(|path| report.bytes_on_path(path));
        outcome.require_eq("direct and staged bytes", paths, [40 * (256 << 10), 8 << 20])?;
    }
    outcome.require_only_summary()
}

/// One that is built in comes ahead of the heap's library, and one that is linked comes behind.
fn own_allocator(site: Site) -> Result {
    let library = Program::c("libown_allocator.so", &["own_allocator.c"]).shared();
    let linked = ["-Wl,--no-as-needed".into(), library.build(site.mpi)?];
    let sources = ["heap/main.c", "support", "own_allocator.c"];
    let ahead = Program::c("heap_built_in", &sources).build(site.mpi)?;
    let behind = Program::c("heap_linked", &sources[..2]).args(linked).build(site.mpi)?;
    [ahead, behind].into_iter().try_for_each(|program| {
        let job = Job::new(site, program).args(["one_call"]).env("SIDESTEP_SHARED_HEAP", "on");
        goes_on(job, 1, "the program has its own allocator")
    })
}

/// The files of both versions of cgroups say that 40 MiB are left.
fn fork_in_a_full_cgroup(site: Site) -> Result {
    let script = r#"mount -t tmpfs tmpfs /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory &&
        echo 140M | numfmt --from=iec | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes &&
        echo 100M | numfmt --from=iec | tee /sys/fs/cgroup/memory.current >/sys/fs/cgroup/memory/memory.usage_in_bytes &&
        exec "$@""#;
    let job = job(site, WITHOUT_ROOM)?;
    let unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"];
    fork_without_room(job.env("TEST_CGROUP", "1").around_job(unshare))
}

/// Not to a user who has asked for it, even where it could not start.
fn is_suggested(site: Site) -> Result {
    let job = job(site, &["busy"])?.around_rank(["prlimit", "--fsize=1000000000"]);
    ["off", "on"].into_iter().try_for_each(|setting| {
        let outcome = job.clone().env("SIDESTEP_SHARED_HEAP", setting).run_all_taken()?;
        let is_suggested = outcome.stderr().contains("run; --shared-heap would shorten that\n");
        outcome.require_eq("suggested", is_suggested, setting == "off")
    })
}

fn cannot_start(site: Site) -> Result {
    let job = job(site, &["one_call"])?;
    let limited = job.clone().around_rank(["prlimit", "--fsize=1000000000"]);
    goes_on(limited, 1, "ulimit -f unlimited")?;
    let job = job.loading(Loading::AsIs).env("SIDESTEP_SUMMARY", "on");
    goes_on(job.env("LD_PRELOAD", artifact("libsidestep_mpi.so")?), 1, "is not preloaded")
}

/// Seeded calls of every form and datatype, in which one rank has no heap.
fn every_form(site: Site) -> Result {
    let job = site
        .cases(&["mix", "read_only_send_buffer"])?
        .args(["--calls=60"])
        .env("SIDESTEP_ALLOC_MEM", "");
    let job =
        job.rank_env(0, "SIDESTEP_SHARED_HEAP", "on").rank_env(2, "SIDESTEP_SHARED_HEAP", "on");
    job.run_all_taken()?.require_only_summary()
}

fn registrations(site: Site) -> Result {
    job(site, &["registrations_follow_the_pages"])?.on_standin("").run_all_taken().map(drop)
}
