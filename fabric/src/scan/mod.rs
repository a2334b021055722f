//! Reads the real machine.

mod gpus;

use std::ffi::c_int;
use std::fs;
use std::path::Path;

use sidestep_transport::verbs::inventory;

use crate::Report;
use crate::names::Here;
use crate::report::{Port, Source, now};

/// `ARPHRD_INFINIBAND`, the type of an IPoIB interface.
const IPOIB: &str = "32";

pub struct Scan {
    pub report: Report,
    /// What is absent or does not work, for people.
    pub notes: Vec<String>,
}

/// Scans this machine, whose report calls it `node_id`.
pub fn scan(node_id: &str) -> Scan {
    let mut scan = rdma_only(node_id);
    let Scan { report, notes } = &mut scan;
    let gpus = gpus::find(notes);
    for (gpu, device) in gpus.devices.iter().enumerate() {
        let node = device.as_deref().and_then(numa_node);
        report.numa_map.extend(node.map(|node| (format!("gpu{gpu}"), node)));
    }
    (report.gpu_count, report.gpu_gpu_topo_matrix) = (gpus.devices.len(), gpus.matrix);
    let Here { host, slurm } = Here::find();
    (report.host_name, report.slurm_name) = (Some(host).filter(|host| !host.is_empty()), slurm);
    report.eth_ifaces = interfaces();
    report.nccl_version = nccl_version();
    notes.extend(report.nccl_version.is_none().then(|| "no NCCL on the library path".into()));
    Scan { report: scan.report.sealed(), ..scan }
}

/// The quick part of a scan.
pub(crate) fn rdma_only(node_id: &str) -> Scan {
    let inventory::Inventory { ports, obstacles: mut notes } = inventory::take();
    notes.extend(ports.iter().filter_map(|port| port.gid.clone().err()));
    notes.extend(ports.is_empty().then(|| "no RDMA device".into()));
    let mut report = Report {
        node_id: node_id.into(),
        collected_at: now(),
        source: Source::Scan,
        ..Report::default()
    };
    for port in ports {
        let numa_node = numa_node(&port.sysfs.join("device"));
        report.numa_map.extend(numa_node.map(|node| (port.device.clone(), node)));
        report.ib_devices.push(Port {
            gid_index: port.gid.ok().map(|gid| gid.index),
            guid: port.guid.map(|guid| format!("{guid:#018x}")),
            lid: (port.link_layer == "InfiniBand").then_some(port.lid.into()),
            link_layer: Some(port.link_layer.into()),
            name: port.device,
            port: port.number,
            rate_gbps: port.megabits as f64 / 1e3,
            state: port.state.into(),
        });
    }
    Scan { report, notes }
}

/// The kernel says -1 if the firmware does not tell, as is usual where there is only one node.
fn numa_node(device: &Path) -> Option<i32> {
    let told = fs::read_to_string(device.join("numa_node")).ok();
    let told = told.and_then(|text| text.trim().parse().ok()).filter(|node| *node >= 0);
    told.or_else(|| fs::read_to_string("/sys/devices/system/node/online").ok()?.trim().parse().ok())
}

/// From `/proc`, which unlike `/sys` follows this process's network namespace.
fn interfaces() -> Vec<String> {
    let table = fs::read_to_string("/proc/self/net/dev").unwrap_or_default();
    let is_ethernet = |name: &&str| {
        let kind = fs::read_to_string(format!("/sys/class/net/{name}/type"));
        !kind.is_ok_and(|kind| kind.trim() == IPOIB)
    };
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    let mut names: Vec<_> = names.filter(is_ethernet).map(String::from).collect();
    names.sort();
    names
}

fn nccl_version() -> Option<String> {
    let mut code = 0;
    // SAFETY: NCCL's initialisers and `ncclGetVersion`, whose signature this is, need no GPU. The
    // library stays loaded, as the CUDA runtime inside it registers work for the process's exit.
    let status = unsafe {
        let file = sidestep_util::search::library("libnccl.so.2");
        let library = Box::leak(Box::new(libloading::Library::new(file).ok()?));
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"ncclGetVersion").ok()?(&mut code)
    };
    (status == 0).then(|| spell_nccl_version(code))
}

/// The minor version has had two digits since 2.9.
fn spell_nccl_version(code: c_int) -> String {
    let major = if code < 10_000 { 1000 } else { 10_000 };
    format!("{}.{}.{}", code / major, code % major / 100, code % 100)
}

#[test]
fn both_numberings_of_nccl_are_read() {
    assert_eq!([2804, 20906, 22105].map(spell_nccl_version), ["2.8.4", "2.9.6", "2.21.5"]);
}
