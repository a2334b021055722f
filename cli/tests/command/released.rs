//! Files that the first release wrote or read. Beside each lies what that release made of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Map, Value};

use crate::install::{Install, finish};

fn saved(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/command/format-1").join(name)
}

/// `now` without the fields that `then` lacks, as a format may gain fields.
fn known(now: &Value, then: &Value) -> Value {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            let field = |(name, value)| Some((name, known(value, then.get(name)?)));
            now.iter().filter_map(field).map(|(name, value): (&String, _)| (name, value)).collect()
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).map(|(now, then)| known(now, then)).collect()
        }
        _ => now.clone(),
    }
}

#[track_caller]
fn assert_as_released(now: &Value, name: &str) {
    let then = serde_json::from_slice(&fs::read(saved(&format!("{name}.json"))).unwrap()).unwrap();
    assert_eq!(known(now, &then), then, "{name}");
}

#[test]
fn reports_give_the_same_findings() {
    let install = Install::bare("bin");
    let findings = finish(install.sidestep("report --json").arg(saved("reports"))).clean_json();
    assert_as_released(&findings, "reports");
}

#[test]
fn settings_files_give_the_same_values() {
    let install = Install::new();
    for name in ["settings/tuned.conf", "settings/typed.conf"] {
        let info = finish(install.sidestep("info --json").env("SIDESTEP_CONFIG", saved(name)))
            .clean_json();
        let read = info["settings"].as_array().unwrap().iter().filter(|it| it["source"] == "file");
        let values = read.map(|it| (it["variable"].as_str().unwrap().into(), it["value"].clone()));
        assert_as_released(&Map::from_iter(values).into(), name);
    }
}

#[test]
fn scenarios_give_the_same_fields() {
    let install = Install::bare("bin");
    // The release printed the second for the first.
    for name in ["scenarios/typed.ini", "scenarios/shown.ini"] {
        let mut command = install.sidestep("sim congestion --flow rtt --json");
        let result = finish(command.arg(saved(name))).clean_json();
        assert_as_released(&result["fields"], "scenarios/fields");
    }
}

#[test]
fn gpu_traces_give_the_same_rows() {
    let install = Install::bare("bin");
    for name in ["traces/version-1.txt", "traces/version-2.csv", "traces/spreadsheet.csv"] {
        let trace = finish(install.sidestep("gpu trace --json").arg(saved(name))).clean_json();
        assert_as_released(&trace, name);
    }
}

#[test]
fn saved_measurements_give_the_same_table() {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/table"));
    let table = finish(script.arg("--from").arg(saved("table.json")));
    assert_eq!(table.clean_output(), fs::read_to_string(saved("table.md")).unwrap().trim_end());
}
