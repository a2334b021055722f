//! The values that say where ranks meet, and who may come.

use std::ffi::OsStr;
use std::fmt;
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;

use sidestep_util::syntax::Syntax;
use sidestep_util::units::whole_number;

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

/// Also takes PyTorch's `tcp://host:port`. An IPv6 host comes without its brackets.
pub(crate) fn host_and_port(text: &str) -> Option<(&str, Option<u16>)> {
    let text = match text.split_once("://") {
        Some((scheme, rest)) => scheme.eq_ignore_ascii_case("tcp").then_some(rest)?,
        None => text,
    };
    if let Some(host) = host(text) {
        return Some((host, None));
    }
    let (name, port) = text.rsplit_once(':')?;
    let port = whole_number(port).filter(|&port| port != 0)?;
    // Without brackets, a mistyped IPv6 address could pass for a shorter one and a port.
    let is_clear = name.starts_with('[') || !name.contains(':');
    Some((host(name).filter(|_| is_clear)?, Some(port)))
}

fn host(text: &str) -> Option<&str> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let fits_a_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    // Digits alone are a port that has lost its host.
    let is_name = text.len() <= 255
        && text.chars().all(fits_a_name)
        && text.contains(|c: char| !c.is_numeric());
    (is_name || bare.parse::<Ipv6Addr>().is_ok()).then_some(bare)
}
