//! The faults that a simulation can be asked to have.

use std::env;

use serde_json::Value;
use sidestep_util::text::unquoted;

use crate::Level;
use crate::input::{FieldError, Parsed, number, switch, whole};

/// Sidestep's spelling is last, so that it wins.
const PREFIXES: [&str; 2] = ["HYPER_SIM_", "SIDESTEP_SIM_"];

/// What the `SIDESTEP_SIM_` and `HYPER_SIM_` variables ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Injects {
    pub(crate) inventory_spoof: bool,
    pub(crate) eth_fallback: bool,
    pub(crate) launch_fail: bool,
    pub(crate) launch_timeout: bool,
    pub(crate) sleep_seconds: f64,
    pub(crate) level: Level,
    /// Decides the inventory, and the probe's rate.
    pub seed: u64,
}

pub fn is_inject(name: &str) -> bool {
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl Injects {
    /// Reads the variables. An empty one is unset.
    pub fn from_env() -> Result<Self, String> {
        let mut injects = Self::default();
        for prefix in PREFIXES {
            for (name, value) in env::vars_os() {
                let (name, value) = (name.to_string_lossy(), unquoted(&value).to_string_lossy());
                let Some(stem) = name.strip_prefix(prefix).filter(|_| !value.is_empty()) else {
                    continue;
                };
                let set = injects.set(stem, value.into());
                // Hypercluster has further variables, for its rental service.
                let unknown = || (prefix == PREFIXES[1]).then(|| Err(FieldError::new(UNKNOWN)));
                set.or_else(unknown)
                    .transpose()
                    .map_err(|error| error.within(&name).to_string())?;
            }
        }
        Ok(injects)
    }

    fn set(&mut self, stem: &str, value: Value) -> Option<Parsed<()>> {
        Some(match stem {
            "INVENTORY_SPOOF" => switch(value).map(|on| self.inventory_spoof = on),
            "ETH_FALLBACK" => switch(value).map(|on| self.eth_fallback = on),
            "LAUNCH_FAIL" => switch(value).map(|on| self.launch_fail = on),
            "LAUNCH_TIMEOUT" => switch(value).map(|on| self.launch_timeout = on),
            "LAUNCH_INJECT_SLEEP_S" => number(0.0..=1e9)(value).map(|s| self.sleep_seconds = s),
            "HONESTY_LEVEL" => Level::parse(value).map(|level| self.level = level),
            "SEED" => whole(0..=(1 << 53) - 1)(value).map(|seed| self.seed = seed),
            _ => return None,
        })
    }
}

const UNKNOWN: &str = "there is no such inject; they are INVENTORY_SPOOF, ETH_FALLBACK, \
                       LAUNCH_FAIL, LAUNCH_TIMEOUT, LAUNCH_INJECT_SLEEP_S, HONESTY_LEVEL and SEED";
