//! RDMA ports and their GIDs, locked memory, and GPUs.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use sidestep_gpu::{Device, Error, Share, ShareOptions};
use sidestep_transport::verbs::inventory::{self, Inventory, Port};

use super::Finding;
use crate::search;

/// Below this, large buffers cannot be registered, and are copied through staging.
const AMPLE_MEMLOCK: u64 = 1 << 30;

pub(super) fn rdma() -> Vec<Finding> {
    let in_kernel: Vec<_> = search::file_names(Path::new("/sys/class/infiniband")).collect();
    judge_rdma(&inventory::take(), &in_kernel, getrlimit(Resource::Memlock).current)
}

fn judge_rdma(found: &Inventory, in_kernel: &[String], memlock: Option<u64>) -> Vec<Finding> {
    const FIX: &str = "install rdma-core's provider for it, and give a container /dev/infiniband";
    if found.ports.is_empty() && in_kernel.is_empty() {
        return ["ports", "gids", "memlock"]
            .map(|check| Finding::skipped(check, "there is no RDMA device"))
            .into();
    }
    let mut findings =
        Vec::from_iter(found.obstacles.iter().map(|text| Finding::warning("ports", text, FIX)));
    let is_hidden = |name: &&String| found.ports.iter().all(|port| port.device != **name);
    for name in in_kernel.iter().filter(is_hidden).filter(|_| found.obstacles.is_empty()) {
        let detail = format!("the kernel has {name}, but libibverbs does not list it");
        findings.push(Finding::warning("ports", detail, FIX));
    }
    findings.extend(found.ports.iter().flat_map(judge_port));
    findings.push(match memlock {
        None => Finding::ok("memlock", "unlimited"),
        Some(bytes) if bytes >= AMPLE_MEMLOCK => {
            Finding::ok("memlock", format!("{} MiB", bytes >> 20))
        }
        Some(bytes) => Finding::warning(
            "memlock",
            format!("only {} KiB may be locked, so larger buffers will be copied", bytes >> 10),
            "run `ulimit -l unlimited`, raise memlock in /etc/security/limits.conf, or give a \
             container --ulimit memlock=-1. A batch daemon passes its own limit on",
        ),
    });
    findings
}

fn judge_port(port: &Port) -> Vec<Finding> {
    const FIX: &str = "use SIDESTEP_TRANSPORT=shm,ucx, or the host MPI";
    let name = format!("{} port {}", port.device, port.number);
    let gbps = port.megabits as f64 / 1e3;
    let active =
        Finding::ok("ports", format!("{name} is active: {}, {gbps} Gb/s", port.link_layer));
    match &port.gid {
        Err(objection) if port.state != "Active" => vec![Finding::warning("ports", objection, FIX)],
        Err(objection) => vec![active, Finding::warning("gids", objection, FIX)],
        Ok(gid) if gid.is_link_local => {
            let detail = format!("{name} has only the link-local {}", gid.description);
            vec![active, Finding::warning("gids", detail, "give its interface an IP address")]
        }
        Ok(gid) => vec![active, Finding::ok("gids", format!("{name} uses {}", gid.description))],
    }
}

pub(super) fn gpus() -> Vec<Finding> {
    const FIX: &str = "check that `nvidia-smi` works, and that the GPU is not in exclusive use";
    let none =
        |why: &str| ["cuda", "green_contexts"].map(|check| Finding::skipped(check, why)).into();
    let (count, device) = match Device::count().and_then(|count| Ok((count, Device::open(0)?))) {
        Ok(found) => found,
        Err(Error::NoDriver) => return none("there is no CUDA driver"),
        Err(Error::NoDevice { .. }) => return none("CUDA sees no GPU"),
        Err(error) => return vec![Finding::warning("cuda", error, FIX)],
    };
    let name = device.name().unwrap_or_default();
    let detail = format!("GPU 0 of {count} is an {name} with {} SMs", device.sm_count());
    let share = Share::new(&device, ShareOptions { strict: true, ..ShareOptions::default() });
    let green = match share.and_then(|share| share.communication(1)) {
        Ok(smallest) => Finding::ok(
            "green_contexts",
            format!("made a partition of {} SMs", smallest.sm_count()),
        ),
        Err(error) => {
            Finding::warning("green_contexts", error, "update the NVIDIA driver to 555 or later")
        }
    };
    vec![Finding::ok("cuda", detail), green]
}

#[test]
fn each_rdma_fault_gets_a_warning_with_its_own_fix() {
    let gid = inventory::Gid { index: 1, description: "GID 1".into(), is_link_local: true };
    let port = |device: &str, state, gid| Port {
        device: device.into(),
        sysfs: "".into(),
        number: 1,
        state,
        megabits: 100_000,
        link_layer: "Ethernet",
        guid: None,
        lid: 0,
        gid,
    };
    let ports = vec![
        port("a", "Down", Err("a is down; check its cable".into())),
        port("b", "Active", Ok(gid)),
    ];
    let in_kernel = ["a", "b", "c"].map(String::from);
    let findings =
        judge_rdma(&Inventory { ports, obstacles: Vec::new() }, &in_kernel, Some(64 << 10));
    let fixes = findings.iter().filter_map(|found| Some((found.check, &found.fix.as_ref()?[..15])));
    assert_eq!(
        Vec::from_iter(fixes),
        [
            ("ports", "install rdma-co"),
            ("ports", "check its cable"),
            ("gids", "give its interf"),
            ("memlock", "run `ulimit -l "),
        ]
    );
}
