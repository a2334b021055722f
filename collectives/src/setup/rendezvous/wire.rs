//! The rendezvous's messages as bytes. It does no I/O, and trusts nothing that it reads.
//!
//! Rank 0 opens each connection with [`BANNER`]. Then both sides send frames: a length, a tag and
//! the fields. Numbers are little-endian `u32`s, and so is the length before a run of bytes.

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};

/// The last byte is the format's number.
pub(super) const BANNER: &[u8; 9] = b"sidestep\x02";

pub(super) const MOST_RANKS: usize = 4096;

/// The longest frame before a rank is admitted, and after.
pub(super) const HANDSHAKE_LIMIT: usize = 4 << 10;
pub(super) const FRAME_LIMIT: usize = 32 << 20;

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

/// Who a rank says that it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub job: String,
    pub rank: usize,
    pub size: usize,
    /// Whether its process has been in a team of this job and size here before.
    pub has_met: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// To a new connection.
    Challenge(Nonce),
    Hello {
        identity: Identity,
        nonce: Nonce,
        proof: Proof,
    },
    Welcome(Proof),
    /// From a rank: one payload for each rank, or one for all. To a rank: one from each.
    Data(Vec<Bytes>),
    /// From a rank whose time is up.
    TimedOut,
    /// The last message to a rank, with the missing ranks if a time-out is the cause.
    Failed {
        missing: Vec<usize>,
        cause: String,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum WireError {
    #[error("a frame of {len} bytes is over the limit of {limit}")]
    TooLong { len: usize, limit: usize },
    #[error("a frame is malformed")]
    Malformed,
}

impl From<TryGetError> for WireError {
    fn from(_: TryGetError) -> Self {
        Self::Malformed
    }
}

type Result<T> = std::result::Result<T, WireError>;

pub(super) fn encode(message: &Message, limit: usize) -> Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    let number = |frame: &mut Vec<u8>, number: usize| frame.put_u32_le(number as u32);
    let run = |frame: &mut Vec<u8>, bytes: &[u8]| {
        number(frame, bytes.len());
        frame.extend(bytes);
    };
    match message {
        Message::Challenge(nonce) => frame.extend([1].iter().chain(nonce)),
        Message::Hello { identity, nonce, proof } => {
            frame.push(2);
            run(&mut frame, identity.job.as_bytes());
            number(&mut frame, identity.rank);
            number(&mut frame, identity.size);
            frame.push(identity.has_met.into());
            frame.extend(nonce.iter().chain(proof));
        }
        Message::Welcome(proof) => frame.extend([3].iter().chain(proof)),
        Message::Data(payloads) => {
            frame.push(4);
            number(&mut frame, payloads.len());
            payloads.iter().for_each(|payload| run(&mut frame, payload));
        }
        Message::TimedOut => frame.push(5),
        Message::Failed { missing, cause } => {
            frame.push(6);
            number(&mut frame, missing.len());
            missing.iter().for_each(|&rank| number(&mut frame, rank));
            run(&mut frame, cause.as_bytes());
        }
    }
    let len = within(frame.len() - 4, limit)?;
    frame[..4].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(frame)
}

/// Takes the first message off `received`, if all of it is there. A length over the limit is
/// refused as soon as it is read, and no memory is set aside on a length's word.
pub(super) fn decode(received: &mut BytesMut, limit: usize) -> Result<Option<Message>> {
    let Some((len, rest)) = received.split_first_chunk() else { return Ok(None) };
    let len = within(u32::from_le_bytes(*len) as usize, limit)?;
    if rest.len() < len {
        return Ok(None);
    }
    received.advance(4);
    let body = &mut received.split_to(len).freeze();
    let message = match body.try_get_u8()? {
        1 => Message::Challenge(array(body)?),
        2 => Message::Hello {
            identity: Identity {
                job: text(body)?,
                rank: number(body)?,
                size: number(body)?,
                has_met: flag(body)?,
            },
            nonce: array(body)?,
            proof: array(body)?,
        },
        3 => Message::Welcome(array(body)?),
        4 => Message::Data(list(body, run)?),
        5 => Message::TimedOut,
        6 => Message::Failed { missing: list(body, number)?, cause: text(body)? },
        _ => return Err(WireError::Malformed),
    };
    if body.is_empty() { Ok(Some(message)) } else { Err(WireError::Malformed) }
}

fn within(len: usize, limit: usize) -> Result<usize> {
    if len > limit { Err(WireError::TooLong { len, limit }) } else { Ok(len) }
}

fn number(body: &mut Bytes) -> Result<usize> {
    Ok(body.try_get_u32_le()? as usize)
}

fn flag(body: &mut Bytes) -> Result<bool> {
    match body.try_get_u8()? {
        byte @ (0 | 1) => Ok(byte == 1),
        _ => Err(WireError::Malformed),
    }
}

fn array<const N: usize>(body: &mut Bytes) -> Result<[u8; N]> {
    let mut array = [0; N];
    body.try_copy_to_slice(&mut array)?;
    Ok(array)
}

fn run(body: &mut Bytes) -> Result<Bytes> {
    let len = number(body)?;
    if len > body.len() { Err(WireError::Malformed) } else { Ok(body.split_to(len)) }
}

/// Text ends up in error messages, so it may not steer a terminal.
fn text(body: &mut Bytes) -> Result<String> {
    let text = String::from_utf8(run(body)?.into()).ok();
    text.filter(|text| !text.contains(char::is_control)).ok_or(WireError::Malformed)
}

fn list<T>(body: &mut Bytes, item: fn(&mut Bytes) -> Result<T>) -> Result<Vec<T>> {
    match number(body)? {
        count @ ..=MOST_RANKS => (0..count).map(|_| item(body)).collect(),
        _ => Err(WireError::Malformed),
    }
}
