//! CoMMA's six variables, and OpenTelemetry's own.

use std::time::Duration;

use super::collector::Collector;
use super::histogram::{Limits, MOST_SCALE};
use crate::variables::Variables;

pub(crate) struct Config {
    pub(super) metrics: Option<Metrics>,
    pub traces: Option<Traces>,
    /// Whether the user has named the service.
    pub(super) has_service_name: bool,
}

pub(super) struct Metrics {
    pub collector: Collector,
    pub export_interval: Duration,
    /// The K of Top-K.
    pub most_streams: usize,
    pub grouping_interval: Duration,
    pub limits: Limits,
}

pub(crate) struct Traces {
    pub(super) collector: Collector,
    pub(super) delay: Duration,
    pub(super) batch: usize,
    pub(super) queue: usize,
    /// The share of operations that get spans.
    pub(super) ratio: f64,
}

impl Config {
    /// `None` if nothing is to be exported.
    pub(crate) fn read(variables: &mut Variables) -> Option<Self> {
        if !variables.switch("NCCL_PROFILER_OTEL_ENABLE") || variables.switch("OTEL_SDK_DISABLED") {
            return None;
        }
        let (metrics, traces) = (Metrics::read(variables), Traces::read(variables));
        let attributes = variables.text("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
        let mut keys = attributes.split(',').filter_map(|pair| pair.split_once('='));
        let has_service_name = variables.text("OTEL_SERVICE_NAME").is_some()
            || keys.any(|(key, _)| key.trim() == "service.name");
        (metrics.is_some() || traces.is_some()).then_some(Self {
            metrics,
            traces,
            has_service_name,
        })
    }
}

impl Metrics {
    fn read(variables: &mut Variables) -> Option<Self> {
        let collector = Collector::read(variables, "METRICS")?;
        variables.parsed(
            "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
            "cumulative, the only one served",
            |text| (text == "cumulative").then_some(()),
        );
        let mut number =
            |name, range| variables.number(&format!("NCCL_PROFILER_OTEL_{name}"), range);
        let most_streams = number("METRICS_MAX_CARDINALITY", 0..=u32::MAX).unwrap_or(0) as usize;
        let limits = Limits {
            size: number("LATENCY_HISTOGRAM_MAX_SIZE", 2..=1 << 16).unwrap_or(160),
            scale: number("LATENCY_HISTOGRAM_MAX_SCALE", 0..=MOST_SCALE).unwrap_or(MOST_SCALE),
        };
        let grouping =
            variables.duration("NCCL_PROFILER_OTEL_METRICS_CARDINALITY_GROUPING_INTERVAL");
        let export = variables.milliseconds("OTEL_METRIC_EXPORT_INTERVAL");
        Some(Self {
            collector,
            export_interval: export.unwrap_or(Duration::from_secs(60)),
            most_streams,
            grouping_interval: grouping.unwrap_or(Duration::from_secs(3600)),
            limits,
        })
    }
}

impl Traces {
    fn read(variables: &mut Variables) -> Option<Self> {
        variables.switch("NCCL_PROFILER_OTEL_TRACE_NCCLOP").then_some(())?;
        let ratio = Some(sampled_share(variables)).filter(|&ratio| ratio > 0.0)?;
        let collector = Collector::read(variables, "TRACES")?;
        let delay = variables.milliseconds("OTEL_BSP_SCHEDULE_DELAY");
        let queue = variables.number("OTEL_BSP_MAX_QUEUE_SIZE", 1..=1 << 24).unwrap_or(16_384);
        let batch = variables.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 1..=1 << 24).unwrap_or(512);
        Some(Self {
            collector,
            delay: delay.unwrap_or(Duration::from_secs(5)),
            batch: batch.min(queue) as usize,
            queue: queue as usize,
            ratio,
        })
    }
}

fn sampled_share(variables: &mut Variables) -> f64 {
    let expected = "always_on, always_off or traceidratio, with or without parentbased_";
    let read = |text: &str| match text.strip_prefix("parentbased_").unwrap_or(text) {
        "always_on" => Some(Some(1.0)),
        "always_off" => Some(Some(0.0)),
        "traceidratio" => Some(None),
        _ => None,
    };
    let fixed = variables.parsed("OTEL_TRACES_SAMPLER", expected, read).unwrap_or(Some(1.0));
    let share = |text: &str| text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    fixed
        .or_else(|| variables.parsed("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1", share))
        .unwrap_or(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(given: &[(&str, &str)]) -> (Option<Config>, Vec<String>) {
        let full = |name: &str| match name.starts_with("OTEL_") {
            true => name.to_owned(),
            false => format!("NCCL_PROFILER_OTEL_{name}"),
        };
        let mut variables = Variables::new(given.iter().map(|(name, value)| (full(name), value)));
        (Config::read(&mut variables), variables.warnings)
    }

    #[test]
    fn nothing_is_on_without_the_master_switch() {
        assert!(read(&[("TRACE_NCCLOP", "true")]).0.is_none());
        assert!(read(&[("ENABLE", "1"), ("OTEL_SDK_DISABLED", "True")]).0.is_none());
        assert!(read(&[("ENABLE", "1"), ("OTEL_METRICS_EXPORTER", "none")]).0.is_none());
    }

    #[test]
    fn bad_values_are_named_and_leave_commas_defaults() {
        let bad = [
            ("ENABLE", "Y"),
            ("TRACE_NCCLOP", "maybe"),
            ("METRICS_MAX_CARDINALITY", "-1"),
            ("METRICS_CARDINALITY_GROUPING_INTERVAL", "60"),
            ("LATENCY_HISTOGRAM_MAX_SIZE", "1"),
            ("LATENCY_HISTOGRAM_MAX_SCALE", "21"),
        ];
        for given in [&bad[..1], &bad] {
            let (config, warnings) = read(given);
            let Config { metrics: Some(metrics), traces: None, .. } = config.unwrap() else {
                panic!("only metrics should be on");
            };
            assert_eq!((metrics.most_streams, metrics.grouping_interval.as_secs()), (0, 3600));
            assert_eq!((metrics.limits.size, metrics.limits.scale), (160, 20));
            assert_eq!(warnings.len(), given.len() - 1);
            for (name, value) in &given[1..] {
                assert!(warnings.iter().any(|it| it.contains(&format!("{name}={value:?}"))));
            }
        }
    }

    #[test]
    fn the_sampler_sets_the_share() {
        let share = |sampler, argument| {
            let (config, _) = read(&[
                ("ENABLE", "yes"),
                ("TRACE_NCCLOP", "yes"),
                ("OTEL_TRACES_SAMPLER", sampler),
                ("OTEL_TRACES_SAMPLER_ARG", argument),
            ]);
            config.unwrap().traces.map(|traces| traces.ratio)
        };
        assert_eq!(share("", "0.1"), Some(1.0));
        assert_eq!(share("parentbased_traceidratio", "0.1"), Some(0.1));
        assert_eq!(share("traceidratio", "7"), Some(1.0));
        assert_eq!(share("always_off", ""), None);
    }
}
