//! Runs `sidestep fabric` as its users do, from a shell, on nodes that `on-node` reaches.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::artifacts::forget_cargo_test;
use crate::process::Limit;
use crate::{Machine, Mpi, Program, Result, build_folder, process, repository};

pub(crate) const SLURM_NAMESPACES: [&str; 6] =
    ["--mount", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"];

pub(crate) fn slurm_tree() -> PathBuf {
    repository().join("target/unpacked")
}

const ALLOW: &str = "mkdir -p sidestep; sha256sum $(type -P sh env) >sidestep/allowlist";

/// A folder with the nodes' reports, a spec, an allowlist and a store.
pub struct Cluster {
    folder: TempDir,
    machine: Machine,
    has_slurm: bool,
}

impl Cluster {
    /// Scans these nodes, and allows `sh` and `env` to run on them.
    pub fn new(machine: Machine, nodes: &[&str]) -> Result<Self> {
        let cluster = Self { folder: tempfile::tempdir()?, machine, has_slurm: false };
        cluster.shell(&format!(
            "{ALLOW}; for node in {}; do on-node $node sidestep fabric scan; done >reports.json",
            nodes.join(" ")
        ))?;
        Ok(cluster)
    }

    /// The nodes of `tests/programs/cluster/slurm`. Each script gets a new Slurm, whose first job
    /// scans them.
    pub fn under_slurm() -> Result<Self> {
        Ok(Self { folder: tempfile::tempdir()?, machine: Machine::Host, has_slurm: true })
    }

    /// Writes `spec.json`: a job on CPUs with a small probe, and then `fields`.
    pub fn specify(&self, fields: Value) -> Result {
        let mut spec = json!({
            "job_id": "job", "node_reports": "reports.json", "needs_gpus": false,
            "probe_bytes": 1 << 18, "timeout_s": 200,
        });
        for (name, value) in fields.as_object().into_iter().flatten() {
            spec[name] = value.clone();
        }
        Ok(fs::write(self.folder.path().join("spec.json"), spec.to_string())?)
    }

    /// Runs a script that must succeed, and returns its output. `$CASES` is the MPI test program
    /// for Open MPI, and under Slurm `$MPICH_CASES` is that for MPICH.
    pub fn shell(&self, script: &str) -> Result<String> {
        let (folder, tools) = (self.folder.path(), Program::source("cluster"));
        let mut command = Command::new("unshare");
        let mut prelude = String::new();
        if self.has_slurm {
            prelude = format!("{ALLOW}; srun -N 2 -n 2 sidestep fabric scan >reports.json\n");
            command.args(SLURM_NAMESPACES).args(["namespaces", "slurm"].map(|it| tools.join(it)));
            command.env("SLURM_TREE", slurm_tree());
            command.env("MPICH_CASES", Program::cases().build(Mpi::Mpich)?);
        } else {
            command.envs([("HYDRA_LAUNCHER", "rsh"), ("HYDRA_IFACE", "switch")]);
            command.env("HYDRA_LAUNCHER_EXEC", tools.join("on-node"));
        }
        if !self.has_slurm && self.machine != Machine::RxeGuest {
            command.args(["--map-root-user", "--mount", "--net"]).arg(tools.join("namespaces"));
        }
        if self.machine != Machine::RxeGuest {
            command.envs([("UCX_NET_DEVICES", "e0"), ("UCX_TLS", "tcp,self")]);
        }
        command.args(["bash", "-ec", &(prelude + script)]);
        forget_cargo_test(&mut command);
        let path =
            [build_folder()?.into(), tools.clone(), "/usr/sbin".into(), "/sbin".into()].into_iter();
        let inherited = env::var_os("PATH").unwrap_or_default();
        command.env("PATH", env::join_paths(path.chain(env::split_paths(&inherited)))?);
        command.envs(
            ["HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "TMPDIR"].map(|name| (name, folder)),
        );
        command.env("CASES", Program::cases().build(Mpi::Open)?);
        command.env("OMPI_MCA_plm_rsh_agent", tools.join("on-node"));
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
            ("OMPI_MCA_odls_base_sigkill_timeout", "0"),
            ("OMPI_MCA_hwloc_base_binding_policy", "none"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("OMPI_MCA_rtc", "^hwloc"),
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,tcp"),
            ("OMPI_MCA_osc", "^ucx"),
        ]);
        let done = process::run(command, folder, Limit::Total(Duration::from_secs(400)))?;
        match done.status {
            Some(status) if status.success() => Ok(done.stdout),
            status => {
                Err(format!("{script}\nended with {status:?}\n{}{}", done.stdout, done.stderr)
                    .into())
            }
        }
    }

    /// Runs a script that launches the job. It must end with `status`, and the stored result must
    /// hold `expected`, whose keys are JSON pointers. Returns the result.
    pub fn launch(&self, script: &str, status: u8, expected: Value) -> Result<Value> {
        let daemons = if self.has_slurm { "slurm" } else { "^$" };
        let result: Value = serde_json::from_str(&self.shell(&format!(
            r#"status=0; ({script}) >&2 || status=$?; test $status = {status}
               test -z "$(for node in $(ip netns list | cut -d' ' -f1); do ip netns pids $node; done |
                   xargs -r ps -o comm= -p | grep -v '{daemons}')"
               sidestep fabric report show --job-id job"#
        ))?)?;
        let mut wanted = expected.as_object().into_iter().flatten();
        match wanted.find(|(pointer, value)| result.pointer(pointer) != Some(value)) {
            Some((pointer, value)) => Err(format!("{pointer} is not {value} in {result:#}").into()),
            None => Ok(result),
        }
    }
}
