//! Scans, gates and launches on two nodes that have one soft-RoCE device each.

use serde_json::{Value, json};
use sidestep_tests::*;

use crate::guest::Link;

const LAUNCH: &str = "sidestep fabric launch --spec spec.json";

pub(crate) fn tests() -> Vec<Trial> {
    vec![
        Trial::test("fabric::a_port_taken_down_closes_the_gate", port_taken_down),
        Trial::test("fabric::by_hand::a_job_forced_onto_tcp_is_caught", forced_onto_tcp),
    ]
}

fn cluster(nodes: [&str; 2], level: &str) -> Result<Cluster> {
    let cluster = Cluster::new(Machine::RxeGuest, &nodes)?;
    // An emulated adapter is far slower than the rate that it reports.
    cluster.specify(json!({
        "world_size": 2, "nnodes": 2, "nproc_per_node": 1, "fabric": "ib", "honesty_level": level,
        "master_addr": "127.0.0.1", "min_efficiency": 0, "probe_bytes": 1 << 15,
    }))?;
    Ok(cluster)
}

fn port_taken_down() -> Result {
    let (near, far) = ("10.77.1.0", &*format!("10.77.1.{}", Link::Scanned.number()));
    let cluster = cluster([near, far], "l0")?;
    agrees_with_ibv_devinfo(&cluster, far, "Active")?;
    Link::Scanned.impair("down")?;
    agrees_with_ibv_devinfo(&cluster, far, "Down")?;

    let launch = format!("{LAUNCH} --launcher torchrun -- env");
    let stale = json!({"/failure_code": "inventory_spoof", "/program_started": false});
    cluster.launch(&format!("on-node {far} {launch} & on-node {near} {launch}"), 1, stale)?;
    let rescan =
        format!("sed -i 2d reports.json; on-node {far} sidestep fabric scan >>reports.json");
    let refused = json!({"/failure_code": "missing_ib", "/program_started": false});
    cluster.launch(&format!("{rescan}; on-node {near} {launch}"), 1, refused).map(drop)
}

/// Its four `mpirun`s take too long under emulation for every run of the tests.
fn forced_onto_tcp() -> Result {
    let cluster = cluster(["10.77.1.0", "10.77.1.1"], "l4")?;
    let mpirun = |variables| {
        let program = format!("env {variables} $CASES one_call --max-block=40000");
        format!("{LAUNCH} --launcher mpirun.openmpi -- {program}")
    };
    let expected = json!({"/fabric_gate": 1.0, "/score_factors/actual_transport": "ib"});
    cluster.launch(&mpirun(""), 0, expected)?;
    let expected = json!({
        "/failure_code": "forbidden_eth_fallback", "/fabric_gate": 0.0, "/exit_code": 0,
        "/score_factors/actual_transport": "tcp",
    });
    let forced = mpirun("SIDESTEP_TRANSPORT=ucx UCX_TLS=tcp UCX_NET_DEVICES=lo");
    cluster.launch(&forced, 1, expected).map(drop)
}

fn agrees_with_ibv_devinfo(cluster: &Cluster, node: &str, state: &str) -> Result {
    let output =
        cluster.shell(&format!("on-node {node} 'sidestep fabric scan; ibv_devinfo -v'"))?;
    let (report, devinfo) = output.split_once('\n').ok_or("there is no report")?;
    let field = |label: &str| {
        let value = devinfo.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap_or("");
        value.split_whitespace().next().unwrap_or("")
    };
    let lanes: f64 = field("active_width:").trim_end_matches('X').parse()?;
    let gid = devinfo
        .lines()
        .find(|line| line.contains("::ffff:10.77.0."))
        .and_then(|line| line.split(['[', ']']).nth(1));
    let mut expected = json!({
        "name": field("hca_id:"),
        "port": field("port:").parse::<u8>()?,
        "state": state,
        "link_layer": field("link_layer:"),
        "guid": format!("0x{}", field("node_guid:").replace(':', "")),
        "rate_gbps": lanes * field("active_speed:").parse::<f64>()?,
    });
    if state == "Active" {
        expected["gid_index"] = gid.ok_or("there is no GID")?.trim().parse::<u8>()?.into();
    }
    let agrees = serde_json::from_str::<Value>(report)?["ib_devices"] == json!([expected])
        && field("state:") == format!("PORT_{}", state.to_uppercase());
    if agrees { Ok(()) } else { Err(format!("expected {expected} in\n{output}").into()) }
}
