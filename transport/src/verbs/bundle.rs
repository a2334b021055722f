//! One invitation or key made of several, for a process that has several ports.
//!
//! The first part is the first port's, which is all that a peer with one port reads.

/// No single port's invitation begins with this.
const MARK: u8 = 0xb5;

pub(super) fn pack<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = vec![MARK];
    for part in parts {
        bytes.push(part.len().try_into().expect("a port's invitation or key is short"));
        bytes.extend(part);
    }
    bytes
}

pub(super) fn unpack<const PARTS: usize>(bytes: &[u8]) -> Option<[&[u8]; PARTS]> {
    let (mut parts, mut rest) = ([&[][..]; PARTS], bytes.strip_prefix(&[MARK])?);
    for part in &mut parts {
        (*part, rest) = split(rest)?;
    }
    rest.is_empty().then_some(parts)
}

pub(super) fn first(bytes: &[u8]) -> Option<&[u8]> {
    Some(split(bytes.strip_prefix(&[MARK])?)?.0)
}

fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = bytes.split_first()?;
    rest.split_at_checked(len.into())
}
