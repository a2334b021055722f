//! A plain UCX worker on loopback, which sends a transport what no rank would.

use std::ffi::c_void;
use std::ptr;
use std::time::{Duration, Instant};

use sidestep_transport::{Access, Error, LinkId, ProcessId};
use sidestep_ucx_sys::*;

use crate::connecting::assert_works;
use crate::leaving::with_peer;
use crate::node::{Area, Node, Pair, Subject, pattern, until};
use crate::process::allow_output;

const LEN: usize = 4096;
const WANTS_ANSWER: u16 = 1;
const IS_ANSWER: u16 = 2;

/// As in `src/ucx/messages.rs`. Each place is an rkey and an address.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Header {
    slot: u32,
    flags: u16,
    wanted: u16,
    password: u64,
    place: [u64; 2],
    signal: [u64; 2],
    signal_value: u64,
}

/// A key ends in its rkey and a checksum.
fn place(area: &Area, offset: isize) -> [u64; 2] {
    let rkey = area.handle.key.as_bytes().last_chunk::<12>().unwrap().first_chunk().unwrap();
    [u64::from_le_bytes(*rkey), area.address.wrapping_add_signed(offset) as u64]
}

struct Stranger {
    api: Api,
    context: ucp_context_h,
    worker: ucp_worker_h,
    endpoint: ucp_ep_h,
    /// With the slot and password of the invitation.
    invited: Header,
}

impl Stranger {
    /// Connects to the worker in an invitation, which is laid out as in `src/ucx/invitation.rs`.
    fn connect(invitation: &[u8]) -> Self {
        let word = |at: usize| u64::from_le_bytes(*invitation[at..].first_chunk().unwrap());
        let invited = Header { slot: word(8) as u32, password: word(20), ..Header::default() };
        let address = &invitation[32 + word(28) as u32 as usize..];
        let features = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features: (UCP_FEATURE_AM | UCP_FEATURE_RMA).into(),
            ..Default::default()
        };
        let peer = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS.into(),
            address: address.as_ptr().cast(),
            ..Default::default()
        };
        let (mut context, mut worker, mut endpoint) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: each mask names the fields that are set, and nothing made here is destroyed.
        unsafe {
            let api = Api::new(LIBRARY).unwrap();
            assert_eq!((api.ucp_init_version)(1, 13, &features, ptr::null(), &mut context), UCS_OK);
            assert_eq!((api.ucp_worker_create)(context, &Default::default(), &mut worker), UCS_OK);
            assert_eq!((api.ucp_ep_create)(worker, &peer, &mut endpoint), UCS_OK);
            Self { api, context, worker, endpoint, invited }
        }
    }

    /// Takes the slot of a peer that `node` has a link to, and returns that link.
    fn impersonate(node: &mut Node, peer: &mut Node) -> (Self, LinkId) {
        peer.id = ProcessId::fresh().unwrap();
        let link = node.transport.connect(peer.id, &peer.transport.invite(node.id).unwrap());
        (Self::connect(&node.transport.invite(peer.id).unwrap()), link.unwrap().id)
    }

    fn finish(&self, request: *mut c_void) {
        assert!(request.addr() as isize >= 0, "UCX refused: {}", request.addr() as isize);
        // SAFETY: the worker and the request are live.
        until("the stranger's request", || unsafe {
            (self.api.ucp_worker_progress)(self.worker);
            request.is_null() || (self.api.ucp_request_check_status)(request) != UCS_INPROGRESS
        });
    }

    fn send(&self, header: Header, data: &[u8]) {
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        let (start, size) = (ptr::from_ref(&header).cast(), size_of::<Header>());
        // SAFETY: the header and the data outlive the request.
        self.finish(unsafe {
            let bytes = data.as_ptr().cast();
            (self.api.ucp_am_send_nbx)(self.endpoint, 0, start, size, bytes, data.len(), &params)
        });
    }

    /// UCP's own put, under a key for the stranger's own memory: its emulation checks none.
    fn put(&self, address: usize, data: &[u8]) {
        let own = ucp_mem_map_params_t {
            field_mask: (UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH).into(),
            address: data.as_ptr().cast_mut().cast(),
            length: data.len(),
            ..Default::default()
        };
        let (mut region, mut packed, mut key) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let Self { api, context, endpoint, .. } = self;
        // SAFETY: the data outlives the request, and the address is in an area of this test's.
        self.finish(unsafe {
            assert_eq!((api.ucp_mem_map)(*context, &own, &mut region), UCS_OK);
            assert_eq!((api.ucp_rkey_pack)(*context, region, &mut packed, &mut 0), UCS_OK);
            assert_eq!((api.ucp_ep_rkey_unpack)(*endpoint, packed, &mut key), UCS_OK);
            let params = ucp_request_param_t::default();
            (api.ucp_put_nbx)(*endpoint, own.address, own.length, address as u64, key, &params)
        });
    }

    /// Returns once `node` has handled all that was sent, by setting a word as the invited peer may.
    fn catch_up(&self, node: &mut Node) {
        let flag = node.area(8);
        self.send(Header { signal: place(&flag, 0), signal_value: 1, ..self.invited }, &[]);
        node.await_word(&flag, 0, 1);
    }
}

pub(crate) fn a_stranger_writes_nothing_and_breaks_no_link(subject: &Subject) {
    // UCX logs a put that it has no handler for.
    allow_output();
    let mut pair = Pair::new(subject, LEN);
    let stranger = Stranger::connect(&pair.target.transport.invite(pair.origin.id).unwrap());
    let (remote, bytes) = (pair.remote, pattern(1, 8));
    // Even with an rkey, which no stranger has.
    let wish = Header {
        place: place(&remote, 0),
        signal: place(&remote, 8),
        signal_value: 1,
        ..stranger.invited
    };
    for slot in [0, wish.slot, u32::MAX] {
        for password in [0, wish.password ^ 1] {
            stranger.send(Header { slot, password, ..wish }, &bytes);
            let read = Header { slot, password, flags: WANTS_ANSWER, wanted: 8, ..wish };
            stranger.send(read, &[]);
        }
    }
    stranger.put(remote.address + 16, &bytes);
    stranger.catch_up(&mut pair.target);
    assert!(remote.holds(0, &[0; LEN]));
    // An answer to one of the reads would have gone to the origin, which awaits none.
    assert_works(&mut pair, 2);
    pair.origin.transport.check(pair.window.link).unwrap();
}

fn assert_cut_off(node: &mut Node, link: LinkId) {
    let start = Instant::now();
    let loss = loop {
        node.poll();
        match node.transport.check(link) {
            Ok(()) => assert!(start.elapsed() < Duration::from_secs(20), "it was served"),
            Err(loss) => break loss,
        }
    };
    assert!(matches!(&loss, Error::Lost(why) if why.contains("not registered")), "{loss:?}");
}

pub(crate) fn a_peer_reaches_only_what_is_registered_for_it(subject: &Subject) {
    let (mut node, mut peer) = (Node::open(subject), Node::open(subject));
    let whole = node.area(3 * LEN);
    let middle = node.register(whole.at(LEN), LEN, Access::ReadWrite);
    let constant = node.register(whole.at(0), LEN, Access::Read);
    let ended = node.register(whole.at(2 * LEN), LEN, Access::ReadWrite);
    node.transport.deregister(ended.handle.id);

    let put = |place| (Header { place, ..Header::default() }, 8);
    let get = |place| (Header { place, flags: WANTS_ANSWER, wanted: 8, ..Header::default() }, 0);
    // With a payload that is in order, and must not land either.
    let signal = |signal| (Header { signal, signal_value: 1, ..put(place(&middle, 0)).0 }, 8);
    let [rkey, address] = place(&middle, 0);
    let outside = [
        place(&middle, -8),
        place(&middle, LEN as isize - 7),
        [rkey, u64::MAX - 7],
        [rkey ^ 1, address],
        [0, address],
        place(&ended, 0),
    ];
    let others = [
        put(place(&constant, 0)),
        signal(place(&constant, 0)),
        signal(place(&middle, 4)),
        (Header { flags: IS_ANSWER, ..Header::default() }, 8),
    ];
    for (header, len) in outside.iter().flat_map(|&at| [put(at), get(at), signal(at)]).chain(others)
    {
        let (stranger, link) = Stranger::impersonate(&mut node, &mut peer);
        stranger.catch_up(&mut node);
        let Header { slot, password, .. } = stranger.invited;
        stranger.send(Header { slot, password, ..header }, &pattern(1, len));
        assert_cut_off(&mut node, link);
        assert!(whole.holds(0, &[0; 3 * LEN]));
    }
}

/// The answers wait behind a full socket, and the memory may be unmapped by the time it drains.
pub(crate) fn a_registration_that_ends_is_read_no_more(subject: &Subject) {
    let (mut node, _, window, peer) = with_peer(subject);
    let stranger = Stranger::connect(&node.transport.invite(peer.id).unwrap());
    let area = node.area(60_000);
    peer.stop();
    let get =
        Header { place: place(&area, 0), flags: WANTS_ANSWER, wanted: 60_000, ..stranger.invited };
    (0..2000).for_each(|_| stranger.send(get, &[]));
    stranger.catch_up(&mut node);
    node.transport.check(window.link).unwrap();
    node.transport.deregister(area.handle.id);
    assert_cut_off(&mut node, window.link);
}
