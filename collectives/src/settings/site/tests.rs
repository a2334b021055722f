use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use sidestep_transport::verbs::{PortList, Wish};

use super::*;
use crate::Settings;

fn read_in(etc: &Path, variables: &[(&str, &str)]) -> Environment {
    let mut found = Environment::from_variables(variables.iter().copied());
    found.inherit(&Variables::read(variables, etc));
    assert_eq!(found.errors, []);
    found
}

fn read(line: &str) -> Environment {
    let variables = Vec::from_iter(line.split(' ').filter_map(|word| word.split_once('=')));
    read_in("/dev/null".as_ref(), &variables)
}

fn value(found: &Environment, stem: &str) -> String {
    let setting = Setting::named(&format!("SIDESTEP_{stem}")).unwrap();
    setting.value(&found.settings).unwrap_or_default()
}

fn wishes(line: &str) -> Vec<Wish> {
    read(line).settings.site.preferences.into_iter().map(|it| it.wish).collect()
}

#[test]
fn numbers_come_from_us_then_ucx_then_nccl_each_in_its_own_spelling() {
    for (line, stem, expected) in [
        ("NCCL_IB_TC=1 UCX_IB_TRAFFIC_CLASS=2 SIDESTEP_TRAFFIC_CLASS=0", "TRAFFIC_CLASS", "0"),
        ("NCCL_IB_TC=1 UCX_IB_TRAFFIC_CLASS=2", "TRAFFIC_CLASS", "2"),
        ("UCX_RC_MLX5_TRAFFIC_CLASS=3 UCX_IB_TRAFFIC_CLASS=2", "TRAFFIC_CLASS", "3"),
        ("NCCL_IB_TC=0x6a UCX_IB_TRAFFIC_CLASS=Auto", "TRAFFIC_CLASS", "106"),
        ("NCCL_IB_TC=-1 UCX_IB_TRAFFIC_CLASS=", "TRAFFIC_CLASS", ""),
        ("NCCL_IB_SL=010", "SERVICE_LEVEL", "8"),
        ("UCX_IB_SL=010", "SERVICE_LEVEL", "10"),
        ("UCX_RC_TIMEOUT=1.0s NCCL_IB_TIMEOUT=22", "ACK_TIMEOUT", "18"),
        ("UCX_RC_TIMEOUT=5000ms", "ACK_TIMEOUT", "20"),
        ("UCX_RC_VERBS_TIMEOUT=1m", "ACK_TIMEOUT", "24"),
        ("UCX_RC_TIMEOUT=0", "ACK_TIMEOUT", "1"),
        ("NCCL_IB_TIMEOUT=22", "ACK_TIMEOUT", "22"),
        ("NCCL_IB_RETRY_CNT=13", "RETRY_COUNT", "7"),
        ("UCX_RC_RETRY_COUNT=inf", "RETRY_COUNT", "7"),
        ("UCX_RC_RETRY_COUNT=3", "RETRY_COUNT", "3"),
    ] {
        let found = read(line);
        assert_eq!(value(&found, stem), expected, "{line}");
        assert!(found.settings.site.ignored.is_empty(), "{line}");
    }
}

#[test]
fn a_value_that_cannot_be_used_is_named_and_the_next_is_taken() {
    let found = read("UCX_IB_SL=16 NCCL_IB_SL=3 NCCL_IB_TIMEOUT=0 UCX_IB_PKEY=7 NCCL_IB_TC=high");
    let values = ["SERVICE_LEVEL", "ACK_TIMEOUT", "TRAFFIC_CLASS"].map(|stem| value(&found, stem));
    assert_eq!(values, ["3", "18", ""]);
    assert_eq!(found.inherited, [("SIDESTEP_SERVICE_LEVEL", "NCCL_IB_SL=3".into())]);
    assert_eq!(
        found.ignored(),
        [
            "SIDESTEP_PKEY does not follow UCX_IB_PKEY=7: expected auto, or a key such as 0x7fff",
            "SIDESTEP_SERVICE_LEVEL does not follow UCX_IB_SL=16: it amounts to 16, and must be a \
             whole number from 0 to 15",
            "SIDESTEP_TRAFFIC_CLASS does not follow NCCL_IB_TC=high: expected a number",
            "SIDESTEP_ACK_TIMEOUT does not follow NCCL_IB_TIMEOUT=0: it amounts to 0, and must be a \
             whole number from 1 to 31",
        ]
    );
}

#[test]
fn ucx_names_a_partition_by_its_key_and_nccl_by_its_place() {
    let expected = [Wish::GidIndex(3), Wish::Partition(0x12), Wish::PartitionIndex(1)];
    assert_eq!(wishes("UCX_IB_PKEY=0X12 NCCL_IB_PKEY=1 NCCL_IB_GID_INDEX=3"), expected);
    assert_eq!(wishes("UCX_IB_PKEY=auto UCX_IB_GID_INDEX=auto NCCL_IB_GID_INDEX=-1"), []);
    assert_eq!(wishes("SIDESTEP_GID_INDEX=1 UCX_IB_GID_INDEX=3"), []);
}

#[test]
fn lists_of_devices_are_read_as_their_libraries_read_them() {
    let list = |entries: &[(&str, Option<u8>)]| PortList {
        entries: entries.iter().map(|&(name, port)| (name.into(), port)).collect(),
        ..PortList::default()
    };
    let two = list(&[("a0", Some(1)), ("a1", None)]);
    for (line, expected) in [
        ("UCX_NET_DEVICES=a0:1,a1,", two.clone()),
        ("UCX_NET_DEVICES=^a0:1,a1", PortList { excludes: true, ..two.clone() }),
        ("UCX_NET_DEVICES=a[9-10]:2", list(&[("a9", Some(2)), ("a10", Some(2))])),
        ("UCX_NET_DEVICES=lo", PortList { may_be_interfaces: true, ..list(&[("lo", None)]) }),
        ("NCCL_IB_HCA=a0:1,a1", PortList { are_prefixes: true, ..two.clone() }),
        ("NCCL_IB_HCA==a0:1:0:0,a1::0:1", two.clone()),
        ("NCCL_IB_HCA=^=a0:1,a1 UCX_NET_DEVICES=all", PortList { excludes: true, ..two }),
    ] {
        assert_eq!(wishes(line), [Wish::Ports(expected)], "{line}");
    }
}

#[test]
fn files_count_after_the_environment_and_the_users_before_the_systems() {
    let root = tempfile::tempdir().unwrap();
    let (root, home) = (root.path(), root.path().to_str().unwrap());
    fs::create_dir(root.join("ucx")).unwrap();
    let system = "UCX_IB_SL=1\nUCX_RC_RETRY_COUNT=1\nUCX_RC_RETRY_COUNT = 2 ; last\n\
                  [Grace]\nCPU model=Grace\nUCX_RC_TIMEOUT=1m\n[all]\nUCX_IB_GID_INDEX=5\n";
    for (file, text) in [
        ("ucx/ucx.conf", system),
        ("ucx.conf", "\u{feff}UCX_IB_SL=2\r\n"),
        ("nccl.conf", "#NCCL_IB_TIMEOUT=1\nNCCL_IB_TIMEOUT=22 # long\nNCCL_IB_TC=1\n"),
        (".nccl.conf", "NCCL_IB_TC=2\nNCCL_IB_TC=3"),
    ] {
        fs::write(root.join(file), text).unwrap();
    }
    let values = |variables: &[_]| {
        let found = read_in(root, variables);
        assert_eq!(found.settings.site.preferences[0].wish, Wish::GidIndex(5));
        ["SERVICE_LEVEL", "RETRY_COUNT", "ACK_TIMEOUT", "TRAFFIC_CLASS"].map(|it| value(&found, it))
    };
    assert_eq!(values(&[]), ["1", "2", "22", "1"]);
    assert_eq!(values(&[("HOME", home)]), ["2", "2", "22", "2"]);
    let variables = [("HOME", home), ("UCX_IB_SL", "3"), ("NCCL_CONF_FILE", "/dev/null")];
    assert_eq!(values(&variables), ["3", "2", "22", "1"]);
    let source = format!("NCCL_IB_TC=1 in {:?}", root.join("nccl.conf"));
    assert_eq!(read_in(root, &[]).follows("SIDESTEP_TRAFFIC_CLASS"), [source]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_foreign_value_is_an_error_or_makes_the_settings_invalid(
        (row, library) in (any::<Index>(), 0..2_usize),
        text in prop_oneof![any::<String>(), "[-^=\\[\\]0-9x.,:ms\n]{0,24}"],
    ) {
        let name = row.get(&INHERITED).1[library].0[0];
        let found = read_in("/dev/null".as_ref(), &[(name, &text)]);
        prop_assert!(found.ignored().iter().all(|warning| !warning.contains(char::is_control)));
        prop_assert!(Settings::into_builder(found.settings).build().is_ok());
    }
}
