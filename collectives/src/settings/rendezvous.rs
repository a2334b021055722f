//! The values that say where ranks meet, and who may come.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use sidestep_util::address::host_and_port;
use sidestep_util::syntax::Syntax;

/// Bytes that the ranks of a job share. Sidestep never prints or sends them.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(crate) Vec<u8>);

impl Secret {
    /// Any bytes will do, and 16 or more random ones cannot be guessed.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// It refuses no text, as an error would quote it.
pub(super) struct Hidden;

impl Syntax<Secret> for Hidden {
    fn accepts(&self) -> String {
        "any text that is not empty".into()
    }

    fn read(&self, text: &OsStr) -> Option<Secret> {
        Some(Secret::new(text.as_bytes()))
    }

    fn show(&self, _: &Secret) -> String {
        "(hidden)".into()
    }

    fn is_valid(&self, secret: &Secret) -> bool {
        !secret.0.is_empty()
    }
}

pub(super) struct HostAndPort;

impl Syntax<String> for HostAndPort {
    fn accepts(&self) -> String {
        "a host, with or without a port, such as node1 or node1:25000".into()
    }

    fn read(&self, text: &OsStr) -> Option<String> {
        text.to_str().map(str::to_owned)
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn is_valid(&self, value: &String) -> bool {
        host_and_port(value).is_some()
    }
}
