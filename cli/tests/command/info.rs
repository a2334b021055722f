//! `sidestep info`.

use std::fs::File;

use serde_json::{Value, json};
use sidestep::raw::Setting;

use crate::install::{Install, LIBRARY, assert_documented, finish};

#[track_caller]
fn find<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item[key] == name).unwrap()
}

#[test]
fn a_plain_installation_would_use_shared_memory() {
    let install = Install::new();
    let info = install.run("info --json").json(0);
    assert_eq!((&info["format"], &info["problems"]), (&json!(1), &json!([])));
    assert_eq!(info["library"], json!(install.path("lib").join(LIBRARY)));
    assert_eq!(info["same_node"]["transport"], "shm");
    for name in ["shm", "verbs", "ucx"] {
        assert_ne!(find(&info["transports"], "name", name)["detail"], "");
    }

    for object in [&info, &info["transports"][0], &info["same_node"], &info["settings"][0]] {
        assert_documented(object, include_str!("../../../docs/settings.md"));
    }
}

#[test]
fn the_text_has_every_setting_and_escapes_their_values() {
    let install = Install::new();
    let outcome = finish(install.sidestep("info").env("SIDESTEP_NODE", "a\nProblems\x1b[2J"));
    let text = outcome.clean_output();
    assert!(
        Setting::ALL.iter().all(|setting| text.contains(&format!("  {}: ", setting.variable())))
    );
    assert!(text.contains(r"SIDESTEP_NODE: a\nProblems\u{1b}[2J (environment; default unset)"));
}

#[test]
fn each_setting_shows_its_source_and_a_bad_one_hides_nothing_else() {
    let install = Install::new();
    let variables =
        [("SIDESTEP_RTT_THRESHOLD", " 40 "), ("SIDESTEP_FLOW", "fast"), ("SIDESTEP_SKIPS", "1")];
    let info = finish(install.sidestep("info --json").envs(variables)).json(1);
    for (variable, expected) in [
        ("SIDESTEP_RTT_THRESHOLD", json!(["40%", "25%", "environment"])),
        ("SIDESTEP_FLOW", json!([null, "rtt", "invalid"])),
        ("SIDESTEP_MAX_SKIPS", json!(["5", "5", "default"])),
    ] {
        let setting = find(&info["settings"], "variable", variable);
        assert_eq!(json!([setting["value"], setting["default"], setting["source"]]), expected);
    }
    assert!(info["warnings"][0].as_str().unwrap().ends_with("nearest is SIDESTEP_MAX_SKIPS"));
    assert!(info["problems"][0].as_str().unwrap().starts_with("SIDESTEP_FLOW="));
}

#[test]
fn what_is_set_for_ucx_or_nccl_is_shown_as_the_source_and_is_never_a_problem() {
    let install = Install::new();
    let variables = [
        ("UCX_NET_DEVICES", "lo"),
        ("NCCL_IB_HCA", "^mlx5_2"),
        ("NCCL_IB_TC", "0x60"),
        ("NCCL_IB_SL", "99"),
    ];
    let info = finish(install.sidestep("info --json").envs(variables)).json(0);
    for (variable, expected) in [
        ("SIDESTEP_TRAFFIC_CLASS", json!(["96", "inherited", ["NCCL_IB_TC=0x60"]])),
        (
            "SIDESTEP_DEVICE",
            json!([null, "inherited", ["UCX_NET_DEVICES=lo", "NCCL_IB_HCA=^mlx5_2"]]),
        ),
        ("SIDESTEP_SERVICE_LEVEL", json!(["0", "default", []])),
    ] {
        let setting = find(&info["settings"], "variable", variable);
        assert_eq!(json!([setting["value"], setting["source"], setting["follows"]]), expected);
    }
    assert!(info["warnings"][0].as_str().unwrap().contains("does not follow NCCL_IB_SL=99"));
}

#[test]
fn a_named_transport_that_cannot_be_had_is_a_problem() {
    let install = Install::new();
    let mut command = install.sidestep("info --json");
    command.envs([("SIDESTEP_TRANSPORT", "shm,verbs"), ("SIDESTEP_DEVICE", "no_such_device")]);
    let info = finish(&mut command).json(1);
    assert!(info["problems"][0].as_str().unwrap().contains("verbs, which is not available"));
    assert_eq!(info["same_node"]["transport"], Value::Null);
    assert_eq!(finish(command.env("SIDESTEP_DISABLE", "1")).json(0)["problems"], json!([]));
}

#[test]
fn the_transport_that_it_names_is_the_one_that_a_team_takes() {
    let install = Install::new();
    for allowed in ["auto", "ucx", "ucx,shm"] {
        let [info, doctor] = ["info", "doctor"].map(|name| {
            let variables = [("SIDESTEP_TRANSPORT", allowed), ("UCX_NET_DEVICES", "lo")];
            finish(install.sidestep(name).arg("--json").envs(variables)).json(0)
        });
        let named = info["same_node"]["transport"].as_str().unwrap();
        let taken = &find(&doctor["findings"], "check", "self_test")["detail"];
        assert_eq!(*taken, format!("2 threads got the right sums over {named}"));
    }
}

#[test]
fn a_missing_library_is_a_problem() {
    let info = Install::bare("bin").run("info --json").json(1);
    assert!(info["library"].is_null() && info["problems"][0].as_str().unwrap().contains(LIBRARY));
}

#[test]
fn an_mpi_is_known_by_its_symbols_not_its_name() {
    let install = Install::new();
    for (name, source) in [
        ("mpi/libmpi_a.so.1", "int PMPI_Alltoall, ompi_mpi_comm_world;"),
        ("mpi/libmpi_abi.so.1", "int PMPI_Alltoall, MPIR_Dup_fn;"),
        ("mpi/libmpi_b.so.1", "int MPI_Alltoall;"),
        ("mpi/libmpi_gnu_123.so.12", "int PMPI_Alltoall, MPIR_Dup_fn;"),
        ("mpi/libmpich.so", "int PMPI_Alltoall;"),
    ] {
        install.shared_library(name, source);
    }
    let mut command = install.sidestep("info --json");
    let info = finish(command.env("LD_LIBRARY_PATH", "mpi:mpi/")).json(0);
    let is_ours = |mpi: &&Value| {
        mpi["path"].as_str().unwrap().starts_with(install.path("").to_str().unwrap())
    };
    let families: Vec<_> =
        info["mpi"].as_array().unwrap().iter().filter(is_ours).map(|mpi| &mpi["family"]).collect();
    assert_eq!(families, ["open_mpi", "standard", "mpich", "unknown"]);
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let install = Install::new();
    let full = File::options().write(true).open("/dev/full").unwrap();
    finish(install.sidestep("info").stdout(full)).assert_said(1, "cannot write to stdout");
}

#[test]
fn the_log_tells_what_was_read_and_opened_and_by_whom() {
    let install = Install::new();
    let file = install.path("s.conf");
    std::fs::write(&file, "flow = tokens\nrendezvous_secret = hunter2\nlog = Info").unwrap();
    let run = |level| {
        let variables = [("SIDESTEP_NODE", "a\nb"), ("SIDESTEP_LOG", level)];
        finish(install.sidestep("info").env("SIDESTEP_CONFIG", &file).envs(variables))
    };
    let log = run("").stderr;
    for event in [
        &format!("SIDESTEP_FLOW=tokens from {file:?}, line 1\n"),
        "SIDESTEP_NODE=a b from the environment\n",
        "opened shm: ",
    ] {
        assert!(log.contains(&format!("] sidestep INFO  {event}")), "{log}");
    }
    for line in log.lines() {
        let (host, pid) = line.split(['[', ']']).nth(3).unwrap().rsplit_once(':').unwrap();
        assert!(host == sidestep_util::hostname() && pid.parse::<u32>().is_ok(), "{line}");
    }
    assert!(!log.contains("DEBUG") && !log.contains("hunter2"), "{log}");
    assert!(run("debug").stderr.contains("DEBUG SIDESTEP_MAX_SKIPS=5 by default"));
    assert_eq!(run("off").stderr, "");
    let refused = run("loud");
    assert_eq!(refused.status, Some(1));
    assert!(refused.stdout.contains("SIDESTEP_LOG=\"loud\" is not valid: expected off, error,"));
}
