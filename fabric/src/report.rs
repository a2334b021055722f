//! The FabricReport: what one node says that it has.

use std::collections::BTreeMap;

use chrono::{DateTime, NaiveDateTime, SubsecRound, Timelike, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::input::{self, FieldError, Fields, Parsed, filled, list, number, text, whole};
use crate::names::Names;
use crate::{Digest, Fault, topology};

/// Format 1, which is Hypercluster's, has no names but the id.
const FORMAT: u8 = 2;

/// One node's hardware. The fields are in sorted order, which its digest needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub(crate) collected_at: String,
    /// Covers what Hypercluster's digest cannot: the node's names, and each port's link layer and
    /// GID index.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) details_digest: Option<Digest>,
    pub(crate) eth_ifaces: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) format: Option<u8>,
    pub(crate) gpu_count: usize,
    pub(crate) gpu_gpu_topo_matrix: String,
    pub(crate) gpu_topo_sha256: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) host_name: Option<String>,
    pub(crate) ib_devices: Vec<Port>,
    pub(crate) ib_rate_gbps: Option<f64>,
    pub(crate) nccl_version: Option<String>,
    pub(crate) node_id: String,
    pub(crate) numa_map: BTreeMap<String, i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) report_digest: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) slurm_name: Option<String>,
    pub(crate) source: Source,
}

/// One port of an RDMA device. The fields are in sorted order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Port {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid_index: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lid: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_layer: Option<String>,
    pub name: String,
    pub port: u8,
    pub rate_gbps: f64,
    pub state: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    #[default]
    Sim,
    Scan,
    Inject,
    Manual,
}

impl Report {
    /// Fills in the rate, the format and every digest.
    pub(crate) fn sealed(mut self) -> Self {
        self.fill_in();
        self.gpu_topo_sha256 = self.topology_digest().hex();
        self.report_digest = Some(self.computed_digest());
        self.details_digest = self.computed_details();
        self
    }

    pub(crate) fn digest(&self) -> Digest {
        self.report_digest.unwrap_or_default()
    }

    pub(crate) fn names(&self) -> Names {
        let (host, slurm) = (self.host_name.clone(), self.slurm_name.clone());
        Names { id: self.node_id.clone(), host, slurm }
    }

    pub(crate) fn verify(&self) -> Result<(), Fault> {
        let fault = |code, field| {
            let node = &self.node_id;
            let reason =
                format!("the report of {node:?} does not match its {field}; scan it again");
            Err(Fault::new(code, reason))
        };
        if self.computed_digest() != self.digest() {
            fault("report_digest_mismatch", "report_digest")
        } else if self.computed_details() != self.details_digest {
            fault("report_digest_mismatch", "details_digest")
        } else if Digest::parse(&self.gpu_topo_sha256) != Some(self.topology_digest()) {
            fault("gpu_topo_mismatch", "gpu_topo_sha256")
        } else {
            Ok(())
        }
    }

    pub(crate) fn working_ports(&self) -> impl Iterator<Item = &Port> + Clone {
        self.ib_devices.iter().filter(|port| port.works())
    }

    pub(crate) fn has_ib(&self) -> bool {
        self.working_ports().next().is_some()
    }

    /// The rate of the fastest working port, or 0.
    pub(crate) fn working_rate(&self) -> f64 {
        self.working_ports().map(|port| port.rate_gbps).fold(0.0, f64::max)
    }

    pub(crate) fn gpus(&self) -> usize {
        match self.gpu_count {
            0 => topology::rows(&self.gpu_gpu_topo_matrix).count(),
            count => count,
        }
    }

    fn fill_in(&mut self) {
        self.format = (self.host_name.is_some() || self.slurm_name.is_some()).then_some(FORMAT);
        let highest = self.ib_devices.iter().map(|port| port.rate_gbps).reduce(f64::max);
        self.ib_rate_gbps = self.ib_rate_gbps.or(highest);
    }

    fn topology_digest(&self) -> Digest {
        match &*self.gpu_gpu_topo_matrix {
            "" => Digest::of_bytes(format!("empty-topo:{}:{}", self.node_id, self.gpu_count)),
            matrix => Digest::of_bytes(matrix),
        }
    }

    fn computed_digest(&self) -> Digest {
        let mut covered = Self { report_digest: None, details_digest: None, ..self.clone() };
        (covered.format, covered.host_name, covered.slurm_name) = (None, None, None);
        for port in &mut covered.ib_devices {
            (port.link_layer, port.gid_index) = (None, None);
        }
        Digest::of_sorted(&covered)
    }

    fn computed_details(&self) -> Option<Digest> {
        let details = self.ib_devices.iter().map(|port| (&port.link_layer, port.gid_index));
        let has_any = details.clone().any(|detail| detail != (&None, None));
        let mut covered = vec![json!(self.digest()), json!(Vec::from_iter(details))];
        covered.extend(self.format.map(|_| json!([self.host_name, self.slurm_name])));
        (has_any || self.format.is_some()).then(|| Digest::of_sorted(&covered))
    }

    pub(crate) fn parse(value: Value) -> Parsed<Self> {
        const SOURCES: &[Source] = &[Source::Sim, Source::Scan, Source::Inject, Source::Manual];
        let mut fields = Fields::of_format(FORMAT, value)?;
        let mut report = Self {
            node_id: fields.required("node_id", filled),
            format: None,
            collected_at: fields.required("collected_at", time),
            ib_devices: fields.or_default("ib_devices", list(Port::parse)),
            ib_rate_gbps: fields.optional("ib_rate_gbps", rate),
            gpu_gpu_topo_matrix: fields.or_default("gpu_gpu_topo_matrix", text),
            gpu_topo_sha256: fields.required("gpu_topo_sha256", filled),
            numa_map: fields.or_default("numa_map", input::map(whole(-1..=1 << 20))),
            nccl_version: fields.optional("nccl_version", text),
            eth_ifaces: fields.or_default("eth_ifaces", list(text)),
            gpu_count: fields.or_default("gpu_count", whole(0..=1 << 20)),
            source: fields.or_default("source", input::one_of(SOURCES)),
            report_digest: Some(fields.required("report_digest", input::digest)),
            details_digest: fields.optional("details_digest", input::digest),
            host_name: fields.optional("host_name", filled),
            slurm_name: fields.optional("slurm_name", filled),
        };
        report.fill_in();
        fields.finish(report)
    }
}

impl Port {
    /// Only an active port counts, and not one in which a scan found no GID to use.
    pub(crate) fn works(&self) -> bool {
        // As ibstat, the kernel and ibv_devinfo spell it.
        const ACTIVE: [&str; 4] = ["active", "4: active", "port_active", "port_active (4)"];
        let is_active = ACTIVE.iter().any(|name| self.state.trim().eq_ignore_ascii_case(name));
        is_active && self.rate_gbps > 0.0 && (self.link_layer.is_none() || self.gid_index.is_some())
    }

    fn parse(value: Value) -> Parsed<Self> {
        let mut fields = Fields::new(value)?;
        let port = Self {
            name: fields.required("name", device_name),
            port: fields.optional("port", whole(1..=255)).unwrap_or(1),
            rate_gbps: fields.required("rate_gbps", rate),
            state: fields.optional("state", text).unwrap_or_else(|| "Active".into()),
            guid: fields.optional("guid", text),
            lid: fields.optional("lid", whole(0..=u32::MAX.into())),
            link_layer: fields.optional("link_layer", text),
            gid_index: fields.optional("gid_index", whole(0..=255)),
        };
        fields.finish(port)
    }
}

fn rate(value: Value) -> Parsed<f64> {
    number(0.0..=1e18)(value)
}

/// It goes into `NCCL_IB_HCA`, where `,`, `:`, `^` and `=` have meanings.
fn device_name(value: Value) -> Parsed<String> {
    let name = filled(value)?;
    if name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
        return Ok(name);
    }
    Err(FieldError::expected("a device's name, such as mlx5_0", &name.into()))
}

pub(crate) fn now() -> String {
    canonical_time(Utc::now().trunc_subsecs(0))
}

/// UTC, with no fraction or with six digits.
fn canonical_time(time: DateTime<Utc>) -> String {
    let has_fraction = time.trunc_subsecs(6).nanosecond() != 0;
    let format = if has_fraction { "%Y-%m-%dT%H:%M:%S%.6fZ" } else { "%Y-%m-%dT%H:%M:%SZ" };
    time.format(format).to_string()
}

fn time(value: Value) -> Parsed<String> {
    let text = value.as_str().unwrap_or_default().trim().replacen(' ', "T", 1);
    let zoned = text.parse::<DateTime<Utc>>();
    let time = zoned.or_else(|_| text.parse::<NaiveDateTime>().map(|time| time.and_utc()));
    let expected = |_| FieldError::expected("a time such as 2026-07-01T00:00:00Z", &value);
    time.map(canonical_time).map_err(expected)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim;

    const VECTOR: &str = r#"{"collected_at":"2026-07-01T00:00:00Z","eth_ifaces":["eth0","lo"],"gpu_count":2,"gpu_gpu_topo_matrix":"GPU\tGPU0\tGPU1\nGPU0\tX\tNV12\nGPU1\tNV12\tX\n","gpu_topo_sha256":"fb4a3d3ce151d7386e2362024d1d298602615e786885388a3481d6b782167e13","ib_devices":[{"guid":"0x00000000sim","lid":100,"name":"mlx5_0","port":1,"rate_gbps":200.0,"state":"Active"}],"ib_rate_gbps":200.0,"nccl_version":"sim-2.21.5","node_id":"sim-node-0","numa_map":{"gpu0":0,"gpu1":1},"source":"sim"}"#;
    const VECTOR_DIGEST: &str =
        "sha256:bc0c085d576727586778bbfd2338ea44c5d9f1fef4ab9ed9b993019448701ecb";

    fn vector(edit: impl FnOnce(&mut Value)) -> Report {
        let mut value: Value = serde_json::from_str(VECTOR).unwrap();
        value["report_digest"] = VECTOR_DIGEST.into();
        edit(&mut value);
        Report::parse(value).unwrap()
    }

    fn fault_of(report: &Report) -> Option<&'static str> {
        report.verify().err().map(|fault| fault.code)
    }

    #[test]
    fn hyperclusters_vector_verifies_and_is_the_first_simulated_node() {
        assert_eq!(Digest::of_bytes(VECTOR).to_string(), VECTOR_DIGEST);
        assert_eq!(fault_of(&vector(|_| ())), None);
        assert_eq!(sim::node(0, 0, 2), vector(|_| ()));
    }

    #[test]
    fn other_spellings_of_the_same_report_verify() {
        for time in ["2026-07-01 00:00:00", "2026-07-01T02:00:00.000+02:00"] {
            let respelt = vector(|report| {
                report["collected_at"] = time.into();
                report["ib_rate_gbps"] = Value::Null;
                report["ib_devices"][0]["rate_gbps"] = 200.into();
            });
            assert_eq!(fault_of(&respelt), None);
        }
        assert_eq!(time("2026-07-01T00:00:00.5Z".into()).unwrap(), "2026-07-01T00:00:00.500000Z");
    }

    #[test]
    fn every_change_breaks_a_digest() {
        let faster = vector(|report| report["ib_devices"][0]["rate_gbps"] = 400.into());
        assert_eq!(fault_of(&faster), Some("report_digest_mismatch"));

        let detailed = vector(|report| report["ib_devices"][0]["gid_index"] = 3.into());
        assert_eq!(fault_of(&detailed), Some("report_digest_mismatch"));
        let mut detailed = detailed.sealed();
        assert_eq!((fault_of(&detailed), detailed.digest()), (None, Digest::of_bytes(VECTOR)));
        detailed.ib_devices[0].gid_index = Some(1);
        assert_eq!(fault_of(&detailed), Some("report_digest_mismatch"));

        let mut named = vector(|report| report["slurm_name"] = "n1".into());
        assert_eq!(fault_of(&named), Some("report_digest_mismatch"));
        named = named.sealed();
        assert_eq!((fault_of(&named), named.digest()), (None, Digest::of_bytes(VECTOR)));
        named.host_name = Some("other".into());
        assert_eq!(fault_of(&named), Some("report_digest_mismatch"));

        let mut rewired = vector(|report| report["gpu_gpu_topo_matrix"] = "other".into());
        rewired.report_digest = Some(rewired.computed_digest());
        assert_eq!(fault_of(&rewired), Some("gpu_topo_mismatch"));
    }

    #[test]
    fn only_an_active_port_works() {
        let port = |state: &str| Port { state: state.into(), rate_gbps: 1.0, ..Port::default() };
        for state in ["Active", " ACTIVE ", "4: ACTIVE", "PORT_ACTIVE (4)"] {
            assert!(port(state).works(), "{state}");
        }
        for state in ["INIT", "1: DOWN", "Armed", "inactive", "5: ACTIVE_DEFER", "LinkUp", ""] {
            assert!(!port(state).works(), "{state}");
        }
        assert!(!Port { rate_gbps: 0.0, ..port("Active") }.works());
        assert!(!Port { link_layer: Some("Ethernet".into()), ..port("Active") }.works());
    }
}
