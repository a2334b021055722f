//! Bruck's algorithm, gathering by node, and links that are made on demand.

use sidestep_tests::*;

/// The first uses only the links of set-up. On one node, a v or w call then needs the others.
const CASES: &[&str] = &[
    "plain_mix",
    "mix",
    "roomy_mix",
    "mix_on_subcommunicators",
    "strided_receive",
    "only_rank_0_strided",
    "empty_type",
    "no_write_before_entry",
    "back_to_back",
];

/// An algorithm, and whether all links are made at set-up.
#[derive(Clone, Copy)]
struct Choice {
    name: &'static str,
    algorithm: &'static str,
    preconnect: &'static str,
}

const BRUCK: Choice = Choice { name: "bruck", algorithm: "bruck", preconnect: "" };
const NODE: Choice = Choice { name: "node", algorithm: "node", preconnect: "" };
const BRUCK_ON_DEMAND: Choice = Choice { name: "bruck_on_demand", preconnect: "0", ..BRUCK };
const NODE_ON_DEMAND: Choice = Choice { name: "node_on_demand", preconnect: "0", ..NODE };

impl Choice {
    fn apply(self, job: Job) -> Job {
        job.env("SIDESTEP_ALGORITHM", self.algorithm).env("SIDESTEP_PRECONNECT", self.preconnect)
    }

    fn test(self, name: &str, site: Site, run: fn(Site, Self) -> Result) -> Trial {
        site.test(&format!("relaying::{name}::{}", self.name), move |site| run(site, self))
    }
}

pub(crate) fn tests() -> Vec<Trial> {
    let mpich = |route| Site::new(Mpi::Mpich, 3, route);
    vec![
        BRUCK.test("cases", Site::open(5, Route::SHM), cases),
        BRUCK.test("cases", mpich(Route::SHM), cases),
        BRUCK_ON_DEMAND.test("cases", Site::open(7, Route::UCX), cases),
        NODE.test("cases", Site::open(7, Route::SCATTERED), cases),
        NODE.test("cases", mpich(Route::UNEVEN), cases),
        NODE_ON_DEMAND.test("cases", Site::open(6, Route::SHM_AND_UCX), cases),
        BRUCK.test("slices", Site::open(3, Route::SHM_AND_UCX), slices),
        NODE.test("slices", Site::open(5, Route::UNEVEN), slices),
        BRUCK.test("mismatch", Site::open(7, Route::SHM), mismatch),
        BRUCK_ON_DEMAND.test("mismatch", Site::open(4, Route::UCX), mismatch),
        NODE.test("mismatch", mpich(Route::SHM_AND_UCX), mismatch),
        NODE_ON_DEMAND.test("mismatch", Site::open(6, Route::SHM_AND_UCX), mismatch),
        NODE.test("v_mismatch", Site::open(3, Route::UNEVEN), v_mismatch),
        BRUCK.test("killed", Site::open(7, Route::SHM), killed::<8>),
        BRUCK.test("killed", mpich(Route::SHM), killed::<300_000>),
        BRUCK_ON_DEMAND.test("killed", Site::open(7, Route::UCX_TCP), killed::<300_000>),
        NODE.test("killed", Site::open(5, Route::UNEVEN), killed::<300_000>),
        NODE_ON_DEMAND.test("killed", Site::open(6, Route::SHM_AND_UCX), killed::<8>),
        BRUCK_ON_DEMAND.test(
            "killed_early",
            Site::open(7, Route::UCX_TCP),
            killed_before_connecting,
        ),
        needs::network_namespaces(Trial::test("relaying::across_namespaces", across_namespaces)),
    ]
}

fn cases(site: Site, choice: Choice) -> Result {
    suites::relayed(site, CASES, |job| choice.apply(job).args(["--calls=40", "--max-block=524288"]))
}

/// Blocks too long for the scratch memory, also in place and with derived types.
fn slices(site: Site, choice: Choice) -> Result {
    suites::relayed(site, &["bounded_memory"], |job| {
        choice.apply(job).args(["--max-block=8388736"])
    })
}

/// The program requires an error on every rank, also on those that never talk to rank 1.
fn mismatch(site: Site, choice: Choice) -> Result {
    let job = site.cases(&["mismatched_plain_counts", "mismatched_forms"])?;
    let outcome = choice.apply(job).run_to_success()?;
    for [one, other] in [[8, 4], [8, 3000], [8, 300_000], [300_001, 300_000]] {
        let words = ["rank 1", &format!(" {one} bytes"), &format!(" {other} bytes")];
        outcome.require_messages(2 * site.ranks, &words)?;
    }
    outcome.require_messages(2 * site.ranks, &["made different calls"])
}

fn v_mismatch(site: Site, choice: Choice) -> Result {
    let job = site.cases(&["mismatched_counts"])?.args(["--max-block=65536"]);
    let words = ["rank 0 sends 300001 bytes to rank 1", "expects 300000 bytes"];
    choice.apply(job).run_to_success()?.require_messages(2, &words)
}

fn killed<const BLOCK: usize>(site: Site, choice: Choice) -> Result {
    let job = site.cases(&["peer_killed_in_a_call"])?.args([format!("--max-block={BLOCK}")]);
    suites::outlive_rank_1(site, choice.apply(job))
}

fn killed_before_connecting(site: Site, choice: Choice) -> Result {
    suites::outlive_rank_1(site, choice.apply(site.cases(&["peer_killed_before_connecting"])?))
}

/// Namespaces have one kernel, so they are nodes only if told so. Then only one rank of each sends
/// to the other. Otherwise they are one node, on which shared memory does not reach everybody.
fn across_namespaces() -> Result {
    let cluster = Cluster::new(Machine::Host, &["10.77.0.1", "10.77.0.2"])?;
    for (node, second_rank_uses) in [("$(hostname)", "shm"), ("", "shm+ucx")] {
        let reports = cluster.shell(&format!(
            "export SIDESTEP_ALGORITHM=node SIDESTEP_TRANSPORT=shm,ucx SIDESTEP_REPORT=$(mktemp -d)
             mpirun.openmpi -H 10.77.0.1:2,10.77.0.2:2 sh -c 'SIDESTEP_NODE={node} \
                 exec sidestep run -- $CASES --calls=30 --max-block=65536 plain_mix' >&2
             cat $SIDESTEP_REPORT/rank-?.json"
        ))?;
        let mut seen = Vec::new();
        for report in serde_json::Deserializer::from_str(&reports).into_iter::<Report>() {
            let report = report?;
            let transports: Vec<_> = report.transports_used().into_keys().collect();
            seen.push((report.calls_relayed, transports.join("+")));
        }
        let expected = ["shm+ucx", second_rank_uses].repeat(2).into_iter();
        // Six of the calls have no bytes.
        if !seen.iter().map(|(calls, by)| (*calls, &**by)).eq(expected.map(|by| (24, by))) {
            return Err(format!("with SIDESTEP_NODE={node}, the ranks relayed {seen:?}").into());
        }
    }
    Ok(())
}
