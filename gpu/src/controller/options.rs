//! How a controller is set up.

use crate::{Clock, ShareOptions, Trace};

/// How work is ordered across a switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SwitchSync {
    /// Each role's new stream waits for its old one, on the GPU. The host does not wait.
    #[default]
    EventChain,
    /// The host waits for all the old streams.
    StreamSync,
    /// Old and new work may overlap.
    None,
}

/// Which streams a trace's SM count applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// All four roles run on those SMs, so the trace throttles the GPU.
    #[default]
    Together,
    /// [`Role::Compute`](crate::Role::Compute) runs on the rest of the share, if any is left.
    ComputeApart,
}

/// The options of a [`Controller`](super::Controller).
#[derive(Clone, Debug)]
pub struct ControllerOptions {
    /// `false` selects the off backend: four ordinary streams, an SM count of 0, and no trace.
    pub enabled: bool,
    /// Without a trace, the whole share is used.
    pub trace: Option<Trace>,
    /// The clock of a trace that names none. A trace that names the other one is an error.
    pub clock: Option<Clock>,
    /// How work is ordered across a switch.
    pub switch_sync: SwitchSync,
    /// Which streams the SM count applies to.
    pub placement: Placement,
    /// The share of the GPU. If `strict`, an SM count that cannot be had exactly is an error too.
    pub share: ShareOptions,
}

impl Default for ControllerOptions {
    fn default() -> Self {
        Self {
            enabled: true,
            trace: None,
            clock: None,
            switch_sync: SwitchSync::default(),
            placement: Placement::default(),
            share: ShareOptions::default(),
        }
    }
}
