//! `sidestep gpu trace`.

use serde_json::json;

use crate::install::{Install, Outcome, finish};

fn check(contents: &str, flags: &[&str]) -> Outcome {
    let install = Install::bare("bin");
    install.write("my trace.csv", contents);
    finish(install.sidestep("gpu trace").arg("my trace.csv").args(flags))
}

#[test]
fn the_steps_are_printed_as_a_table() {
    let outcome = check("# time_unit=ms\n5,16,warm\x1bup\n20,8\n20,40\n", &[]);
    let expected = "Version 2 trace on the wall clock

from ms   SMs  tag
      0   all
      5    16  warm up
     20     8  (never used: the next row replaces it)
     20    40";
    assert_eq!(outcome.clean_output(), expected);
}

#[test]
fn a_spreadsheets_file_is_printed_as_json() {
    let outcome = check("\u{feff}Step;Num_SMs;Tag\r\n;;\r\n0;16;\"a;b\"\r\n", &["--json"]);
    let expected = json!({
        "format": 1, "version": 2, "clock_mode": "step", "time_unit": "us", "warnings": [],
        "rows": [{"line": 3, "timestamp": 0, "sm_count": 16, "tag": "a;b"}],
    });
    assert_eq!(outcome.clean_json(), expected);
}

#[test]
fn problems_name_the_file_and_the_line() {
    let outcome = check("0,8\n\n5,x\n", &["--json"]);
    outcome.assert_said(1, "my trace.csv: line 3: the SM count \"x\"");
    assert_eq!(outcome.stdout, "");
    check("Run A\nstep,sms\n0,8\n", &[])
        .assert_said(0, "my trace.csv: line 1: \"Run A\" is skipped");
    let install = Install::bare("bin");
    install.run("gpu trace gone").assert_said(1, "gone: cannot read");
}
