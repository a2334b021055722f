//! What the event queue carries: packets, and the timers of the layers above the fabric.

use crate::Token;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Packet {
    pub from: u32,
    pub to: u32,
    /// On the wire.
    pub bytes: u32,
    pub body: Body,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Body {
    /// `serial` counts a connection's transmissions, repeated ones too.
    Data {
        sequence: u32,
        serial: u32,
        starts_operation: bool,
    },
    /// All frames before `received` have arrived, and transmission `serial` was the last seen.
    Ack {
        received: u32,
        serial: u32,
    },
    Cross,
}

/// The sender's and the receiver's rank.
pub(super) type Ends = (u32, u32);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alarm {
    Resend(Ends),
    Issue(u32),
    CrossedNode,
    Complete(Name),
    Detect { dead: u32, group: u32 },
    Wake(u32),
    Driver(u64),
}

/// Which of a rank's two transports.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Via {
    Adapter,
    Memory,
}

/// What a completion is reported by.
pub(super) type Name = (Ends, Via, Token);
