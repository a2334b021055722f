//! Nothing comes from the working directory unless it is asked for.

use crate::install::{Install, finish};

const MARK: &str = r#"#include <stdio.h>
    __attribute__((constructor)) static void mark(void) { fclose(fopen("ran", "w")); }
    int main(void) {}"#;

#[test]
fn an_empty_element_of_a_search_path_finds_no_code() {
    let install = Install::new();
    for name in ["ucp.so.0", "ucs.so.0", "ucm.so.0", "ibverbs.so.1", "cuda.so.1", "nccl.so.2"] {
        install.shared_library(&format!("lib{name}"), MARK);
    }
    for name in ["nvidia-smi", "mpirun"] {
        install.compile(name, MARK, &[]);
    }
    let run = |arguments: &str, here: &str| {
        let mut command = install.sidestep(arguments);
        command.env("LD_LIBRARY_PATH", format!("/absent:{here}"));
        command.env("PATH", format!("{here}:/usr/bin:/bin"));
        finish(command.envs([("UCX_NET_DEVICES", "lo"), ("SIDESTEP_TRANSPORT", "ucx")]))
    };
    for arguments in ["info", "doctor", "fabric scan"] {
        let outcome = run(arguments, "");
        assert!(!install.path("ran").exists(), "{arguments:?}");
        assert_eq!(outcome.status, Some(0), "{}{}", outcome.stdout, outcome.stderr);
    }
    run("info", ".");
    assert!(install.path("ran").exists());
}

#[test]
fn a_home_that_is_not_absolute_is_none() {
    let install = Install::new();
    let mut show = install.sidestep("fabric report show --job-id a");
    let outcome = finish(show.env("HOME", "."));
    assert!(outcome.stderr.contains("no home directory; set XDG_STATE_HOME"), "{}", outcome.stderr);
}
