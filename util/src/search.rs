//! Search paths without their empty elements. One means the working directory, and is nearly always
//! the slip of `PATH=$new:$PATH`: no request for Sidestep to run what lies there.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{CString, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::Binary;

fn elements(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).filter(|list| !list.is_empty());
    let Some(list) = list else { return Vec::new() };
    let is_separator = |&byte: &u8| byte == b':' || byte == b';' && variable == "LD_LIBRARY_PATH";
    list.as_bytes().split(is_separator).map(|it| OsStr::from_bytes(it).into()).collect()
}

/// The directories that a variable such as `PATH` names.
pub fn directories(variable: &str) -> Vec<PathBuf> {
    elements(variable).into_iter().filter(|it| !it.as_os_str().is_empty()).collect()
}

/// The program `name` in `PATH`, unless `name` is a path.
pub fn program(name: &OsStr) -> Option<PathBuf> {
    let name = Path::new(name);
    if name.as_os_str().as_bytes().contains(&b'/') {
        return is_executable(name).then(|| name.into());
    }
    directories("PATH").iter().map(|it| it.join(name)).find(|path| is_executable(path))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// What to give `dlopen` for the system's library `name`: that name, unless an empty element of
/// `LD_LIBRARY_PATH` would find it in the working directory. What it needs is loaded here if the
/// same holds for that.
///
/// # Safety
/// The initialisers of the libraries that it needs may run.
pub unsafe fn library(name: &str) -> PathBuf {
    let mut folders = directories("LD_LIBRARY_PATH");
    if folders.len() == elements("LD_LIBRARY_PATH").len() {
        return name.into();
    }
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let system = ["/usr/local/lib", &multiarch, "/usr/lib64", "/usr/lib"];
    folders.extend(system.map(PathBuf::from));
    // Where there is none, this makes `dlopen` say so.
    let absent = || Path::new("/usr/lib").join(name);
    resolve(name, &folders, &mut BTreeSet::new()).unwrap_or_else(absent)
}

fn resolve(name: &str, folders: &[PathBuf], seen: &mut BTreeSet<String>) -> Option<PathBuf> {
    if !seen.insert(name.into()) || load(name.as_ref(), libc::RTLD_NOLOAD) {
        return Some(name.into());
    }
    let with_needs = |file: PathBuf| Binary::open(&file)?.needs().map(|needs| (file, needs));
    let (file, needs) = folders.iter().map(|folder| folder.join(name)).find_map(with_needs).unzip();
    for needed in needs.unwrap_or_default() {
        // The loader looks for no library whose name one that is loaded has.
        let path = resolve(&needed, folders, seen)?;
        (path == Path::new(&needed) || load(&path, 0)).then_some(())?;
    }
    if Path::new(name).exists() { file } else { Some(name.into()) }
}

/// It stays loaded.
fn load(path: &Path, flags: c_int) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return false };
    // SAFETY: the path is a C string. Only `library` leads here, for libraries that the `dlopen`
    // after it would initialise anyway. `dlerror` clears a failure that is not the program's.
    unsafe {
        let is_loaded = !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags).is_null();
        libc::dlerror();
        is_loaded
    }
}
