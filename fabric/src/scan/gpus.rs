//! The GPUs and their links, as `nvidia-smi` tells them.
//!
//! Unlike CUDA it ignores `CUDA_VISIBLE_DEVICES`, and so describes the machine.

use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::topology;

/// It can hang on a faulty GPU.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Gpus {
    /// Each GPU's folder in sysfs.
    pub devices: Vec<Option<PathBuf>>,
    pub matrix: String,
}

pub(super) fn find(notes: &mut Vec<String>) -> Gpus {
    let addresses = match nvidia_smi(&["--query-gpu=pci.bus_id", "--format=csv,noheader"]) {
        Ok(text) => text,
        Err(cause) if cause.kind() == ErrorKind::NotFound => return through_cuda(notes),
        Err(cause) => {
            notes.push(format!("no GPU is counted, as nvidia-smi failed: {cause}"));
            return Gpus { devices: Vec::new(), matrix: String::new() };
        }
    };
    let lines = addresses.lines().filter(|line| !line.trim().is_empty());
    let devices: Vec<_> = lines.map(in_sysfs).collect();
    let matrix = nvidia_smi(&["topo", "-m"]).and_then(|text| {
        matrix(&text, devices.len()).ok_or_else(|| io::Error::other("it lacks a GPU's row"))
    });
    let matrix = matrix.unwrap_or_else(|cause| {
        notes.push(format!("the GPUs' links are unknown, as `nvidia-smi topo -m` failed: {cause}"));
        String::new()
    });
    Gpus { devices, matrix }
}

fn through_cuda(notes: &mut Vec<String>) -> Gpus {
    let count = sidestep_gpu::Device::count().unwrap_or(0);
    notes.push(match count {
        0 => "no GPU".into(),
        _ => "the GPUs' links are unknown, as nvidia-smi is not in PATH".into(),
    });
    Gpus { devices: vec![None; count], matrix: String::new() }
}

/// `nvidia-smi` writes `00000000:3B:00.0` for what sysfs calls `0000:3b:00.0`.
fn in_sysfs(address: &str) -> Option<PathBuf> {
    let (domain, rest) = address.trim().split_once(':')?;
    let name = format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase());
    Some(Path::new("/sys/bus/pci/devices").join(name))
}

/// Only the links between GPUs: the legend and the adapters would count in a node's NVLink score.
fn matrix(output: &str, gpus: usize) -> Option<String> {
    let rows: Vec<Vec<_>> = topology::rows(output).map(Iterator::collect).collect();
    let is_whole = rows.len() == gpus && rows.iter().all(|row| row.len() >= gpus);
    is_whole.then(|| topology::write(gpus, |from, to| rows[from][to]))
}

fn nvidia_smi(arguments: &[&str]) -> io::Result<String> {
    let program = sidestep_util::search::program("nvidia-smi".as_ref());
    let mut command = Command::new(program.ok_or(io::ErrorKind::NotFound)?);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn()?;
    let mut pipe = child.stdout.take().expect("it is piped");
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut text = String::new();
        let _ = sender.send(pipe.read_to_string(&mut text).map(|_| text));
    });
    let Ok(text) = receiver.recv_timeout(TIMEOUT) else {
        // One that is stuck in the driver cannot be waited for.
        child.kill()?;
        return Err(io::Error::other(format!("it gave no answer in {TIMEOUT:?}")));
    };
    let (status, text) = (child.wait()?, text?);
    let complaint =
        || io::Error::other(format!("{} ({status})", text.lines().next().unwrap_or("")));
    if status.success() { Ok(text) } else { Err(complaint()) }
}

#[test]
fn the_matrix_keeps_only_the_links_between_gpus() {
    let output = "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n\
        GPU0\t X \tNV4\tSYS\tPIX\t0-31\t0\t\tN/A\n\
        GPU1\tNV4\t X \tSYS\tPIX\t0-31\t0\t\tN/A\n\
        GPU2\tSYS\tSYS\t X \tSYS\t32-63\t1\t\tN/A\n\
        NIC0\tPIX\tPIX\tSYS\t X \n\nLegend:\n\n  X    = Self\n  NV#  = NVLinks\n";
    let kept = matrix(output, 3).unwrap();
    assert_eq!(
        kept,
        "GPU\tGPU0\tGPU1\tGPU2\nGPU0\tX\tNV4\tSYS\nGPU1\tNV4\tX\tSYS\nGPU2\tSYS\tSYS\tX\n"
    );
    assert_eq!(
        [1, 2, 3, 4].map(|gpus| topology::is_nvlinked(&kept, gpus)),
        [true, true, false, false]
    );
    assert_eq!(matrix(output, 4), None);
}
