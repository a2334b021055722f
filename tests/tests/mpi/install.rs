//! What `scripts/install` makes of the release build, after the tree has been moved.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use sidestep_tests::*;
use tempfile::TempDir;

const VERSION_LINE: &str = concat!(env!("CARGO_PKG_VERSION"), "\n");

pub(crate) fn tests() -> Vec<Trial> {
    let [open, mpich] = Mpi::ALL.map(|mpi| Site::new(mpi, 2, Route::AUTO));
    vec![
        open.test("install::pkg_config", pkg_config),
        mpich.test("install::pkg_config", pkg_config),
        open.test("install::cmake", cmake),
        open.test("install::preloaded_in_the_python_example", python_example),
        Trial::test("install::completions", completions),
        Trial::test("install::refusals", refusals),
    ]
}

/// A folder that holds an install in `prefix`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Result<Self> {
        let folder = Self(TempDir::new_in(build_folder()?)?);
        folder.shell(r#""$INSTALL" --prefix=first --from "$BUILT" && mv first prefix"#)?;
        Ok(folder)
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    /// What a user's shell prints. Its failure is the test's.
    fn shell(&self, line: &str) -> Result<String> {
        let mut bash = Command::new("bash");
        bash.args(["-euc", line]).current_dir(&self.0).env_remove("LD_LIBRARY_PATH").envs([
            ("INSTALL", repository().join("scripts/install")),
            ("BUILT", build_folder()?.into()),
            ("PROGRAMS", Program::source("")),
            ("PKG_CONFIG_PATH", self.path("prefix/lib/pkgconfig")),
        ]);
        output(&mut bash)
    }

    fn require_prints(&self, line: &str, expected: &str) -> Result {
        match self.shell(line)? {
            printed if printed == expected => Ok(()),
            printed => Err(format!("{line}\nprinted {printed:?}, not {expected:?}").into()),
        }
    }

    fn require_linked(&self, site: Site, program: &str) -> Result {
        let job = Job::new(site, self.path(program)).loading(Loading::AsIs);
        job.run_all_taken().map(drop)
    }
}

/// The executable names no alltoall, so `--as-needed` would drop a plain `-lsidestep_mpi`.
fn pkg_config(site: Site) -> Result {
    let folder = Folder::new()?;
    let mpicc = if site.mpi == Mpi::Open { "mpicc.openmpi" } else { "mpicc.mpich" };
    folder.shell(&format!(
        r#"{mpicc} -shared -fPIC -D_GNU_SOURCE "$PROGRAMS"/support/*.c -o libsupport.so
           {mpicc} -Wl,--as-needed -I"$PROGRAMS/support" "$PROGRAMS/simple.c" "$PWD/libsupport.so" \
               $(pkg-config --libs sidestep-mpi) -o app
           cc -Wl,--as-needed "$PROGRAMS/consumer/version.c" $(pkg-config --cflags --libs sidestep) -o version"#
    ))?;
    folder.require_linked(site, "app")?;
    folder.require_prints("./version; pkg-config --modversion sidestep", &VERSION_LINE.repeat(2))
}

fn cmake(site: Site) -> Result {
    let folder = Folder::new()?;
    folder.shell(
        r#"CC=mpicc.openmpi cmake -S "$PROGRAMS/consumer" -B build -DCMAKE_PREFIX_PATH="$PWD/prefix"
           cmake --build build --parallel 2"#,
    )?;
    folder.require_linked(site, "build/by_package")?;
    folder.require_linked(site, "build/by_pkg_config")?;
    folder.require_prints("build/version", VERSION_LINE)
}

fn python_example(site: Site) -> Result {
    let folder = Folder::new()?;
    let library = fs::canonicalize(folder.path("prefix/lib/libsidestep_mpi.so"))?;
    let preload = "prefix/bin/sidestep run printenv LD_PRELOAD";
    folder.require_prints(preload, &format!("{}\n", library.display()))?;

    let job = Job::new(site, folder.path("prefix/bin/sidestep")).loading(Loading::AsIs);
    let job = job.args(["run", "--", "/usr/bin/python3", "-m", "mpi4py"]);
    let example = folder.path("prefix/share/doc/sidestep/examples/python/transpose.py");
    let outcome = job.args([example]).run()?;
    outcome.require_none_passed()?;
    outcome.require_eq("stdout", outcome.stdout(), "transposed a matrix of order 128 on 2 ranks\n")
}

fn completions() -> Result {
    Folder::new()?.require_prints(
        r#"source prefix/share/bash-completion/completions/sidestep
           COMP_WORDS=(sidestep run --q) COMP_CWORD=2
           _sidestep sidestep --q run
           echo "${COMPREPLY[@]}""#,
        "--quiet\n",
    )
}

/// None of them touches the install that is there, nor does a second install leave anything over.
fn refusals() -> Result {
    let folder = Folder::new()?;
    let listing = "find prefix -type f -printf '%p %i\n' | sort";
    let before = folder.shell(listing)?;
    for (arguments, reason) in [
        ("", "say where to install"),
        ("--prefix", "needs a directory"),
        ("--prefix prefix --quick", "no option '--quick'"),
        ("--prefix a:b", "would misread"),
        ("--prefix prefix/bin/sidestep", "cannot write in"),
        ("--prefix prefix --from prefix/bin", "has no libsidestep.so"),
    ] {
        let said = folder.shell(&format!(r#"! "$INSTALL" {arguments} 2>&1"#))?;
        if !said.contains(reason) {
            return Err(format!("`scripts/install {arguments}` said: {said}").into());
        }
    }
    folder.require_prints(listing, &before)?;
    let again =
        r#""$INSTALL" --prefix prefix --from "$BUILT" >/dev/null; find prefix -type f | wc -l"#;
    folder.require_prints(again, &format!("{}\n", before.lines().count()))
}
