//! Reads what torchrun and Slurm's `srun` tell a rank.

use std::ffi::OsString;
use std::ops::Range;
use std::process::Command;

use sidestep_util::address::host_and_port;
use sidestep_util::text::unquoted;
use sidestep_util::units::whole_number;

use super::wire::MOST_RANKS;
use crate::{Error, Result};

/// Below Linux's ports for outgoing connections, and torchrun's defaults of 29400 and 29500. As
/// the start is no multiple of the length, no `MASTER_PORT` leads to itself.
const PORTS: Range<u64> = 20_000..29_000;

/// Keeps the first steps of Slurm jobs with neighbouring numbers on different ports.
const PORTS_PER_JOB: u64 = 31;

/// What a launcher that runs within a Slurm step sets: by hand, Open MPI's, and MPICH's Hydra.
const INNER_PLACES: [[&str; 2]; 3] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
];

/// A rank's place in its job, and as much as the launcher says of where rank 0 is.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    pub host: Option<String>,
    pub port: Option<u16>,
    pub job: String,
}

impl Placement {
    pub(super) fn new(rank: usize, size: usize) -> std::result::Result<Self, String> {
        if !(1..=MOST_RANKS).contains(&size) {
            return Err(format!("a rendezvous has 1 to {MOST_RANKS} ranks, not {size}"));
        } else if rank >= size {
            return Err(format!("ranks count from 0, so there is no rank {rank} among {size}"));
        }
        Ok(Self { rank, size, host: None, port: None, job: String::new() })
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Variables<F> {
    fn text(&self, name: &str) -> Option<String> {
        let value = unquoted(&self.0(name)?).to_string_lossy().into_owned();
        Some(value).filter(|value| !value.is_empty())
    }

    fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.text(name) else { return Ok(None) };
        let problem = || format!("{name}={value:?} is not valid: expected {expected}");
        parse(&value).map(Some).ok_or_else(|| Error::InvalidArgument(problem()))
    }

    fn number(&self, name: &str) -> Result<Option<u64>> {
        self.parsed(name, "a whole number", whole_number)
    }

    /// A rank and a size, if both are set.
    fn place(&self, rank_name: &str, size_name: &str) -> Result<Option<Placement>> {
        let (Some(rank), Some(size)) = (self.number(rank_name)?, self.number(size_name)?) else {
            return Ok(None);
        };
        Placement::new(rank as usize, size as usize).map(Some).map_err(|problem| {
            Error::InvalidArgument(format!("{rank_name}={rank}, {size_name}={size}: {problem}"))
        })
    }

    /// A task's children inherit its place. In a step of one task, each would be a team by itself.
    fn check_is_the_task(&self, task: &Placement) -> Result<()> {
        for (name, own) in INNER_PLACES.iter().flat_map(|it| it.iter().zip([task.rank, task.size]))
        {
            if let Some(other) = self.number(name)?.filter(|&other| other != own as u64) {
                return Err(Error::InvalidArgument(format!(
                    "{name}={other}, but Slurm says that this is task {} of {}; start each rank \
                     with srun, or set both RANK and WORLD_SIZE",
                    task.rank, task.size
                )));
            }
        }
        Ok(())
    }
}

/// torchrun's variables come first, since each `srun` task may be a torchrun with several ranks.
pub(super) fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Placement> {
    let variables = Variables(variable);
    let slurm_job = variables.number("SLURM_JOB_ID")?;
    let mut names = Vec::new();
    let mut found = if let Some(found) = variables.place("RANK", "WORLD_SIZE")? {
        let run = variables.text("TORCHELASTIC_RUN_ID").filter(|run| run != "none");
        let run = run.map(|run| format!("run {}", run.escape_debug()));
        names.extend(run.or(slurm_job.map(|job| format!("Slurm job {job}"))));
        found
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is the only process.
    } else if let Some(mut found) = variables.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")? {
        variables.check_is_the_task(&found)?;
        let (job, step) = (slurm_job.unwrap_or(0), variables.number("SLURM_STEP_ID")?.unwrap_or(0));
        names.push(format!("Slurm step {job}.{step}"));
        found.host = variables.parsed("SLURM_STEP_NODELIST", "a list of hosts", first_host)?;
        let own = variables.text("SLURMD_NODENAME");
        if own.is_some_and(|own| !is_host_name(&own)) && variables.text("MASTER_ADDR").is_none() {
            found.host = found.host.map(|node| node_address(&node).unwrap_or(node));
        }
        found.port = Some(port_for(job.wrapping_mul(PORTS_PER_JOB).wrapping_add(step)));
        found
    } else {
        let problem = match (variables.text("RANK"), variables.text("WORLD_SIZE")) {
            (Some(_), _) => "RANK is set, but WORLD_SIZE is not",
            (_, Some(_)) => "WORLD_SIZE is set, but RANK is not",
            _ => "RANK and WORLD_SIZE are not set",
        };
        return Err(Error::InvalidArgument(format!(
            "{problem}; start the program with torchrun or srun, or set both"
        )));
    };

    let host = variables.parsed("MASTER_ADDR", "a host, without a port", |text| {
        host_and_port(text).and_then(|(host, port)| port.is_none().then(|| host.to_owned()))
    })?;
    found.host = host.or(found.host);
    let port = |text: &str| whole_number::<u16>(text).filter(|&port| port != 0);
    if let Some(port) = variables.parsed("MASTER_PORT", "a port from 1 to 65535", port)? {
        names.push(format!("MASTER_PORT {port}"));
        found.port = Some(port_for(port.into()));
    }
    found.job = names.join(", ");
    Ok(found)
}

fn is_host_name(node: &str) -> bool {
    let host = sidestep_util::hostname();
    host == node || host.split('.').next() == Some(node)
}

/// Where Slurm's names are not the hosts', only Slurm knows a node's address.
fn node_address(node: &str) -> Option<String> {
    let options = ["--noheader", "--all", "--format=%o", &format!("--nodes={node}")];
    let sinfo = sidestep_util::search::program("sinfo".as_ref())?;
    let answer = Command::new(sinfo).args(options).output().ok()?.stdout;
    Some(String::from_utf8(answer).ok()?.split_whitespace().next()?.into())
}

fn port_for(number: u64) -> u16 {
    (PORTS.start + number % (PORTS.end - PORTS.start)) as u16
}

/// The first of a list such as `rack[2-3]node[07-12,15],login1`.
fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find([',', '[']).unwrap_or(list.len()));
        host.push_str(plain);
        let Some(rest) = rest.strip_prefix('[') else { break };
        let (ranges, rest) = rest.split_once(']')?;
        host.push_str(ranges.split([',', '-']).next().filter(|first| !first.is_empty())?);
        list = rest;
    }
    matches!(host_and_port(&host), Some((_, None))).then_some(host)
}
