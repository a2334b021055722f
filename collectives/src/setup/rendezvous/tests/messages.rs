//! The decoder and the server's decisions, without sockets.

use std::net::Ipv4Addr;

use bytes::{Bytes, BytesMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::super::coordinator::{Coordinator, Decision, name_all};
use super::super::wire::{self, FRAME_LIMIT, Identity, MOST_RANKS, Message, WireError};

fn encode(message: &Message) -> Vec<u8> {
    wire::encode(message, FRAME_LIMIT).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Option<Message>, WireError> {
    wire::decode(&mut bytes.into(), FRAME_LIMIT)
}

fn any_message() -> impl Strategy<Value = Message> {
    let (text, number) = ("[ -~é]{0,12}", || 0..=u32::MAX as usize);
    let identity = (text, number(), number(), any::<bool>())
        .prop_map(|(job, rank, size, has_met)| Identity { job, rank, size, has_met });
    prop_oneof![
        any::<[u8; 16]>().prop_map(Message::Challenge),
        (identity, any::<[u8; 16]>(), any::<[u8; 32]>())
            .prop_map(|(identity, nonce, proof)| Message::Hello { identity, nonce, proof }),
        any::<[u8; 32]>().prop_map(Message::Welcome),
        vec(vec(any::<u8>(), 0..20).prop_map(Bytes::from), 0..6).prop_map(Message::Data),
        Just(Message::TimedOut),
        (vec(number(), 0..6), text).prop_map(|(missing, cause)| Message::Failed { missing, cause }),
    ]
}

fn identity(rank: usize, size: usize) -> Identity {
    Identity { job: "job".into(), rank, size, has_met: false }
}

fn payloads(texts: impl IntoIterator<Item = String>) -> Vec<Bytes> {
    texts.into_iter().map(Bytes::from).collect()
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn messages_read_back_however_the_stream_is_cut(
        messages in vec(any_message(), 1..6),
        piece in 1..40usize,
    ) {
        let stream: Vec<_> = messages.iter().flat_map(encode).collect();
        let (mut received, mut decoded) = (BytesMut::new(), Vec::new());
        for piece in stream.chunks(piece) {
            received.extend(piece);
            decoded.extend(std::iter::from_fn(|| wire::decode(&mut received, FRAME_LIMIT).unwrap()));
        }
        prop_assert_eq!((decoded, received.len()), (messages, 0));
    }

    #[test]
    fn a_damaged_frame_is_refused_or_is_exactly_another_message(
        message in any_message(),
        damage in vec((any::<Index>(), any::<u8>()), 1..4),
    ) {
        let mut frame = encode(&message);
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut frame) = *byte);
        if let Ok(Some(other)) = decode(&frame) {
            prop_assert!(frame.starts_with(&encode(&other)));
        }
    }

    #[test]
    fn a_body_that_is_cut_short_or_padded_is_refused(message in any_message(), len in 0..80usize) {
        let mut body = encode(&message).split_off(4);
        prop_assume!(len != body.len());
        body.resize(len, 0);
        let frame = [&(len as u32).to_le_bytes()[..], &body].concat();
        prop_assert_eq!(decode(&frame), Err(WireError::Malformed));
    }

    #[test]
    fn in_any_order_each_rank_gets_its_payloads_or_the_absent_are_named(
        order in (2..9usize).prop_flat_map(|size| Just(Vec::from_iter(1..size)).prop_shuffle()),
        (stop, for_all) in (any::<Index>(), any::<u8>()),
    ) {
        let (size, stop) = (order.len() + 1, stop.index(order.len() + 1));
        let is_for_all = |from: usize| for_all >> from & 1 == 1;
        let text = |from, to| if is_for_all(from) { format!("{from}") } else { format!("{from}>{to}") };
        let post = |from| {
            let count = if is_for_all(from) { 1 } else { size };
            Message::Data(payloads((0..count).map(|to| text(from, to))))
        };
        let mut coordinator = Coordinator::new(&identity(0, size));
        let mut decision = coordinator.on_message(0, post(0));
        for &rank in &order[..stop] {
            prop_assert_eq!(decision, Decision::Wait);
            let mut admit = || coordinator.admit(&identity(rank, size), Ipv4Addr::LOCALHOST.into(), true);
            prop_assert!(admit().is_ok() && admit().is_err());
            decision = coordinator.on_message(rank, post(rank));
        }
        let mut absent = order[stop..].to_vec();
        absent.sort_unstable();
        match coordinator.on_message(0, Message::TimedOut) {
            Decision::End(Message::Failed { missing, .. }) => prop_assert_eq!(missing, absent),
            late => {
                let rows = (0..size).map(|to| payloads((0..size).map(|from| text(from, to))));
                prop_assert_eq!((decision, late), (Decision::Deliver(rows.collect()), Decision::Wait));
            }
        }
    }
}

#[test]
fn limits_hold_before_the_bytes_arrive() {
    let len = FRAME_LIMIT + 1;
    let too_long = WireError::TooLong { len, limit: FRAME_LIMIT };
    assert_eq!(decode(&(len as u32).to_le_bytes()), Err(too_long));
    assert_eq!(decode(&(FRAME_LIMIT as u32).to_le_bytes()), Ok(None));
    assert_eq!(wire::encode(&Message::TimedOut, 0), Err(WireError::TooLong { len: 1, limit: 0 }));

    let empty = |count| decode(&encode(&Message::Data(vec![Bytes::new(); count])));
    assert!(empty(MOST_RANKS).is_ok() && empty(MOST_RANKS + 1).is_err());
    let steering = Message::Failed { missing: Vec::new(), cause: "\x1b[2J".into() };
    assert_eq!(decode(&encode(&steering)), Err(WireError::Malformed));
}

#[test]
fn format_1_keeps_its_bytes() {
    let failed = Message::Failed { missing: vec![258], cause: "no".into() };
    assert_eq!(encode(&failed), b"\x0f\0\0\0\x06\x01\0\0\0\x02\x01\0\0\x02\0\0\0no");
}

#[test]
fn a_rank_that_posts_wrongly_ends_the_rendezvous_by_name() {
    let post = |count| Message::Data(vec![Bytes::new(); count]);
    for messages in
        [vec![post(0)], vec![post(2)], vec![post(3), post(3)], vec![Message::Welcome([0; 32])]]
    {
        let mut coordinator = Coordinator::new(&identity(0, 3));
        let last = messages
            .into_iter()
            .fold(Decision::Wait, |_, message| coordinator.on_message(0, message));
        let Decision::End(Message::Failed { cause, .. }) = last else { panic!("{last:?}") };
        assert!(cause.starts_with("rank 0 left") && cause.ends_with("out of turn"), "{cause}");
    }
}

#[test]
fn many_missing_ranks_are_named_briefly() {
    assert_eq!(name_all(&[3]), "rank 3");
    assert_eq!(name_all(&[1, 3, 4, 5, 9]), "ranks 1, 3-5, 9");
    let odd: Vec<_> = (1..MOST_RANKS).step_by(2).collect();
    assert!(name_all(&odd).ends_with("37, 39 and 2028 more"));
}
