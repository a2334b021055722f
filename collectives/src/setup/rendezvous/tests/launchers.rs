//! What the environment is taken to mean. Nothing here opens a socket.

use std::time::Duration;

use super::super::{Config, Rendezvous, launcher};
use crate::{Result, Secret, Settings};

const TORCHRUN: &str = "RANK=2;WORLD_SIZE=8;MASTER_ADDR=node1;MASTER_PORT=29500";
const SRUN: &str = "SLURM_PROCID=3;SLURM_STEP_NUM_TASKS=4;SLURM_NTASKS=64;SLURM_JOB_ID=100;\
                    SLURM_STEP_ID=2;SLURM_STEP_NODELIST=gpu[07-09,12]";

/// A later assignment replaces an earlier one.
fn read(assignments: &str) -> Result<Rendezvous> {
    let pairs = || assignments.rsplit(';').filter_map(|pair| pair.split_once('='));
    launcher::read(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
        .map(Rendezvous::at)
}

fn config(assignments: &str) -> Result<Config> {
    read(assignments)?.secret("hush").config(&Settings::default())
}

fn summary(Config { address, identity, .. }: Config) -> String {
    format!("{} of {} at {address} in {}", identity.rank, identity.size, identity.job)
}

#[test]
fn each_launcher_is_understood() {
    for (assignments, expected) in [
        (TORCHRUN.into(), "2 of 8 at node1:22500 in MASTER_PORT 29500"),
        (
            format!("{TORCHRUN};RANK= 2\r;MASTER_ADDR=\"::1\";TORCHELASTIC_RUN_ID=none"),
            "2 of 8 at [::1]:22500 in MASTER_PORT 29500",
        ),
        (
            format!("{SRUN};{TORCHRUN};TORCHELASTIC_RUN_ID=a\tb"),
            r"2 of 8 at node1:22500 in run a\tb, MASTER_PORT 29500",
        ),
        (format!("{SRUN};{TORCHRUN}"), "2 of 8 at node1:22500 in Slurm job 100, MASTER_PORT 29500"),
        (SRUN.into(), "3 of 4 at gpu07:23102 in Slurm step 100.2"),
        (
            format!("{SRUN};{TORCHRUN};RANK=;WORLD_SIZE=4;PMI_RANK=3;PMI_SIZE=4"),
            "3 of 4 at node1:22500 in Slurm step 100.2, MASTER_PORT 29500",
        ),
    ] {
        assert_eq!(summary(config(&assignments).unwrap()), expected);
    }
}

#[test]
fn rank_0_is_on_the_first_node_of_the_step() {
    for (list, first) in [
        ("a", "a"),
        ("a-1,b[1-2]", "a-1"),
        ("n[5,7-9],m1", "n5"),
        ("rack[2-3]n[001-128]-ib", "rack2n001-ib"),
    ] {
        let found = config(&format!("{SRUN};SLURM_STEP_NODELIST={list}")).unwrap();
        assert_eq!(found.address.host, first);
    }
}

#[test]
fn no_master_port_leads_to_itself() {
    for port in 1..=u16::MAX {
        let chosen =
            read(&format!("RANK=0;WORLD_SIZE=2;MASTER_PORT={port}")).unwrap().place.port.unwrap();
        assert!(chosen != port && (20_000..29_000).contains(&chosen));
    }
}

#[test]
fn what_is_missing_or_bad_is_named() {
    for (assignments, expected) in [
        (String::new(), "RANK and WORLD_SIZE are not set"),
        ("SLURM_PROCID=0;SLURM_NTASKS=4".into(), "start the program with torchrun or srun"),
        ("RANK=0".into(), "WORLD_SIZE is not"),
        ("WORLD_SIZE=2".into(), "RANK is not"),
        (format!("{TORCHRUN};RANK=-1"), "RANK=\"-1\" is not valid"),
        (format!("{TORCHRUN};RANK=8"), "RANK=8, WORLD_SIZE=8: ranks count from 0"),
        (format!("{TORCHRUN};WORLD_SIZE=0"), "1 to 4096 ranks, not 0"),
        (format!("{TORCHRUN};WORLD_SIZE=4097"), "1 to 4096 ranks, not 4097"),
        (format!("{TORCHRUN};MASTER_ADDR="), "MASTER_ADDR is not set"),
        (format!("{TORCHRUN};MASTER_ADDR=a:1"), "expected a host, without a port"),
        (format!("{TORCHRUN};MASTER_PORT="), "MASTER_PORT is not set"),
        (format!("{TORCHRUN};MASTER_PORT=70000"), "expected a port from 1 to 65535"),
        (format!("{SRUN};SLURM_STEP_NODELIST=n[1-"), "expected a list of hosts"),
        (format!("{TORCHRUN};TORCHELASTIC_RUN_ID={}", "x".repeat(2000)), "up to 1024 bytes"),
    ] {
        let error = config(&assignments).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_children_of_one_slurm_task_do_not_each_form_a_team_of_one() {
    let task = format!("{SRUN};SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=1");
    for inner in ["RANK=2", "WORLD_SIZE=4", "OMPI_COMM_WORLD_SIZE=4", "PMI_SIZE=4", "PMI_RANK=1"] {
        let error = read(&format!("{task};{inner}")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{inner}, but Slurm says")), "{error}");
    }
    assert_eq!(read(&format!("{task};PMI_SIZE=4;RANK=2;WORLD_SIZE=4")).unwrap().size(), 4);
}

#[test]
fn settings_replace_the_launchers_choices_and_not_the_programs() {
    let with = |address: &str| {
        let settings = Settings::builder().rendezvous(Some(address.into()));
        let settings = settings.rendezvous_job(Some("set".into()));
        settings.rendezvous_secret(Some(Secret::new("hush"))).build().unwrap()
    };
    let launched = |address| summary(read(TORCHRUN).unwrap().config(&with(address)).unwrap());
    assert_eq!(launched("ib0.node1"), "2 of 8 at ib0.node1:22500 in set");
    assert_eq!(launched("tcp://[fd00::1]:7"), "2 of 8 at [fd00::1]:7 in set");

    let given = Rendezvous::new("a:1", 0, 2).unwrap().job("given").secret("other");
    let given = given.timeout(Duration::MAX);
    let found = given.config(&with("b:2")).unwrap();
    assert_eq!(found.secret, Secret::new("other"));
    assert_eq!(summary(found), "0 of 2 at a:1 in given");

    let printed = format!("{given:?} {:?}", with("b"));
    assert!(printed.matches("Secret(..)").count() == 2 && !printed.contains("hush"), "{printed}");
    assert!(["a", "::1", "7", ""].iter().all(|address| Rendezvous::new(address, 0, 2).is_err()));
}
