//! Linker options for `libsidestep.so`.

use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// The number rises only if a program built for the last one would break.
const SONAME: &str = "libsidestep.so.1";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // Threads and exit handlers may outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    // A program linked against the build folder asks for the soname, which cargo does not make.
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    if let Some(build) = build {
        let _ = symlink("libsidestep.so", build.with_file_name(SONAME));
    }
}
