//! Gives the library the name that NCCL looks for, which has hyphens where Cargo allows none.

use std::io::ErrorKind;
use std::path::PathBuf;

const NAME: &str = "libnccl-profiler-sidestep.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{NAME}");
    // NCCL unloads a plugin after its last communicator, and the sinks' threads live on.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    let profile =
        out.ancestors().find(|folder| folder.ends_with("build")).and_then(|it| it.parent());
    let link = profile.unwrap_or(&out).join(NAME);
    match std::os::unix::fs::symlink("libnccl_profiler_sidestep.so", &link) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
            println!("cargo::warning=cannot make the link {}: {cause}", link.display());
        }
        _ => {}
    }
}
