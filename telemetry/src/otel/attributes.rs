//! Attributes, scopes, ids and the resource, in OTLP's types.

use std::hash::{BuildHasher, RandomState};

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use percent_encoding::percent_decode_str;
use sidestep_util::hostname;

pub(super) fn text(key: &str, value: impl Into<String>) -> KeyValue {
    attribute(key, Value::StringValue(value.into()))
}

pub(super) fn number(key: &str, value: impl TryInto<i64>) -> KeyValue {
    attribute(key, Value::IntValue(value.try_into().unwrap_or(i64::MAX)))
}

pub(super) fn flag(key: &str) -> KeyValue {
    attribute(key, Value::BoolValue(true))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

pub(super) fn scope(name: &str) -> Option<InstrumentationScope> {
    Some(InstrumentationScope { name: name.into(), ..Default::default() })
}

/// What the SDK reads from the environment, over Sidestep's defaults.
pub(super) fn resource(has_service_name: bool) -> Resource {
    let detected = opentelemetry_sdk::Resource::builder().build();
    let detected =
        detected.iter().filter(|(key, _)| has_service_name || key.as_str() != "service.name");
    // The specification has values percent-encoded, and the SDK leaves them so.
    let decode = |value: &str| percent_decode_str(value).decode_utf8_lossy().into_owned();
    let mut attributes: Vec<_> =
        detected.map(|(key, it)| text(key.as_str(), decode(&it.as_str()))).collect();
    for default in [
        // Dashboards select on it.
        text("service.name", "CoMMA"),
        // Without it, the aggregated series of a host's ranks would overwrite each other.
        text("service.instance.id", format!("{}-{:016x}", hostname(), random())),
        text("telemetry.distro.name", "sidestep"),
        text("telemetry.distro.version", env!("CARGO_PKG_VERSION")),
    ] {
        if attributes.iter().all(|given| given.key != default.key) {
            attributes.push(default);
        }
    }
    Resource { attributes, ..Default::default() }
}

/// Never 0, which is no id.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(()).max(1)
}
