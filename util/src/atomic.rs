//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};
use tempfile::{NamedTempFile, TempPath};

use crate::{StdioGuard, without_write_signals};

/// A hidden file beside `path` that holds `bytes`, and is removed unless it is persisted.
pub fn draft(path: &Path, bytes: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    // `tempfile`'s own names come from a generator that leaves a handle on the program's thread.
    let mut random = [0; 4];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let name = format!(".{}.{:08x}.tmp", name.display(), u32::from_ne_bytes(random));
    let (path, _guard) = (path::absolute(folder.join(name))?, StdioGuard::hold());
    let file = File::options().write(true).create_new(true).mode(mode).open(&path)?;
    let draft = NamedTempFile::from_parts(file, TempPath::try_from_path(path)?);
    without_write_signals(|| draft.as_file().write_all(bytes))?;
    Ok(draft)
}

/// Makes a file, or fails with [`ErrorKind::AlreadyExists`] if another process was first.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let draft = draft(path, bytes, mode)?;
    // On NFS, other nodes see the data only once it has been flushed.
    draft.as_file().sync_all()?;
    Ok(draft.persist_noclobber(path).map(drop)?)
}

/// Makes or replaces a user's file. It keeps its permissions, and a link to it stays a link.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (draft, target) = replacement(path, bytes)?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(target).map(drop)?)
}

/// Fails where [`replace`] would, and changes nothing.
pub fn check_replaceable(path: &Path) -> io::Result<()> {
    replacement(path, b"").map(drop)
}

fn replacement(path: &Path, bytes: &[u8]) -> io::Result<(NamedTempFile, PathBuf)> {
    let (target, permissions) = match fs::metadata(path) {
        Ok(old) if old.is_file() => {
            // Renaming would replace a read-only file too.
            File::options().append(true).open(path)?;
            (path.canonicalize()?, Some(old.permissions()))
        }
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) if path.is_symlink() => return Err(io::Error::other("it is a link to nothing")),
        Err(_) if !ends_in_a_name(path) => return Err(io::Error::other("it names no file")),
        Err(_) => (path::absolute(path)?, None),
    };
    // The old file may be private, as one with a secret is.
    let draft = draft(&target, bytes, if permissions.is_some() { 0o600 } else { 0o666 })?;
    permissions.map_or(Ok(()), |old| draft.as_file().set_permissions(old))?;
    Ok((draft, target))
}

/// `file_name` alone overlooks a final `/` or `/.`.
fn ends_in_a_name(path: &Path) -> bool {
    path.file_name().is_some_and(|name| path.as_os_str().as_bytes().ends_with(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_file_keeps_its_links_and_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        replace(&file, b"old").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        symlink("file", &link).unwrap();
        check_replaceable(&link).unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"old");
        replace(&link, b"new").unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }

    #[test]
    fn what_cannot_be_replaced_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        symlink("absent", folder.path().join("link")).unwrap();
        for name in [".", "new/", "new/.", "new/file", "link", &"long".repeat(63)] {
            assert!(check_replaceable(&folder.path().join(name)).is_err(), "{name}");
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
