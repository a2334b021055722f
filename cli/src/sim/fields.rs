//! Every field of a scenario, declared once for files, `--set` and `--show`.

use serde_json::{Map, Value};
use sidestep::raw::Form;
use sidestep::raw::sim::Scenario;
use sidestep::{Algorithm, SettingsBuilder};
use sidestep_transport::flow::Nanos;
use sidestep_transport::sim::{Place, Recovery, Sharing, Target};

use super::units::{Count, Factor, OneOf, Part, Percent, Rate, Size, Time, Unit, plain};

const MOST_RANKS: u64 = 1024;
const GIB: usize = 1 << 30;
const MINUTE: Nanos = Nanos::millis(60_000);
/// Beyond these a run would exhaust the machine's memory.
const MOST_MEMORY_PER_RANK: usize = 16 * GIB;
const MOST_FRAMES: usize = 1 << 28;

const FABRICS: OneOf<Recovery> = OneOf(&[
    ("tcp", Recovery::Tcp),
    ("go-back-n", Recovery::GoBackN),
    ("lossless", Recovery::Pause),
]);
const TARGETS: OneOf<Target> = OneOf(&[("adapter", Target::Adapter), ("cpu", Target::Cpu)]);
const PLACES: OneOf<Place> = OneOf(&[("port", Place::Port), ("rack", Place::Rack)]);
const SHARING: OneOf<Sharing> = OneOf(&[
    ("no", Sharing::None),
    ("yes", Sharing::Posted),
    ("off", Sharing::None),
    ("on", Sharing::Posted),
    ("false", Sharing::None),
    ("true", Sharing::Posted),
]);
const FORMS: OneOf<Form> = OneOf(&[("alltoallv", Form::Listed), ("alltoall", Form::Even)]);
pub(super) const ALGORITHMS: OneOf<Algorithm> = OneOf(&[
    ("auto", Algorithm::Auto),
    ("direct", Algorithm::Direct),
    ("put", Algorithm::Put),
    ("get", Algorithm::Get),
    ("bruck", Algorithm::Bruck),
    ("node", Algorithm::Node),
]);

pub(super) struct Field {
    pub name: &'static str,
    /// On failure, what the field accepts.
    assign: fn(&mut Scenario, &str) -> Result<(), String>,
    pub show: fn(&Scenario) -> String,
}

/// Why a field cannot be set, or does not fit the others.
#[derive(Debug, thiserror::Error)]
pub(super) enum FieldError {
    #[error("`{}` is not a field; the nearest is `{nearest}`", name.escape_debug())]
    Unknown { name: String, nearest: &'static str },
    #[error("`{field}` is `{}`; expected {accepts}", value.escape_debug())]
    Value { field: &'static str, value: String, accepts: String },
    #[error(
        "all {0} ranks are on one node, so nothing crosses the network; lower `ranks per node`"
    )]
    OneNode(usize),
    #[error("`{field}` is {value}, but there {} only {most}", if *most == 1 { "is" } else { "are" })]
    TooMany { field: &'static str, value: usize, most: usize },
    #[error("`dead rank` is {rank}, but the ranks are 0 to {last}")]
    NoSuchRank { rank: usize, last: usize },
    #[error("`hot place` is `rack`, but all nodes are in one rack; set `nodes per rack`")]
    OneRack,
    #[error("the blocks of an alltoall are equally long, so `{0}` must be 0")]
    Uneven(&'static str),
    #[error("`algorithm` is `{0}`, which relays only a plain call; set `call = alltoall`")]
    NotPlain(String),
    #[error("in an alltoall the ranks of a node exchange blocks too; set `shared memory = yes`")]
    NoSharedMemory,
    #[error("one rank's buffers would pass 16 GiB; lower `block` or `ranks`")]
    TooMuchMemory,
    #[error(
        "a call would have over 268 million packets; raise `train`, or lower `block` or `ranks`"
    )]
    TooManyPackets,
}

/// A field that is the given place in the scenario.
macro_rules! field {
    ($name:literal, $($place:ident).+, $unit:expr) => {
        Field {
            name: $name,
            assign: |scenario, text| read(&$unit, text).map(|value| scenario.$($place).+ = value),
            show: |scenario| $unit.show(&scenario.$($place).+),
        }
    };
}

/// A field that is one of Sidestep's settings.
macro_rules! setting {
    ($name:literal, $method:ident, $unit:expr) => {
        Field {
            name: $name,
            assign: |scenario, text| {
                let builder = scenario.settings.clone().into_builder();
                let built = SettingsBuilder::$method(builder, read(&$unit, text)?).build();
                built
                    .map(|settings| scenario.settings = settings)
                    .map_err(|cause| cause.to_string())
            },
            show: |scenario| $unit.show(&scenario.settings.$method()),
        }
    };
}

pub(super) const FIELDS: &[Field] = &[
    field!("ranks", network.ranks, Count(2..=MOST_RANKS)),
    field!("ranks per node", network.ranks_per_node, Count(1..=MOST_RANKS)),
    field!("nodes per rack", network.nodes_per_rack, Count(0..=MOST_RANKS)),
    field!("oversubscription", network.oversubscription, Factor(0.1..=100.0)),
    field!("rate", network.rate, Rate(1e6..=3.2e12)),
    field!("burst", network.burst, Size(0..=GIB)),
    field!("queue", network.queue, Size(1024..=GIB)),
    field!("adapter speed", network.adapter_speed, Factor(0.1..=100.0)),
    field!("adapter burst", network.adapter_burst, Size(0..=GIB)),
    field!("delay", network.delay, Time(Nanos(0)..=Nanos::millis(1000))),
    field!("fabric", network.recovery, FABRICS),
    field!("timeout", network.timeout, Time(Nanos::micros(10)..=MINUTE)),
    field!("target", network.target, TARGETS),
    field!("packet", network.packet, Size(256..=64 << 10)),
    field!("packet header", network.packet_header, Size(1..=1024)),
    field!("train", network.train, Count(1..=1024)),
    field!("operation header", network.operation_header, Size(0..=1024)),
    field!("operation time", network.operation_time, Time(Nanos(0)..=Nanos::millis(10))),
    field!("reaction", network.reaction, Time(Nanos(0)..=Nanos::millis(1000))),
    field!("post time", network.node.post_time, Time(Nanos(0)..=Nanos::millis(10))),
    field!("notice time", network.node.notice_time, Time(Nanos(0)..=Nanos::millis(10))),
    field!("copy time", network.node.copy_time, Time(Nanos(0)..=Nanos::micros(10))),
    field!("copy rate", network.node.copy_rate, CopyRate),
    field!("shared memory", network.node.sharing, SHARING),
    field!("node delay", network.node.delay, Time(Nanos(0)..=Nanos::millis(10))),
    field!("hot spots", network.hot.count, Count(0..=MOST_RANKS)),
    field!("hot place", network.hot.place, PLACES),
    field!("hot speed", network.hot.speed, Part(0.01..=1.0)),
    field!("hot dwell", network.hot.dwell, Spell),
    field!("cross ports", network.cross.ports, Count(0..=MOST_RANKS)),
    field!("cross load", network.cross.load, Part(0.01..=0.9)),
    field!("cross spell", network.cross.spell, Spell),
    field!("call", form, FORMS),
    field!("block", block, Size(1..=GIB)),
    field!("spread", spread, Part(0.0..=1.0)),
    field!("heavy ranks", heavy_ranks, Count(0..=MOST_RANKS)),
    field!("heavy factor", heavy_factor, Factor(1.0..=1000.0)),
    field!("late ranks", late_ranks, Count(0..=MOST_RANKS)),
    field!("lateness", lateness, Time(Nanos(0)..=MINUTE)),
    Field { name: "dead rank", assign: assign_dead_rank, show: show_dead_rank },
    field!("dies after", dies_after, Time(Nanos(0)..=MINUTE)),
    field!("warm up", warm_up, Count(0..=10_000)),
    field!("calls", calls, Count(1..=10_000)),
    field!("gap", gap, Time(Nanos(0)..=MINUTE)),
    field!("seed", seed, Count(0..=u64::MAX)),
    setting!("rtt threshold", rtt_threshold_percent, Percent(0..=10_000)),
    setting!("max skips", max_skips, Count(0..=1000)),
    setting!("percent bw", percent_bw, Percent(1..=10_000)),
    setting!("algorithm", algorithm, ALGORITHMS),
    setting!("preconnect", preconnect, Count(0..=MOST_RANKS)),
];

impl Field {
    pub(super) fn named(name: &str) -> Result<&'static Self, FieldError> {
        let wanted = plain(name);
        let likeness = |field: &Self| strsim::jaro_winkler(&wanted, &plain(field.name));
        FIELDS.iter().find(|field| plain(field.name) == wanted).ok_or_else(|| {
            let nearest = FIELDS.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            FieldError::Unknown { name: name.into(), nearest: nearest.map_or("", |it| it.name) }
        })
    }

    pub(super) fn assign(&self, scenario: &mut Scenario, text: &str) -> Result<(), FieldError> {
        // Word processors put spaces that do not break between a number and its unit.
        let spaced = text.split_whitespace().collect::<Vec<_>>().join(" ");
        (self.assign)(scenario, &spaced).map_err(|accepts| FieldError::Value {
            field: self.name,
            value: text.into(),
            accepts,
        })
    }
}

/// What no single field can tell.
pub(super) fn check(scenario: &Scenario) -> Result<(), FieldError> {
    let network = &scenario.network;
    let (ranks, nodes) = (network.ranks, network.nodes());
    check_form(scenario)?;
    let places = if network.hot.place == Place::Rack { network.racks() } else { nodes };
    if network.hot.count > 0 && places == 1 {
        return Err(if nodes == 1 { FieldError::OneNode(ranks) } else { FieldError::OneRack });
    }
    for (field, value, most) in [
        ("hot spots", network.hot.count, places),
        ("cross ports", network.cross.ports, nodes),
        ("heavy ranks", scenario.heavy_ranks, ranks),
        ("late ranks", scenario.late_ranks, ranks),
    ] {
        if value > most {
            return Err(FieldError::TooMany { field, value, most });
        }
    }
    let frames = ranks * ranks * scenario.block / (network.packet * network.train);
    match scenario.dead_rank {
        Some(rank) if rank >= ranks => Err(FieldError::NoSuchRank { rank, last: ranks - 1 }),
        _ if scenario.memory_per_rank() > MOST_MEMORY_PER_RANK => Err(FieldError::TooMuchMemory),
        _ if frames > MOST_FRAMES => Err(FieldError::TooManyPackets),
        _ => Ok(()),
    }
}

fn check_form(scenario: &Scenario) -> Result<(), FieldError> {
    let (network, algorithm) = (&scenario.network, scenario.settings.algorithm());
    match scenario.form {
        Form::Listed if matches!(algorithm, Algorithm::Bruck | Algorithm::Node) => {
            Err(FieldError::NotPlain(ALGORITHMS.show(&algorithm)))
        }
        Form::Even if scenario.spread > 0.0 => Err(FieldError::Uneven("spread")),
        Form::Even if scenario.heavy_ranks > 0 => Err(FieldError::Uneven("heavy ranks")),
        Form::Even if network.ranks_per_node > 1 && network.node.sharing == Sharing::None => {
            Err(FieldError::NoSharedMemory)
        }
        _ => Ok(()),
    }
}

/// Every field, as `--show` spells it.
pub(super) fn as_json(scenario: &Scenario) -> Map<String, Value> {
    FIELDS.iter().map(|field| (field.name.into(), (field.show)(scenario).into())).collect()
}

fn read<T>(unit: &impl Unit<T>, text: &str) -> Result<T, String> {
    unit.read(text).ok_or_else(|| unit.accepts())
}

fn assign_dead_rank(scenario: &mut Scenario, text: &str) -> Result<(), String> {
    scenario.dead_rank = match plain(text).as_str() {
        "none" | "no" | "off" => None,
        _ => Some(read(&Count(0..=MOST_RANKS - 1), text).map_err(|ranks| ranks + ", or none")?),
    };
    Ok(())
}

fn show_dead_rank(scenario: &Scenario) -> String {
    scenario.dead_rank.map_or("none".into(), |rank| rank.to_string())
}

struct CopyRate;

impl CopyRate {
    const RATE: Rate = Rate(1e6..=1e13);
}

impl Unit<f64> for CopyRate {
    fn accepts(&self) -> String {
        format!("unlimited, or {}", Self::RATE.accepts())
    }

    fn read(&self, text: &str) -> Option<f64> {
        if plain(text) == "unlimited" { Some(f64::INFINITY) } else { Self::RATE.read(text) }
    }

    fn show(&self, value: &f64) -> String {
        if value.is_infinite() { "unlimited".into() } else { Self::RATE.show(value) }
    }
}

/// How long something lasts before it changes. Each change is an event, so it cannot be tiny.
struct Spell;

impl Spell {
    const TIME: Time = Time(Nanos::micros(10)..=MINUTE);
}

impl Unit<Nanos> for Spell {
    fn accepts(&self) -> String {
        format!("forever, or {}", Self::TIME.accepts())
    }

    fn read(&self, text: &str) -> Option<Nanos> {
        if plain(text) == "forever" { Some(Nanos(0)) } else { Self::TIME.read(text) }
    }

    fn show(&self, value: &Nanos) -> String {
        if value.0 == 0 { "forever".into() } else { Self::TIME.show(value) }
    }
}
