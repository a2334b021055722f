//! Takes the place of `otel` in a build without the feature `otlp`.

use crate::queue::Sink;
use crate::variables::Variables;

pub(crate) struct Config {
    pub traces: Option<()>,
}

impl Config {
    pub(crate) fn read(variables: &mut Variables) -> Option<Self> {
        if variables.switch("NCCL_PROFILER_OTEL_ENABLE") && !variables.switch("OTEL_SDK_DISABLED") {
            let why = "this program was built without the `sidestep` crate's feature `otlp`";
            variables.warn(format!("NCCL_PROFILER_OTEL_ENABLE is ignored: {why}"));
        }
        None
    }
}

pub(crate) fn start(_: &Config) -> std::io::Result<Vec<Box<dyn Sink>>> {
    Ok(Vec::new())
}

pub(crate) fn retry_cause() -> Option<String> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asking_for_export_names_the_feature() {
        let mut variables = Variables::new([("NCCL_PROFILER_OTEL_ENABLE", "true")]);
        assert!(Config::read(&mut variables).is_none());
        assert!(matches!(&variables.warnings[..], [only] if only.contains("`otlp`")));
    }
}
