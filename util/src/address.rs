//! A host and a port, as text.

use std::fmt::Display;
use std::net::Ipv6Addr;

use crate::units::whole_number;

/// `host:port`, with an IPv6 host in brackets.
pub fn join(host: &str, port: impl Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Reads `host`, `host:port`, or PyTorch's `tcp://host:port`. An IPv6 host loses its brackets.
pub fn host_and_port(text: &str) -> Option<(&str, Option<u16>)> {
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
