//! The spec: what a job asks for.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sidestep_util::names::fold;

use crate::input::{self, FieldError, Fields, Parsed, list, number, one_of, switch, whole, word};
use crate::{Digest, InputError, Report};

const MOST_RANKS: i64 = 2_000_000;
const LARGEST_WHOLE: i64 = (1 << 53) - 1;
const YEAR: f64 = 366.0 * 24.0 * 3600.0;

/// Variables, by name.
pub(crate) type Variables = std::collections::BTreeMap<String, String>;

/// How ranks are put on nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Policy {
    /// On the fewest nodes.
    #[default]
    Pack,
    /// Evenly, on as many nodes as are allowed.
    Spread,
}

/// What must carry the job's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fabric {
    /// RDMA if every node has it, and otherwise Ethernet.
    #[default]
    Auto,
    /// RDMA: InfiniBand or RoCE.
    Ib,
    Eth,
    /// NVLink, within one node.
    NvlinkOnly,
}

/// How much is checked. Each level includes those below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    /// The program is the allowed one, and the bytes take the promised transport.
    L0,
    /// A fixed allreduce is about as fast as the reports claim.
    #[default]
    L1,
    /// Each two ranks agree on the data that passed between them.
    L2,
    /// A sample of the nodes is scanned again.
    L4,
}

impl Level {
    pub(crate) fn parse(value: Value) -> Parsed<Self> {
        if value.as_str().is_some_and(|name| fold(name) == "l3") {
            return Err(FieldError::new(
                "l3 needs a quote from TEE hardware, which Sidestep can neither get nor verify; \
                 choose l0, l1, l2 or l4",
            ));
        }
        one_of(&[Self::L0, Self::L1, Self::L2, Self::L4])(value)
    }
}

/// A job to plan, and perhaps to launch. `docs/fabric.md` describes each field.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) job_id: String,
    pub(crate) world_size: usize,
    pub(crate) nnodes: usize,
    pub(crate) nproc_per_node: usize,
    pub(crate) policy: Policy,
    pub(crate) fabric: Fabric,
    pub(crate) node_reports: Vec<Report>,
    /// The paths in `node_reports` that gave no report.
    pub(crate) absent_reports: Vec<PathBuf>,
    pub(crate) nodes: Option<Vec<String>>,
    pub(crate) needs_gpus: bool,
    pub(crate) strict_ib_rates: bool,
    pub(crate) allow_partial_nodes: bool,
    pub(crate) master_addr: Option<String>,
    pub(crate) master_port: Option<u16>,
    pub(crate) socket_ifname: Option<String>,
    pub(crate) backend: String,

    /// The program and its arguments, if the spec names them.
    pub entrypoint: Vec<String>,
    pub(crate) image_digest: Option<Digest>,
    pub(crate) env: Variables,
    pub(crate) timeout: Option<Duration>,
    pub(crate) honesty_level: Level,
    pub(crate) seed: Option<u64>,
    pub(crate) probe_bytes: usize,
    pub(crate) expected_gbps: Option<f64>,
    pub(crate) min_efficiency: f64,
    pub(crate) audit_nodes: Option<usize>,
}

impl Spec {
    /// Reads a spec, and the reports that it names.
    pub fn load(path: &Path) -> Result<Self, InputError> {
        let folder = path.parent().unwrap_or(path);
        Self::parse(input::read_value(path)?, folder).map_err(|cause| InputError::new(path, cause))
    }

    /// How long to wait for nodes. Without `timeout_s`, only the program has no limit.
    pub(crate) fn join_timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(300))
    }

    /// Paths of reports start from `folder`.
    pub(crate) fn parse(value: Value, folder: &Path) -> Parsed<Self> {
        let count = || whole(1..=MOST_RANKS);
        let mut fields = Fields::of_format(1, value)?;
        let mut reports = Reports { folder, found: Vec::new(), absent: Vec::new() };
        fields.optional("node_reports", |value| reports.add(value));
        let timeout = fields.optional("timeout_s", number(0.1..=YEAR));
        let spec = Self {
            job_id: fields.required("job_id", job_id),
            world_size: fields.required("world_size", count()),
            nnodes: fields.required("nnodes", count()),
            nproc_per_node: fields.required("nproc_per_node", count()),
            policy: fields.or_default("policy", one_of(&[Policy::Pack, Policy::Spread])),
            fabric: fields.or_default("fabric", fabric),
            node_reports: reports.found,
            absent_reports: reports.absent,
            nodes: fields.optional("nodes", list(word)),
            needs_gpus: fields.optional("needs_gpus", switch).unwrap_or(true),
            strict_ib_rates: fields.or_default("strict_ib_rates", switch),
            allow_partial_nodes: fields.optional("allow_partial_nodes", switch).unwrap_or(true),
            master_addr: fields.optional("master_addr", word),
            master_port: fields.optional("master_port", whole(1..=65_535)),
            socket_ifname: fields.optional("socket_ifname", word),
            backend: fields.optional("backend", word).unwrap_or_else(|| "nccl".into()),
            entrypoint: fields.or_default("entrypoint", list(input::text)),
            image_digest: fields.optional("image_digest", input::digest),
            env: fields.or_default("env", variables),
            timeout: timeout.map(Duration::from_secs_f64),
            honesty_level: fields.or_default("honesty_level", Level::parse),
            seed: fields.optional("seed", whole(0..=LARGEST_WHOLE)),
            probe_bytes: fields.optional("probe_bytes", whole(8..=1 << 30)).unwrap_or(64 << 20),
            expected_gbps: fields.optional("expected_gbps", number(0.001..=1e6)),
            min_efficiency: fields.optional("min_efficiency", number(0.0..=1.0)).unwrap_or(0.5),
            audit_nodes: fields.optional("audit_nodes", count()),
        };
        fields.finish(spec)
    }
}

fn job_id(value: Value) -> Parsed<String> {
    let id = word(value)?;
    // The digest covers a copy for each rank.
    if id.len() > 255 { Err(FieldError::new("it is longer than 255 bytes")) } else { Ok(id) }
}

fn fabric(value: Value) -> Parsed<Fabric> {
    let fabric = one_of(&[Fabric::Auto, Fabric::Ib, Fabric::Eth, Fabric::NvlinkOnly])(value);
    fabric.map_err(|error| FieldError::new(format!("invalid_fabric_mode: {error}")))
}

fn variables(value: Value) -> Parsed<Variables> {
    let variables = input::map(input::text)(value)?;
    let is_name = |name: &str| !name.is_empty() && !name.contains(['=', '\0', ' ']);
    match variables.keys().find(|name| !is_name(name)) {
        Some(name) => Err(FieldError::new("it cannot be the name of a variable").within(name)),
        None => Ok(variables),
    }
}

struct Reports<'a> {
    folder: &'a Path,
    found: Vec<Report>,
    absent: Vec<PathBuf>,
}

impl Reports<'_> {
    /// Takes a report, a path, or a list of those.
    fn add(&mut self, value: Value) -> Parsed<()> {
        match value {
            Value::Array(_) => list(|item| self.add(item))(value).map(drop),
            Value::String(_) => {
                let path = self.folder.join(word(value)?);
                self.load(path).map_err(FieldError::new)
            }
            report => Report::parse(report).map(|report| self.found.push(report)),
        }
    }

    /// Takes a file of reports, or a folder of such files.
    fn load(&mut self, path: PathBuf) -> Result<(), InputError> {
        let before = self.found.len();
        if path.is_dir() {
            let unreadable = |cause| InputError::new(&path, cause);
            let mut files = Vec::new();
            for entry in path.read_dir().map_err(unreadable)? {
                files.push(entry.map_err(unreadable)?.path());
            }
            files.sort();
            let is_report = |file: &PathBuf| {
                let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
                name.ends_with(".json") && !name.starts_with('.') && file.is_file()
            };
            files.into_iter().filter(is_report).try_for_each(|file| self.load(file))?;
        } else if path.exists() {
            for value in input::read_values(&path)? {
                let reports = match value {
                    // What `sidestep sim seed` prints.
                    mut inventory if inventory.get("node_reports").is_some() => {
                        let reports = inventory["node_reports"].take();
                        Fields::of_format(1, inventory).and_then(|_| list(Report::parse)(reports))
                    }
                    Value::Array(_) => list(Report::parse)(value),
                    report => Report::parse(report).map(|report| vec![report]),
                };
                self.found.extend(reports.map_err(|cause| InputError::new(&path, cause))?);
            }
        }
        if self.found.len() == before {
            self.absent.push(path);
        }
        Ok(())
    }
}
