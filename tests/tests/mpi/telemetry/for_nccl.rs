//! `libnccl-profiler-sidestep.so`, under a program that calls it as NCCL does.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use sidestep_tests::*;

use super::receiver::{LATENCY, Protocol, Receiver, SEQUENCE, object};

pub(super) fn tests() -> Vec<Trial> {
    let test =
        |version| Trial::test(format!("telemetry::for_nccl::v{version}"), move || serves(version));
    vec![test(4), test(5)]
}

pub(super) fn plugin() -> Result<PathBuf> {
    Ok(artifact("libnccl_profiler_sidestep.so")?.with_file_name("libnccl-profiler-sidestep.so"))
}

pub(super) fn like_nccl(version: u8, variables: &[(&str, String)]) -> Result<Command> {
    let program = Program::c(&format!("like_nccl_{version}"), &["telemetry/like_nccl.c"]);
    let program = program.args([format!("-DVERSION={version}")]).args(["-ldl", "-lm"]);
    let mut command = Command::new(program.build(Mpi::Open)?);
    command.arg(plugin()?).env_clear().envs(variables.to_vec());
    Ok(command)
}

/// Gives what it printed.
fn run(version: u8, variables: &[(&str, String)]) -> Result<String> {
    let output = like_nccl(version, variables)?.output()?;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

fn serves(version: u8) -> Result {
    assert_eq!(run(version, &[])?, "no events are wanted\n");

    let (receiver, folder) = (Receiver::start(Protocol::Http)?, tempfile::tempdir()?);
    let mut variables = receiver.variables().to_vec();
    run(version, &variables)?;
    variables.push(("NCCL_PROFILER_OTEL_TRACE_NCCLOP", "true".into()));
    // These are read in floating point, inexactly.
    variables.push(("OTEL_TRACES_SAMPLER", "traceidratio".into()));
    variables.push(("OTEL_TRACES_SAMPLER_ARG", "0.999999999999".into()));
    variables.push(("SIDESTEP_STALL_WARNING", "0.1 min".into()));
    variables.push(("SIDESTEP_TRACE", folder.path().display().to_string()));
    run(version, &variables)?;

    assert_eq!(receiver.exports().len(), 2);
    for export in receiver.exports() {
        let [sends] = export.of(LATENCY) else { panic!("{export:#?}") };
        assert_eq!((&sends["nccl.metric.aggregated"], &sends["count"]), (&json!(true), &json!(5)));
        assert!(sends["range"][0].as_f64() >= Some(1e6), "each step took a millisecond");
        let last =
            export.of(SEQUENCE).iter().map(|it| json!([it["nccl.collective.name"], it["value"]]));
        assert_eq!(last.collect::<Value>(), json!([["ncclAllGather", 0], ["ncclAllReduce", 7]]));
    }

    let spans = receiver.spans();
    let [parent, all_reduce, _, all_gather, send] = &spans[..] else { panic!("{spans:#?}") };
    assert_eq!(parent.span_id, [0, 0, 0, 5, 0, 0, 0, 7]);
    assert_eq!((&*all_reduce.name, &all_reduce.parent_span_id), ("ncclAllReduce", &parent.span_id));
    assert!(all_reduce.end_time_unix_nano - all_reduce.start_time_unix_nano >= 6_000_000);
    let expected = json!({"nccl.comm.hash": "0x000000000000feed", "nccl.rank": 0,
        "nccl.size.bytes": 200, "nccl.collective.algo": "ring", "nccl.collective.proto": "LL128",
        "nccl.collective.n_max_channel": 2});
    assert_eq!(object(&all_reduce.attributes), expected);
    assert_eq!(object(&all_gather.attributes)["nccl.size.bytes"], 100);
    assert!(
        send.name == "ncclSend"
            && send.parent_span_id.is_empty()
            && send.trace_id != parent.trace_id
    );
    let expected = json!({"nccl.comm.hash": "0x000000000000feed", "nccl.rank": 0,
        "nccl.size.bytes": 72, "nccl.p2p.peer.rank": 1});
    assert_eq!(object(&send.attributes), expected);

    let file = folder.path().read_dir()?.next().ok_or("there is no timeline")??.path();
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(file)?)?;
    let count = |name: &str| events.iter().filter(|event| event["name"] == name).count();
    assert_eq!(["ncclAllReduce", "send", "receive", "segment"].map(count), [1, 2, 1, 8]);
    Ok(())
}
