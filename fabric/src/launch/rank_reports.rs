//! Finds the reports that the program's ranks left.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::honesty::Traffic;

const FORMAT: u32 = 1;

/// Each report below `folder`, or why it cannot be read. Further programs and teams, and spawned
/// jobs, report in folders of their own.
pub(super) fn read(folder: &Path) -> Vec<Result<Traffic, String>> {
    let (mut reports, mut folders) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        let entries = match folder.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>) {
            Ok(entries) => entries,
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            Err(cause) => {
                reports.push(Err(format!("{folder:?}: {cause}")));
                continue;
            }
        };
        for entry in entries {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            } else if name.starts_with("rank-") && name.ends_with(".json") {
                reports.push(read_one(&path).map_err(|cause| format!("{path:?}: {cause}")));
            }
        }
    }
    reports
}

fn read_one(path: &Path) -> io::Result<Traffic> {
    let report: Value = serde_json::from_slice(&fs::read(path)?)?;
    if report["format"] != FORMAT {
        return Err(io::Error::other(format!("its format is {}, not {FORMAT}", report["format"])));
    }
    Ok(Traffic::deserialize(report)?)
}

#[test]
fn every_folder_is_read_and_no_bad_file_is_passed_over() {
    let root = tempfile::tempdir().unwrap();
    assert!(read(&root.path().join("absent")).is_empty());
    fs::create_dir_all(root.path().join("spawned/run-2")).unwrap();
    for (name, text) in [
        ("spawned/run-2/rank-70.json", r#"{"format": 1, "bytes_over_tcp": 9}"#),
        ("rank-0.json", r#"{"format": 2}"#),
        ("rank-1.json", r#"{"format": 1,"#),
        (".rank-1.5f.tmp", ""),
    ] {
        fs::write(root.path().join(name), text).unwrap();
    }
    let mut found =
        Vec::from_iter(read(root.path()).into_iter().map(|r| Some(r.ok()?.tcp_bytes())));
    found.sort();
    assert_eq!(found, [None, None, Some(9)]);
}
