//! `sidestep.h` is checked in, so that no user's build needs cbindgen.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_what_cbindgen_makes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);

    let header = folder.join("include/sidestep.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    let is_current = fs::read(&header).unwrap() == generated;
    assert!(is_current, "sidestep.h is stale: run `UPDATE_HEADER=1 cargo test -p sidestep-c`");
}
