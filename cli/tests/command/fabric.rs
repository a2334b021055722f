//! `sidestep fabric` on this machine alone, and the simulated fabric.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::install::{Install, Outcome, assert_documented, finish};

const PACK_DIGEST: &str = "sha256:6fb746758b99c01e60415ed2d00b3a972211831f876acdf2ff5d784589b7a31f";
const MANUAL: &str = include_str!("../../../docs/fabric.md");
const SPEC: &str = r#"{
  "job_id": "j",
  "world_size": 4,
  "nnodes": 4,
  "nproc_per_node": 2,
  "node_reports": "nodes.json"
}"#;

/// An installation with the output of `arguments` in `nodes.json`.
fn with_nodes(arguments: &str) -> Install {
    let install = Install::new();
    install.write("nodes.json", install.run(arguments).stdout);
    install
}

fn plan(install: &Install, spec: impl AsRef<[u8]>, options: &[&str]) -> Outcome {
    install.write("spec.json", spec);
    finish(install.sidestep("fabric plan --spec spec.json").args(options))
}

#[test]
fn a_spec_plans_the_same_however_it_is_saved() {
    let install = with_nodes("sim seed --seed 0");
    let utf16 = format!("\u{feff}{SPEC}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        SPEC.into(),
        format!("\u{feff}{}\r\n\r\n", SPEC.replace('\n', "\r\n")),
        format!("// ours\r{}", SPEC.replace("\n}", ", /* end */\n}")),
        SPEC.replace("world_size\": 4", "World-Size\": \" 4 \"").replace('2', "2.0"),
        SPEC.replace('{', r#"{"policy": " PACK", "master_port": 29500, "fabric": null,"#),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let plan = plan(&install, bytes, &[]).json(0);
        assert_eq!(
            [&plan["graph_digest"], &plan["nccl_env"]["MASTER_PORT"]],
            [PACK_DIGEST, "29500"]
        );
        assert_documented(&plan, MANUAL);
    }
}

#[test]
fn each_spelling_of_a_field_means_the_same() {
    let install = with_nodes("sim seed");
    let with = |fields| plan(&install, SPEC.replacen('{', &format!("{{{fields},"), 1), &[]).stdout;
    for (clean, typed) in [
        (r#""needs_gpus": false"#, r#""Needs GPUs": " No ""#),
        (r#""needs_gpus": false"#, r#""needsGpus": 0"#),
        (r#""fabric": "nvlink_only""#, r#""FABRIC": "NVLink-Only""#),
        (r#""master_port": 1000, "backend": "7""#, r#""master-port": "1e3", "backend": 7"#),
        (r#""nodes": ["sim-node-1", "sim-node-3"]"#, r#""nodes": [" sim-node-3 ", "sim-node-1",]"#),
        (r#""format": 1"#, r#""Format": "1", "timeout_s": " 1.5", "env": {"a-B": 1, "AB": ""}"#),
    ] {
        assert!(with(clean).contains("graph_digest") && with(clean) == with(typed), "{typed}");
    }
}

#[test]
fn a_wrong_field_is_named() {
    let install = with_nodes("sim seed");
    for (field, said) in [
        (r#""polcy": "pack""#, "`polcy`: there is no such field; the nearest is `policy`"),
        (r#""fabric": "ibb""#, "`fabric`: invalid_fabric_mode: expected one of auto, ib,"),
        (
            r#""master_port": 1.5"#,
            "`master_port`: expected a whole number from 1 to 65535, not 1.5",
        ),
        (r#""nnodes": 2"#, r#""nnodes" is given twice at line"#),
        (r#""NNodes": 2"#, "`nnodes`: it is given twice"),
        (r#""env": {"A": []}"#, "`env.A`: expected text"),
        (r#""honesty_level": "L3""#, "`honesty_level`: l3 needs a quote from TEE hardware"),
        (r#""format": 2, "new": 1"#, "`format`: expected"),
        (r#""MASTER_PROT": null"#, "spec.json: `MASTER_PROT`: there is no such field"),
        (r#""policy": "pack", "Policy": null"#, "`policy`: it is given twice"),
        (r#""needs_gpus": "maybe""#, r#"`needs_gpus`: expected true or false, not "maybe""#),
        (r#""seed": "1.000""#, "`seed`: expected a whole number"),
        (r#""min_efficiency": 50"#, "`min_efficiency`: expected a number from 0 to 1, not 50"),
        (r#""nodes": ["a", " "]"#, "`nodes[1]`: it is empty"),
        (r#""entrypoint": "./app""#, "`entrypoint`: expected a list, in [ ]"),
        (r#""env": {"A=": ""}"#, "`env.A=`: it cannot be the name of a variable"),
        (r#""image_digest": "abc""#, "`image_digest`: expected sha256: and 64 hex digits"),
    ] {
        plan(&install, SPEC.replacen('{', &format!("{{{field},"), 1), &[]).assert_said(2, said);
    }
    for (from, to, said) in [
        (": 4,", ": 1e12,", "from 1 to 2000000"),
        (r#""j""#, "null", "spec.json: `job_id`: it is required"),
        ("job_id", "job", "`job`: there is no such field; the nearest is `job_id`"),
        (r#""nodes.json""#, "[[5]]", "`node_reports[0][0]`: expected an object"),
    ] {
        plan(&install, SPEC.replace(from, to), &[]).assert_said(2, said);
    }
    let nodes = install.read("nodes.json");
    install.write("nodes.json", nodes.replace("\"port\": 1", "\"port\": 0"));
    plan(&install, SPEC, &[]).assert_said(2, "nodes.json: `[0].ib_devices[0].port`: expected");
    for later in [nodes.replace("\"format\": 1", "\"format\": 2"), r#"[{"format": 3}]"#.into()] {
        install.write("nodes.json", later);
        plan(&install, SPEC, &[]).assert_said(2, "format`: expected 1");
    }
}

#[test]
fn only_a_plan_that_is_not_refused_writes_its_hostfiles() {
    let install = with_nodes("sim seed");
    let options = ["--mpich-hostfile", "hosts"];
    let refused = plan(&install, SPEC.replace("\"nnodes\": 4", "\"nnodes\": 1"), &options);
    refused.assert_said(1, "invalid_world_dimensions");
    assert_eq!(refused.json(1)["failure_code"], "invalid_world_dimensions");
    assert!(!install.path("hosts").exists());
    plan(&install, SPEC, &options).json(0);
    assert_eq!(install.read("hosts"), "sim-node-0:2\nsim-node-1:2\n");
}

#[test]
fn a_scan_takes_its_gpus_from_nvidia_smi_and_verifies() {
    let install = Install::new();
    let source = r#"#include <stdio.h>
        int main(int count, char **words) {
            puts(words[1][0] == 't' ? "\tGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n\nLegend:"
                                    : "00000000:3B:00.0\n00000000:5E:00.0");
        }"#;
    install.compile("tools/nvidia-smi", source, &[]);
    install.shared_library(
        "tools/libnccl.so.2",
        "int ncclGetVersion(int *v) { *v = 22105; return 0; }",
    );
    let mut scan = install.sidestep("fabric scan --node-id nœud");
    let scan = finish(scan.envs([("PATH", "tools"), ("LD_LIBRARY_PATH", "tools")]));
    let report = scan.json(0);
    assert_eq!(report["gpu_gpu_topo_matrix"], "GPU\tGPU0\tGPU1\nGPU0\tX\tNV4\nGPU1\tNV4\tX\n");
    assert_eq!([&report["nccl_version"], &report["source"]], ["2.21.5", "scan"]);
    assert!(report["eth_ifaces"].as_array().unwrap().contains(&json!("lo")));
    assert_documented(&report, MANUAL);

    install.write("nodes.json", scan.stdout);
    let spec = SPEC.replace('4', "2").replace('{', r#"{"fabric": "nvlink_only","#);
    assert_eq!(plan(&install, spec, &[]).json(0)["rankmap"][1]["node_id"], "nœud");
}

/// Launches `sh -c SCRIPT` as two ranks on this machine.
fn launch(install: &Install, changes: Value, script: &str) -> Command {
    let mut spec = json!({
        "job_id": "../$(touch x) é", "world_size": 2, "nnodes": 1, "nproc_per_node": 2, "needs_gpus": false,
        "node_reports": "nodes.json", "honesty_level": "l0", "entrypoint": ["sh", "-c", script],
    });
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    install.write("spec.json", spec.to_string());
    let options = "fabric launch --spec spec.json --launcher torchrun --allowlist allowed --store jobs --json";
    install.sidestep(options)
}

fn ready_to_launch() -> Install {
    let install = Install::new();
    let scan = finish(install.sidestep("fabric scan --node-id").arg("`touch y`; z"));
    install.write("nodes.json", scan.stdout);
    install.write("allowed", finish(Command::new("sha256sum").arg("/bin/sh")).stdout);
    install
}

#[test]
fn a_launch_stores_each_result_and_treats_names_as_text() {
    let install = ready_to_launch();
    let changes =
        json!({"honesty_level": "l2", "probe_bytes": 4096, "env": {"NOTE": "$(touch z) 'a'"}});
    let script = r#"printf %s "$NOTE$SIDESTEP_SIM_LAUNCH_FAIL" >note-$RANK"#;
    let first =
        finish(launch(&install, changes, script).env("SIDESTEP_SIM_LAUNCH_FAIL", "1")).json(0);
    assert_eq!(install.read("note-1"), "$(touch z) 'a'");
    assert!(["x", "y", "z"].iter().all(|name| !install.path(name).exists()));
    assert_eq!(first["rank_progress_digests"].as_array().unwrap().len(), 2);
    for object in [&first, &first["metrics"], &first["score_factors"]] {
        assert_documented(object, MANUAL);
    }
    let folder = Path::new(first["directory"].as_str().unwrap());
    assert_eq!(folder.ancestors().nth(2), Some(&*install.path("jobs")));
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o077, 0);

    let second = finish(&mut launch(&install, json!({}), "kill -SEGV $$")).json(1);
    assert_eq!([&second["status"], &second["exit_code"]], [&json!("failed"), &json!(139)]);
    let show = |more: &[&str]| {
        let mut command = install.sidestep("fabric report show --store jobs --job-id");
        finish(command.arg(first["job_id"].as_str().unwrap()).args(more))
    };
    assert_eq!([&show(&["--attempt", "1"]).json(0), &show(&[]).json(0)], [&first, &second]);
    show(&["--attempt", "3"]).assert_said(1, "there is no attempt 3");
    let stored = fs::read_to_string(folder.join("result.json")).unwrap();
    fs::write(folder.join("result.json"), stored.replace("\"l2\"", "\"l4\"")).unwrap();
    show(&["--attempt", "1"]).assert_said(1, "does not match its result_digest");
}

#[test]
fn a_refused_launch_starts_nothing() {
    let install = ready_to_launch();
    install.write("sim.json", install.run("sim seed").stdout);
    for (changes, code) in [
        (
            json!({"needs_gpus": true, "world_size": 99, "nproc_per_node": 99}),
            "capacity_insufficient",
        ),
        (json!({"node_reports": "sim.json"}), "simulated_report"),
        (json!({"image_digest": "0".repeat(64)}), "image_digest_mismatch"),
        (json!({"entrypoint": ["touch", "ran"]}), "image_not_allowed"),
    ] {
        let result = finish(&mut launch(&install, changes, "touch ran")).json(1);
        assert_eq!([&result["status"], &result["failure_code"]], ["failed", code]);
        assert!(!install.path("ran").exists());
    }
    finish(launch(&install, json!({}), "").args(["--nnodes", "2"])).assert_said(1, "--nnodes is 2");
    let no_host = finish(launch(&install, json!({}), "").args(["--rdzv_endpoint", "29500"]));
    assert!(no_host.status == Some(2) && no_host.stderr.contains("expected HOST or HOST:PORT"));
}

#[test]
fn each_node_runs_its_own_arguments_and_a_failed_job_has_its_reports_read() {
    let install = ready_to_launch();
    let scan = |id| install.run(&format!("fabric scan --node-id {id}")).stdout;
    install.write("nodes.json", ["first", "second"].map(scan).concat());
    let script = r#"test $0 = node$RANK || exit 9; test $RANK = 1 || exit 0; mkdir $SIDESTEP_REPORT
        echo '{"format": 1, "bytes_by_transport": {"ucx": 5}}' >$SIDESTEP_REPORT/rank-1.json; exit 3"#;
    let changes = json!({"nnodes": 2, "nproc_per_node": 1, "master_addr": "127.0.0.1"});
    let commands = ["0", "1"].map(|node| {
        let mut command = launch(&install, changes.clone(), "");
        command.args(["--node_rank", node, "--", "sh", "-c", script, &format!("node{node}")]);
        command
    });
    for node in commands.map(|mut command| std::thread::spawn(move || finish(&mut command))) {
        let result = node.join().unwrap().json(1);
        assert_eq!([&result["exit_code"], &result["bytes_by_transport"]["ucx"]], [3, 5]);
    }
}

/// The files were saved by the first release.
#[test]
fn files_of_format_1_open_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/command/format-1");
    let saved = |name| serde_json::from_slice::<Value>(&fs::read(folder.join(name)).unwrap());
    let install = Install::new();
    for (words, file) in [
        ("fabric plan --spec spec.json", "plan.json"),
        ("fabric report show --store jobs --job-id old", "jobs/old/1/result.json"),
    ] {
        let mut command = install.sidestep(words);
        assert_eq!(finish(command.current_dir(&folder)).json(0), saved(file).unwrap());
    }

    // Their ids may be aliases, so they launch anywhere but on a host that has another report.
    let install = ready_to_launch();
    let changes = json!({"node_reports": folder.join("nodes.json")});
    let result = finish(&mut launch(&install, changes, "true")).json(0);
    assert!(result["warnings"][0].as_str().unwrap().contains("no host name to compare"));
}

#[test]
fn each_launcher_gets_the_name_that_it_knows() {
    let install = Install::new();
    let scan = |variables: &[(&str, &str)]| {
        let mut command = install.sidestep("fabric scan --node-id a");
        finish(command.env("SLURMD_NODENAME", "n9").envs(variables.iter().copied()))
    };
    assert_eq!(scan(&[("MPI_LOCALRANKID", "0")]).json(0)["slurm_name"], Value::Null);
    assert_documented(&scan(&[]).json(0), MANUAL);
    install.write("nodes.json", scan(&[]).stdout);
    let spec = SPEC.replace('4', "1").replace('{', r#"{"needs_gpus": false,"#);
    install.write("spec.json", spec);
    let allocation = ("SLURM_JOB_ID", "1");
    for (variables, expected) in [
        (&[][..], "a slots=1\na:1\nn9\n"),
        (&[allocation], "n9 slots=1\nn9:1\nn9\n"),
        (&[allocation, ("HYDRA_LAUNCHER", "ssh")], "n9 slots=1\na:1\nn9\n"),
    ] {
        let words = "fabric plan --spec spec.json --openmpi-hostfile o --mpich-hostfile m --slurm-hostfile s";
        let mut command = install.sidestep(words);
        finish(command.envs(variables.iter().copied())).json(0);
        let files = ["o", "m", "s"].map(|name| install.read(name));
        assert_eq!(files.concat(), expected);
    }
}

#[test]
fn the_program_gets_the_launchs_input_and_no_time_limit() {
    let install = ready_to_launch();
    install.write("input", "42\n");
    let mut command = launch(&install, json!({"world_size": 1}), "read it; exit $it");
    let result = finish(command.stdin(fs::File::open(install.path("input")).unwrap())).json(1);
    assert_eq!(result["exit_code"], 42);
    let job = fs::read(Path::new(result["directory"].as_str().unwrap()).join("job.json")).unwrap();
    let limits = &serde_json::from_slice::<Value>(&job).unwrap()["limits"];
    assert!(limits[0]["secs"] == 300 && limits[1]["secs"].as_u64() > Some(1 << 30), "{limits}");
}

#[test]
fn a_short_time_out_is_the_programs_and_not_the_checks() {
    let install = ready_to_launch();
    let changes = json!({"timeout_s": 0.1, "honesty_level": "l1", "probe_bytes": 1 << 20});
    let result = finish(&mut launch(&install, changes, "exec sleep 300")).json(124);
    assert_eq!(json!([result["program_started"], result["fabric_gate"]]), json!([true, 1.0]));
}

#[track_caller]
fn await_that(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_launch_that_is_stopped_or_killed_leaves_no_process() {
    for signal in [Signal::INT, Signal::KILL] {
        let install = ready_to_launch();
        let script = "setsid sleep 300 & echo $! >draft-$RANK; mv draft-$RANK pid-$RANK; wait";
        let mut command = launch(&install, json!({}), script);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let files = ["pid-0", "pid-1"].map(|name| install.path(name));
        await_that(|| files.iter().all(|file| file.exists()));
        kill_process(Pid::from_child(&child), signal).unwrap();
        let output = child.wait_with_output().unwrap();
        let is_gone =
            |file| !Path::new("/proc").join(fs::read_to_string(file).unwrap().trim()).exists();
        if signal == Signal::INT {
            assert_eq!(
                serde_json::from_slice::<Value>(&output.stdout).unwrap()["failure_code"],
                "interrupted"
            );
            assert!(files.iter().all(is_gone));
        }
        await_that(|| files.iter().all(is_gone));
    }
}

#[test]
fn the_scenario_passes_and_each_inject_fails_its_launch() {
    let install = Install::new();
    let scenario = |variables: &[(&str, &str)]| {
        let mut command = install.sidestep("sim run-scenario --name nccl --json");
        finish(command.envs(variables.iter().copied()))
    };
    let clean =
        scenario(&[("HYPER_SIM_LAUNCH_FAIL", "1"), ("SIDESTEP_SIM_LAUNCH_FAIL", "No")]).json(0);
    assert_eq!(clean["steps"][0]["result"]["graph_digest"], PACK_DIGEST);
    for (variables, expected) in [
        (&[("HYPER_SIM_INVENTORY_SPOOF", "True")][..], json!(["failed", "inventory_spoof", 0.0])),
        (&[("SIDESTEP_SIM_ETH_FALLBACK", "1")], json!(["failed", "forbidden_eth_fallback", 0.0])),
        (&[("HYPER_SIM_LAUNCH_FAIL", "1")], json!(["failed", "sim_launch_fail", 0.0])),
        (
            &[("HYPER_SIM_LAUNCH_FAIL", "1"), ("HYPER_SIM_LAUNCH_TIMEOUT", "1")],
            json!(["timeout", "timeout", 1.0]),
        ),
        (&[("HYPER_SIM_LAUNCH_INJECT_SLEEP_S", "301")], json!(["timeout", "timeout", 1.0])),
    ] {
        let result = &scenario(variables).json(1)["steps"][2]["result"];
        assert_eq!(
            json!([result["status"], result["failure_code"], result["fabric_gate"]]),
            expected
        );
        assert_eq!(json!([result["simulated"], result["composite"]]), json!([true, 0.0]));
    }
    let deeper = scenario(&[("HYPER_SIM_HONESTY_LEVEL", "L2")]).json(0);
    assert_eq!(deeper["steps"][2]["result"]["rank_progress_digests"].as_array().unwrap().len(), 4);
    scenario(&[("HYPER_SIM_HONESTY_LEVEL", "l3")]).assert_said(2, "TEE");
    scenario(&[("SIDESTEP_SIM_SPOOF", "1")])
        .assert_said(2, "`SIDESTEP_SIM_SPOOF`: there is no such inject");
}
