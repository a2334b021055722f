//! The release build that the tests run.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde::Deserialize;

use crate::Result;

/// Names the folder of a finished build, for tests that run where compilers are too slow.
pub const PREBUILT: &str = "TEST_PREBUILT";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in a workspace")
}

/// The path of a release artifact such as `libsidestep_mpi.so`. The first call brings the build
/// up to date, so no test runs a stale one.
pub fn artifact(file_name: &str) -> Result<&'static Path> {
    static BUILT: LazyLock<Result<BTreeMap<String, PathBuf>>> = LazyLock::new(build);
    let built = BUILT.as_ref().map_err(Clone::clone)?;
    Ok(built.get(file_name).ok_or_else(|| format!("the build made no {file_name}"))?)
}

pub fn build_folder() -> Result<&'static Path> {
    Ok(artifact("sidestep")?.parent().ok_or("the build has no folder")?)
}

#[derive(Deserialize)]
struct Message {
    #[serde(default)]
    filenames: Vec<PathBuf>,
}

fn build() -> Result<BTreeMap<String, PathBuf>> {
    if let Some(folder) = env::var_os(PREBUILT) {
        let files = Path::new(&folder).read_dir()?.flatten();
        return Ok(files.map(|f| (f.file_name().to_string_lossy().into(), f.path())).collect());
    }
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--workspace", "--message-format=json-render-diagnostics"]);
    forget_cargo_test(&mut cargo);
    let output = cargo.current_dir(repository()).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err("`cargo build --release --workspace` failed".into());
    }
    let mut built = BTreeMap::new();
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Message>() {
        for path in message?.filenames {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            built.insert(name, path);
        }
    }
    Ok(built)
}

/// Undoes what `cargo test` adds to the environment. Its variables would make build scripts run
/// again, and its library path would offer linked programs a debug build of Sidestep.
pub(crate) fn forget_cargo_test(command: &mut Command) {
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    let test_binary = env::current_exe().unwrap_or_default();
    let is_cargos = |directory: &Path| {
        test_binary.ancestors().nth(2).is_some_and(|profile| directory.starts_with(profile))
    };
    if let Some(list) = env::var_os("LD_LIBRARY_PATH") {
        let kept = env::split_paths(&list).filter(|directory| !is_cargos(directory));
        command.env("LD_LIBRARY_PATH", env::join_paths(kept).unwrap_or_default());
    }
}
