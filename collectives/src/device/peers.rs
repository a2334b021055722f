//! Which peers' GPU memory this rank's kernels can write. It is tried, never assumed.

use std::ptr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidestep_gpu::raw::{Export, Importer, ProcessToken, open_peer, time_shared_id};
use sidestep_gpu::{Device, DeviceBuffer};
use sidestep_transport::Key;

use super::control::{Lifeline, Mail, Talk};
use super::desk::Desk;
use super::flag::{Flag, OwnFlag};
use super::gpu::{Gpu, allocate};
use super::thread::Watcher;
use crate::{Error, Result};

/// The driver's unit of mapping, so the probe shares its mapping with nothing else.
const PROBE: usize = 2 << 20;

/// How a peer's GPU memory is reached.
pub(super) enum Reach {
    SameGpu,
    OtherGpu { _peer: Device },
    OtherProcess(Arc<Importer>),
}

pub(super) struct Link {
    pub reach: Reach,
    pub flag: Arc<Flag>,
    /// The step at which the peer has done its part of the last call.
    pub awaited: u64,
    lifeline: Lifeline,
}

/// What a rank with a GPU tells the others.
#[derive(Clone, Serialize, Deserialize)]
struct Card {
    process: ProcessToken,
    ordinal: usize,
    time_shared_gpu: Option<[u8; 16]>,
    flag_key: Vec<u8>,
    flag_address: u64,
    probe: Option<Export>,
    desk: u64,
}

struct Own {
    flag: OwnFlag,
    card: Card,
    _probe: DeviceBuffer,
}

pub(super) struct Links {
    watcher: Option<Watcher>,
    pub peers: Vec<Option<Link>>,
    pub desk: Option<Arc<Desk>>,
    /// Every peer is another process that takes turns on this rank's GPU.
    pub is_time_shared: bool,
    /// The most links that any rank has.
    pub most_peers: usize,
    /// The last value for the flags. It is the same on every rank.
    pub step: u64,
    own: Option<Own>,
}

impl Links {
    pub(super) fn new(size: usize) -> Self {
        let peers = (0..size).map(|_| None).collect();
        Self {
            watcher: None,
            peers,
            desk: None,
            is_time_shared: false,
            most_peers: 0,
            step: 0,
            own: None,
        }
    }

    pub(super) fn is_announced(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn own_flag(&self) -> Option<&Flag> {
        self.own.as_ref().map(|own| &own.flag.flag)
    }

    pub(super) fn reach(&self, peer: usize, rank: usize) -> Option<&Reach> {
        if peer == rank { Some(&Reach::SameGpu) } else { Some(&self.peers[peer].as_ref()?.reach) }
    }

    /// Links every pair that can be and is not yet. Collective.
    #[cold]
    pub(super) fn connect(&mut self, talk: &mut Talk<'_>, gpu: Option<&Gpu>) -> Result<()> {
        let (rank, size) = (talk.rank(), talk.size());
        if let (Some(gpu), None) = (gpu, &self.own) {
            self.own = Some(Own::new(talk, &gpu.device)?);
        }
        let own = self.own.as_ref().map(|own| &own.card);
        let card = postcard::to_allocvec(&own).expect("plain data encodes into a vector");
        let cards = talk.exchange_bytes(vec![card; size])?;
        let cards: Vec<Option<Card>> =
            cards.iter().map(|card| postcard::from_bytes(card).ok().flatten()).collect();

        for peer in (0..size).filter(|&peer| peer != rank) {
            if let (Some(gpu), Some(card), None) = (gpu, &cards[peer], &self.peers[peer]) {
                self.peers[peer] = Link::open(talk, &gpu.device, peer, card);
            }
        }
        let (mail, mut verdicts) = (&mut Mail::default(), Vec::new());
        talk.swap(mail, self.peers.iter().map(Option::is_some), |has| verdicts.push(has))?;
        for (link, is_mutual) in self.peers.iter_mut().zip(verdicts) {
            link.take_if(|_| !is_mutual);
        }

        let links = || self.peers.iter().flatten();
        let is_foreign = |link: &&Link| matches!(link.reach, Reach::OtherProcess(_));
        let watched: Vec<_> = links()
            .filter(is_foreign)
            .map(|link| (link.lifeline.clone(), link.flag.clone()))
            .collect();
        let gpu_of = |card: &Option<Card>| card.as_ref()?.time_shared_gpu;
        self.is_time_shared = watched.len() == size - 1
            && size > 1
            && cards.iter().all(|card| gpu_of(card).is_some() && gpu_of(card) == gpu_of(&cards[0]));
        if !watched.is_empty() {
            self.watcher = Some(Watcher::start(watched)?);
        }
        let neighbours = links().filter(|link| matches!(link.reach, Reach::SameGpu)).count();
        if let (Some(gpu), Some(first), true) = (gpu, &cards[0], neighbours == size - 1) {
            self.desk = Desk::join(first.desk, &gpu.device, size)?;
        }
        let step = self.own_flag().map_or(0, Flag::step).max(self.step);
        let [most_peers, step] = talk.most(mail, [links().count() as u64, step])?;
        (self.most_peers, self.step) = (most_peers as usize, step);
        Ok(())
    }

    /// Lets go of the memory that peers have freed. If there is any, that waits for the GPU.
    pub(super) fn tidy(&self) {
        for link in self.peers.iter().flatten() {
            if let Reach::OtherProcess(importer) = &link.reach {
                importer.tidy();
            }
        }
    }

    /// Fails if a peer went before it had sent all that it owed.
    pub(super) fn check(&self, talk: &Talk<'_>) -> Result<()> {
        for (peer, link) in self.peers.iter().enumerate() {
            if let Some(link) = link
                && link.flag.is_gone()
                && link.flag.step() < link.awaited
            {
                let peer = talk.member(peer);
                return Err(match link.lifeline.check() {
                    Err(cause) => Error::PeerLost { peer, cause: cause.to_string() },
                    Ok(()) => Error::PeerFailed { peer },
                });
            }
        }
        Ok(())
    }

    /// Tells the peers that this rank's GPU has stopped for good.
    pub(super) fn give_up(&self) {
        self.own_flag().into_iter().for_each(Flag::release);
    }

    /// Whether no peer will write to this rank any more.
    pub(super) fn have_stopped(&self) -> bool {
        let mut links = self.peers.iter().flatten();
        links.all(|link| link.flag.is_gone() || link.flag.step() >= link.awaited)
    }
}

impl Own {
    fn new(talk: &Talk<'_>, device: &Device) -> Result<Self> {
        let flag = OwnFlag::new(talk.context(), device)?;
        let heap = talk.context().registry().heap()?;
        let key = heap.key(ptr::without_provenance(flag.home), 1);
        let (probe, allocation) = allocate(device, PROBE)?;
        let _current = device.enter()?;
        let card = Card {
            process: ProcessToken::own(),
            ordinal: device.ordinal(),
            time_shared_gpu: time_shared_id(device),
            flag_key: key.map_or(Vec::new(), |key| key.as_bytes().into()),
            flag_address: flag.home as u64,
            probe: Export::of(&allocation).ok(),
            desk: Desk::fresh_name(),
        };
        Ok(Self { flag, card, _probe: probe })
    }
}

impl Link {
    /// Whatever fails, the pair can still go through host memory.
    fn open(talk: &Talk<'_>, device: &Device, peer: usize, card: &Card) -> Option<Self> {
        let page = (card.flag_address, rustix::param::page_size());
        let (page, lifeline) = talk.map(peer, &Key::new(&card.flag_key)?, page)?;
        let reach = if card.process != ProcessToken::own() {
            let importer = Importer::new(card.process, device);
            importer.import(card.probe.as_ref()?).ok()?;
            Reach::OtherProcess(importer)
        } else if card.ordinal != device.ordinal() {
            Reach::OtherGpu { _peer: open_peer(device, card.ordinal).ok()? }
        } else {
            Reach::SameGpu
        };
        // SAFETY: the page has just been mapped.
        let flag = Arc::new(unsafe { Flag::open(device, page) }.ok()?);
        Some(Self { reach, flag, awaited: 0, lifeline })
    }
}
