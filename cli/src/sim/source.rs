//! Puts a scenario together from a name or a file, and the flags that change it.

use std::io::ErrorKind;
use std::path::Path;

use sidestep::sim::Scenario;
use sidestep_util::text;

use super::{fields, file, named};

const LONGEST_FILE: u64 = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Common {
    /// How many ranks, up to 2176
    #[arg(long, value_name = "N")]
    ranks: Option<String>,
    /// Decides all chance: one seed gives one result
    #[arg(long, value_name = "N")]
    seed: Option<String>,
    /// Change any field that --show lists; may be repeated
    #[arg(long, value_name = "FIELD=VALUE")]
    set: Vec<String>,
    /// Print JSON, with more figures, instead of a table
    #[arg(long)]
    pub json: bool,
    /// Print the scenario as a file, and do not run it
    #[arg(long, conflicts_with = "json")]
    pub show: bool,
}

/// `flags` are further fields that have a flag of their own, which wins over `--set`.
pub(super) fn scenario(
    source: &Path,
    Common { ranks, seed, set, .. }: &Common,
    flags: &[(&str, &Option<String>)],
) -> Result<Scenario, String> {
    let mut scenario =
        source.to_str().and_then(named::scenario).map_or_else(|| load(source), Ok)?;
    for entry in set {
        let (name, value) = file::split(entry)
            .ok_or_else(|| format!("--set `{}`: expected FIELD=VALUE", entry.escape_debug()))?;
        fields::assign(&mut scenario, name, value)?;
    }
    for (name, value) in [("ranks", ranks), ("seed", seed)].iter().chain(flags) {
        value.iter().try_for_each(|value| fields::assign(&mut scenario, name, value))?;
    }
    Ok(scenario)
}

fn load(path: &Path) -> Result<Scenario, String> {
    let name = path.display();
    let bytes = text::read(path, LONGEST_FILE).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => {
            format!("`{name}` is neither a file nor a named scenario; those are {}", named::names())
        }
        _ => format!("cannot read {name}: {cause}"),
    })?;
    file::read(&text::decode(&bytes)).map_err(|cause| format!("{name}: {cause}"))
}
