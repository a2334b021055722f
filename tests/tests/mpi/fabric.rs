//! `sidestep fabric launch` and `sidestep doctor` across network namespaces. A launch also fails
//! its test if it leaves a process on any node.

use serde_json::{Value, json};
use sidestep_tests::*;

const LAUNCH: &str = "sidestep fabric launch --spec spec.json";
/// Leaves its session and ignores SIGTERM, so no launcher would end it.
const STRAY: &str = r#"setsid sh -c "trap \"\" TERM; exec sleep 300" >/dev/null 2>&1 &"#;

pub(crate) fn tests() -> Vec<Trial> {
    type Test = fn() -> Result;
    let tests: [(&str, Test); 6] = [
        ("succeeds_under_openmpi", || succeeds("mpirun.openmpi", "$CASES one_call")),
        // MPICH 4.0 over UCX's TCP hangs in MPI_Finalize now and then, without Sidestep too.
        ("succeeds_under_mpich", || succeeds("mpirun.mpich", "true")),
        ("fails_with_a_rank", fails),
        ("times_out", times_out),
        ("a_slow_link_is_out_of_band_in_torchrun_style", torchrun_style),
        ("the_doctor_tests_across_nodes", doctor),
    ];
    let trial =
        |(name, test)| needs::network_namespaces(Trial::test(format!("fabric::{name}"), test));
    tests.map(trial).into()
}

/// Ranks 0 and 1 go on the first node, and rank 2 on the second.
fn cluster(mut fields: Value) -> Result<Cluster> {
    let cluster = Cluster::new(Machine::Host, &["10.77.0.2", "10.77.0.1"])?;
    for (name, value) in [("world_size", 3), ("nnodes", 2), ("nproc_per_node", 2)] {
        fields[name] = value.into();
    }
    cluster.specify(fields).map(|()| cluster)
}

fn succeeds(mpirun: &str, program: &str) -> Result {
    let uses_mpi = program != "true";
    let on_its_node = format!("test $(hostname) = 10.77.0.$((RANK / 2 + 1)) && exec {program}");
    let cluster = cluster(json!({
        "fabric": "eth", "honesty_level": "l4", "entrypoint": ["sh", "-c", on_its_node],
    }))?;
    let expected = json!({
        "/status": "succeeded", "/fabric_gate": 1.0, "/simulated": false, "/exit_code": 0,
        "/score_factors/actual_transport": uses_mpi.then_some("tcp"),
        "/rescanned_nodes": ["10.77.0.1", "10.77.0.2"],
    });
    let script = format!(
        "HYPER_SIM_LAUNCH_FAIL=1 SIDESTEP_SIM_LAUNCH_TIMEOUT=1 {LAUNCH} --launcher {mpirun}"
    );
    let result = cluster.launch(&script, 0, expected)?;
    let is_measured = result["metrics"]["allreduce_gbps"].as_f64() > Some(0.0)
        && (result["bytes_by_transport"]["shm"].as_u64() > Some(0)) == uses_mpi
        && result["rank_progress_digests"].as_array().map(Vec::len) == Some(3);
    if is_measured { Ok(()) } else { Err(format!("{result:#}").into()) }
}

/// Hydra by itself would let the other ranks run on.
fn fails() -> Result {
    let program = "setsid sleep 300 & test $RANK != 2 || exit 7; sleep 300";
    let expected = json!({
        "/status": "failed", "/failure_code": "rank_failed", "/exit_code": 7, "/fabric_gate": 0.0,
        "/reason": r#"rank 2 on "10.77.0.2" ended with exit status: 7"#,
    });
    let cluster = cluster(json!({"honesty_level": "l0"}))?;
    cluster
        .launch(&format!("{LAUNCH} --launcher mpirun.mpich -- sh -c '{program}'"), 1, expected)
        .map(drop)
}

fn times_out() -> Result {
    let expected = json!({"/status": "timeout", "/program_started": true, "/composite": 0.0});
    let cluster = cluster(json!({"honesty_level": "l0", "timeout_s": 3}))?;
    let script = format!("{LAUNCH} --launcher mpirun.openmpi -- sh -c '{STRAY} sleep 300'");
    cluster.launch(&script, 124, expected).map(drop)
}

/// The shaper alone decides both outcomes, however busy the machine is.
fn torchrun_style() -> Result {
    let cluster = cluster(json!({
        "expected_gbps": 0.2, "min_efficiency": 0.001, "probe_bytes": 400_000,
        "entrypoint": ["sh", "-c", "touch ran-$RANK-$LOCAL_RANK-$WORLD_SIZE-$MASTER_ADDR-$MASTER_PORT"],
    }))?;
    let launch = format!("{LAUNCH} --nnodes 2 --nproc_per_node 2 --rdzv_endpoint 10.77.0.1:29400");
    let both = format!(
        "for port in port1 port2; do tc qdisc add dev $port root tbf rate 100mbit burst 16k limit 2m; done
         on-node 10.77.0.2 {launch} --node_rank 1 & on-node 10.77.0.1 {launch} --node_rank 0
         first=$?; wait $!; test $? = $first || exit 99; exit $first"
    );
    cluster.launch(&both, 0, json!({"/metrics/within_band": true}))?;
    cluster.shell("for rank in 0-0 1-1 2-0; do rm ran-$rank-3-10.77.0.1-29400; done")?;

    cluster.shell(r#"sed -i 's/"expected_gbps":0.2/"expected_gbps":1000/' spec.json"#)?;
    let expected =
        json!({"/failure_code": "allreduce_out_of_band", "/integrity_fail": true, "/attempt": 2});
    cluster.launch(&both, 1, expected)?;
    cluster.shell(r#"test -z "$(find . -name 'ran-*')""#).map(drop)
}

fn doctor() -> Result {
    let script = "mpirun.openmpi -H 10.77.0.1,10.77.0.2 -x MASTER_ADDR=10.77.0.1 sidestep doctor
                  ! mpirun.openmpi -H 10.77.0.1,10.77.0.2 sidestep doctor";
    let output = cluster(json!({}))?.shell(script)?;
    let said = output.matches("2 ranks got the right sums over ucx, which used TCP").count();
    if said == 2 { Ok(()) } else { Err(output.into()) }
}
