//! Who is sending: the service, its host, and its pod.

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use reqwest::Url;

use crate::export::destination::variable;
use crate::hub::host_name;

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// `OTEL_RESOURCE_ATTRIBUTES` wins over what is detected, and `OTEL_SERVICE_NAME` over both.
pub fn describe(port: u16) -> Resource {
    let host = host_name();
    let in_kubernetes = variable("KUBERNETES_SERVICE_HOST").is_some();
    let pod = variable("POD_NAME").or_else(|| in_kubernetes.then(|| host.clone()));
    let mounted_namespace = || std::fs::read_to_string(NAMESPACE_FILE).ok().map(|name| name.trim().to_owned());
    let namespace = variable("POD_NAMESPACE").or_else(|| in_kubernetes.then(mounted_namespace)?);
    // Prometheus makes `instance` of this and drops the other attributes, so without it nodes would share series.
    let instance = [namespace.as_deref(), Some(pod.as_deref().unwrap_or(&host))].into_iter().flatten();
    let among_neighbours = if port == 0 { std::process::id() } else { port.into() };
    let instance = format!("{}:{among_neighbours}", instance.collect::<Vec<_>>().join("/"));
    let detected = [
        ("service.name", Some(env!("CARGO_PKG_NAME").into())),
        ("service.version", Some(env!("CARGO_PKG_VERSION").into())),
        ("service.instance.id", Some(instance)),
        ("host.name", Some(host)),
        ("k8s.pod.name", pod),
        ("k8s.namespace.name", namespace),
        ("k8s.node.name", variable("NODE_NAME")),
    ];
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes(detected.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?))))
        .with_attributes(declared().unwrap_or_default())
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// The SDK's detector leaves values percent-encoded, so they are read as the query of a URL.
fn declared() -> Option<Vec<KeyValue>> {
    let query = variable("OTEL_RESOURCE_ATTRIBUTES")?.replace('+', "%2B").replace('&', "%26").replace(',', "&");
    let mut url = Url::parse("attributes:/").ok()?;
    url.set_query(Some(&query));
    let pairs = url.query_pairs().filter(|(_, value)| !value.is_empty());
    Some(pairs.map(|(key, value)| KeyValue::new(key.trim().to_owned(), value.trim().to_owned())).collect())
}
