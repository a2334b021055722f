//! Compiles the one function that stable Rust cannot define: a plugin's C-variadic logger.

fn main() {
    println!("cargo::rerun-if-changed=src/host/logger.c");
    cc::Build::new().file("src/host/logger.c").compile("sidestep_logger");
}
