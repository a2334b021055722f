//! Feeds any bytes, in pieces, to the rendezvous's decoder. What it takes must encode to the same.

#![no_main]

#[allow(dead_code)]
#[path = "../src/setup/rendezvous/wire.rs"]
mod wire;

use bytes::BytesMut;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, stream)) = input.split_first() else { return };
    let limit = if choice & 1 == 0 { wire::HANDSHAKE_LIMIT } else { wire::FRAME_LIMIT };
    let (mut received, mut unread) = (BytesMut::new(), stream);
    for piece in stream.chunks(1 + usize::from(choice)) {
        received.extend_from_slice(piece);
        loop {
            match wire::decode(&mut received, limit) {
                Ok(Some(message)) => {
                    let frame = wire::encode(&message, limit).expect("it was within the limit");
                    unread = unread.strip_prefix(&frame[..]).expect("a message has one spelling");
                }
                Ok(None) => break,
                Err(_) => return,
            }
        }
        assert!(received.len() < 4 + limit);
    }
});
