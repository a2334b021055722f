//! Linker options for `libsidestep_mpi.so`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsidestep_mpi.so");
    // The host MPI keeps our attribute callbacks until it is finalized.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
