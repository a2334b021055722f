//! `sidestep info`: what was found, what would be used and why, and every setting.

mod choice;
mod mpi;

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use sidestep::raw::{self, Environment, Origin, Setting};
use sidestep::{Context, Settings};

use crate::layout::{printable, wrapped};
use crate::library::Library;
use crate::print::{self, Outcome};
use choice::{Choice, Peer, Transport};
pub(crate) use mpi::Family;

/// Rises when a field is removed or changes its meaning.
const FORMAT: u32 = 1;
const LABEL_WIDTH: usize = 14;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if it lists a problem that would stop a run.")]
pub(crate) struct Arguments {
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub(crate) struct Info {
    format: u32,
    version: &'static str,
    pub(crate) library: Option<String>,
    pub(crate) mpi: Vec<mpi::Installed>,
    pub(crate) transports: Vec<Transport>,
    same_node: Choice,
    other_nodes: Choice,
    settings: Vec<InForce>,
    pub(crate) warnings: Vec<String>,
    pub(crate) problems: Vec<String>,
}

#[derive(Serialize)]
struct InForce {
    variable: &'static str,
    value: Option<String>,
    default: Option<String>,
    source: Source,
    /// Where the settings file gives it.
    line: Option<usize>,
    /// The values set for UCX or NCCL that stand in for it.
    follows: Vec<String>,
    shared: bool,
    accepts: String,
    meaning: &'static str,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Default,
    Environment,
    File,
    Inherited,
    Invalid,
}

pub(crate) fn main(arguments: &Arguments) -> Outcome {
    let info = Info::gather(&Environment::read());
    let status = print::status(info.problems.is_empty());
    if arguments.json {
        print::json(&info, status)
    } else {
        print::line(info.to_string().trim_end(), status)
    }
}

impl Info {
    pub(crate) fn gather(environment: &Environment) -> Self {
        let settings = &environment.settings;
        let library = Library::find();
        let context = Context::new(settings.clone());
        let (probes, missing) =
            (raw::probe(&context), Vec::from_iter(raw::missing_transports(&context)));
        let transports: Vec<_> =
            probes.into_iter().map(|(kind, probe)| Transport::new(kind, probe, settings)).collect();

        let mut problems = Vec::from_iter(library.as_ref().err().cloned());
        let mut warnings = [&environment.unknown, environment.ignored()].concat();
        let objections = if settings.disable() { &mut warnings } else { &mut problems };
        objections.extend(environment.errors.iter().map(ToString::to_string));
        objections.extend(missing.iter().cloned());
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            library: library.ok().map(|library| library.path().display().to_string()),
            mpi: mpi::find(),
            same_node: Choice::new(Peer::SameNode, &transports, &missing, settings),
            other_nodes: Choice::new(Peer::OtherNode, &transports, &missing, settings),
            transports,
            settings: Setting::ALL.iter().map(|it| InForce::new(it, environment)).collect(),
            warnings,
            problems,
        }
    }
}

impl InForce {
    fn new(setting: &Setting, environment: &Environment) -> Self {
        let variable = setting.variable();
        let line = match environment.origin(variable) {
            Some(Origin::Line(line)) => Some(line),
            _ => None,
        };
        let follows = environment.follows(variable);
        let source = if environment.errors.iter().any(|error| error.variable() == variable) {
            Source::Invalid
        } else if line.is_some() {
            Source::File
        } else if environment.is_set(variable) {
            Source::Environment
        } else if !follows.is_empty() {
            Source::Inherited
        } else {
            Source::Default
        };
        Self {
            variable,
            value: setting.value(&environment.settings).filter(|_| source != Source::Invalid),
            default: setting.value(&Settings::default()),
            source,
            line,
            follows,
            shared: setting.is_shared(),
            accepts: setting.accepts(),
            meaning: setting.meaning(),
        }
    }
}

impl Display for Info {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let library = self.library.as_deref().map_or("unusable: see below".into(), printable);
        writeln!(f, "Sidestep {}\n\nLibrary\n  {library}", self.version)?;

        writeln!(f, "\nMPI libraries")?;
        for mpi in &self.mpi {
            let (family, note) = match mpi.family {
                Family::OpenMpi => ("Open MPI", ""),
                Family::Mpich => ("MPICH family", ""),
                Family::Standard => ("standard ABI", ""),
                Family::Unknown => ("unknown", " (Sidestep would pass its calls on)"),
            };
            writeln!(f, "  {family:LABEL_WIDTH$}{}{note}", printable(&mpi.path))?;
        }
        if self.mpi.is_empty() {
            writeln!(f, "  none found; Sidestep uses whichever the program loads")?;
        }

        writeln!(f, "\nTransports")?;
        for transport in &self.transports {
            let state = if transport.available { "" } else { "unavailable: " };
            entry(f, transport.name, &format!("{state}{}", transport.detail))?;
        }

        writeln!(f, "\nWould use")?;
        for (peers, choice) in [("same node", &self.same_node), ("other nodes", &self.other_nodes)]
        {
            entry(f, peers, &format!("{} ({})", choice.transport.unwrap_or("none"), choice.why))?;
        }

        writeln!(f, "\nSettings")?;
        self.settings.iter().try_for_each(|setting| setting.fmt(f))?;

        for (title, messages) in [("Warnings", &self.warnings), ("Problems", &self.problems)] {
            if !messages.is_empty() {
                writeln!(f, "\n{title}")?;
            }
            messages.iter().try_for_each(|message| writeln!(f, "  {message}"))?;
        }
        Ok(())
    }
}

impl Display for InForce {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [value, default] = [&self.value, &self.default]
            .map(|text| text.as_deref().map_or("unset".into(), printable));
        let line = self.line.unwrap_or_default();
        let state = match self.source {
            Source::Default => format!("{value} (default)"),
            Source::Environment => format!("{value} (environment; default {default})"),
            Source::File => format!("{value} (settings file, line {line}; default {default})"),
            Source::Inherited => {
                let sources = self.follows.join(", then ");
                format!("{value} (follows {sources}; default {default})")
            }
            Source::Invalid => format!("not valid, see below (default {default})"),
        };
        writeln!(f, "  {}: {state}", self.variable)?;
        let shared = if self.shared { " Must be the same on all ranks." } else { "" };
        wrapped(f, "      ", &format!("{} Accepts {}.{shared}", self.meaning, self.accepts))
    }
}

fn entry(f: &mut Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    wrapped(f, &format!("  {label:LABEL_WIDTH$}"), text)
}
