//! Launches and the manual's recipes under a real Slurm, whose names for the nodes are not the
//! hosts', and are in another order than a plan's.

use serde_json::{Value, json};
use sidestep_tests::*;

const ALLOCATE: &str = "salloc --quiet -N 2 -n 8";
/// MPICH 4.0 over UCX's TCP hangs in `MPI_Finalize` now and then, without Sidestep too. With
/// these it takes only shared memory, while Sidestep keeps to TCP.
const MPICH: &str = "env UCX_TLS=self,posix,tcp UCX_MAX_RNDV_RAILS=0 $MPICH_CASES";

pub(crate) fn tests() -> Vec<Trial> {
    type Test = fn() -> Result;
    let tests: [(&str, Test); 8] = [
        ("srun_launches_openmpi", || succeeds("srun --launcher-arg --mpi=pmix", "$CASES")),
        ("srun_launches_mpich", || succeeds("srun --launcher-arg --mpi=pmi2", MPICH)),
        ("openmpi_keeps_the_plans_order", || succeeds("mpirun.openmpi", "$CASES")),
        ("hydra_keeps_the_plans_order", || succeeds("mpirun.mpich", MPICH)),
        ("ranks_that_are_each_a_job_fail", each_a_job),
        ("ranks_on_the_wrong_nodes_fail", misplaced),
        ("torchrun_style_finds_its_nodes", torchrun_style),
        ("the_manuals_recipes_run", recipes),
    ];
    tests.map(|(name, test)| needs::slurm(Trial::test(format!("slurm::{name}"), test))).into()
}

/// Ranks 0 and 1 go on alpha, which Slurm puts last, and rank 2 on beta.
fn cluster(program: &str) -> Result<Cluster> {
    let cluster = Cluster::under_slurm()?;
    let script = format!(
        "touch ran; case $RANK@$(hostname) in [01]@alpha | 2@beta) exec {program} ;; esac; exit 9"
    );
    cluster.specify(json!({
        "world_size": 3, "nnodes": 2, "nproc_per_node": 2, "fabric": "eth",
        "entrypoint": ["sh", "-c", script],
    }))?;
    Ok(cluster)
}

fn launch(launcher: &str) -> String {
    format!("{ALLOCATE} sidestep fabric launch --spec spec.json --launcher {launcher}")
}

fn require(is_so: bool, result: &Value) -> Result {
    if is_so { Ok(()) } else { Err(format!("{result:#}").into()) }
}

fn succeeds(launcher: &str, program: &str) -> Result {
    let expected = json!({"/status": "succeeded", "/warnings": [], "/nodes/0/node_id": "alpha"});
    let result = cluster(&format!("{program} one_call"))?.launch(&launch(launcher), 0, expected)?;
    require(
        ["shm", "ucx"].iter().all(|way| result["bytes_by_transport"][way].as_u64() > Some(0)),
        &result,
    )
}

fn each_a_job() -> Result {
    let expected = json!({"/failure_code": "world_size_mismatch", "/fabric_gate": 0.0});
    let result = cluster(&format!("{MPICH} one_call"))?.launch(&launch("srun"), 1, expected)?;
    require(result["reason"].to_string().contains("--launcher-arg --mpi="), &result)
}

/// As under Intel MPI, whose Hydra does not read that variable.
fn misplaced() -> Result {
    let cluster = cluster("true")?;
    let script = format!(
        r#"printf '#!/bin/sh\nHYDRA_LAUNCHER_EXTRA_ARGS= exec mpirun.mpich "$@"\n' >hydra; chmod +x hydra
           {} || {{ test ! -e ran && exit 1; }}; exit 99"#,
        launch("./hydra")
    );
    let expected = json!({
        "/failure_code": "placement_mismatch", "/program_started": false, "/integrity_fail": true,
    });
    cluster.launch(&script, 1, expected).map(drop)
}

/// With Slurm's names as the ids, which no resolver knows.
fn torchrun_style() -> Result {
    let script =
        "srun -N 2 -n 2 sh -c 'sidestep fabric scan --node-id $SLURMD_NODENAME' >reports.json
         srun -N 2 -n 2 sidestep fabric launch --spec spec.json --launcher torchrun";
    let expected = json!({"/status": "succeeded", "/nodes/0/node_id": "n10"});
    cluster("test $MASTER_ADDR = alpha")?.launch(script, 0, expected).map(drop)
}

/// The batch script of `docs/install.md`, and a rendezvous by `srun`'s variables alone.
fn recipes() -> Result {
    let page = include_str!("../../../docs/install.md");
    let batch = page.split("```").find(|block| block.contains("#SBATCH")).ok_or("no script")?;
    let output = Cluster::under_slurm()?.shell(&format!(
        r#"printf '#!/bin/sh\nexec $CASES one_call\n' >app; chmod +x app
           cat >job <<'END'{}END
           SLURM_MPI_TYPE=pmix SIDESTEP_TRANSPORT=shm,ucx sbatch --nodes=2 --ntasks-per-node=2 job
           while [[ $(squeue --noheader) ]]; do sleep 0.1; done
           cat slurm-2.out; sidestep report sidestep-2
           srun -N 2 -n 3 sidestep doctor"#,
        batch.trim_start_matches("sh")
    ))?;
    let said = ["with 4 ranks on 2 hosts", "Sidestep took 4 calls", "3 ranks got the right sums"];
    if said.iter().all(|text| output.contains(text)) { Ok(()) } else { Err(output.into()) }
}
