//! The standard `OTEL_*` variables: those that the crates ignore, and a check of those that they misread in silence.

use std::fmt;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};

use crate::export::destination::{origin, parse_url, variable};
use crate::text::Printable;

const MAX_PEM_BYTES: u64 = 4 << 20;
const SHORTEST_KEY_IN_A_PATH: usize = 16;

pub struct Settings {
    pub grpc: bool,
    pub endpoint: Url,
    pub interval: Duration,
    /// For one request, with its retries.
    pub request_timeout: Duration,
    /// No further request of an export begins after this long.
    pub export_timeout: Duration,
    /// PEM. It replaces the system's authorities.
    pub authority: Option<Vec<u8>>,
    /// PEM of the client's certificate, and of its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// What no log may repeat.
    pub secrets: Vec<String>,
}

impl Settings {
    /// `None` where OTLP is off. As the specification asks, a value that is not understood gives way to the default.
    pub fn from_environment(warnings: &mut Vec<String>) -> anyhow::Result<Option<Settings>> {
        let (Some((name, endpoint)), false) = (exporter_variable("ENDPOINT"), is_switched_off()) else {
            return Ok(None);
        };
        let grpc = choice("PROTOCOL", &["http/protobuf", "grpc"], warnings) == "grpc";
        // The crates read these two themselves.
        choice("COMPRESSION", &["none", "gzip"], warnings);
        choice("TEMPORALITY_PREFERENCE", &["cumulative", "delta", "lowmemory"], warnings);
        check_headers()?;
        let export_timeout = milliseconds(named("OTEL_METRIC_EXPORT_TIMEOUT"), 30_000, warnings);
        let (certificate, key) = (pem("CLIENT_CERTIFICATE")?, pem("CLIENT_KEY")?);
        ensure!(
            certificate.is_some() == key.is_some(),
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY must be set together"
        );
        let endpoint = url_of(&name, &endpoint, grpc).context(name)?;
        Ok(Some(Settings {
            grpc,
            secrets: secrets(&endpoint),
            endpoint,
            interval: milliseconds(named("OTEL_METRIC_EXPORT_INTERVAL"), 60_000, warnings),
            request_timeout: milliseconds(exporter_variable("TIMEOUT"), 10_000, warnings).min(export_timeout),
            export_timeout,
            authority: pem("CERTIFICATE")?,
            identity: certificate.zip(key),
        }))
    }

    pub fn uses_tls(&self) -> bool {
        self.endpoint.scheme() == "https"
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = if self.grpc { "grpc" } else { "http/protobuf" };
        write!(f, "{} over {protocol}, every {:?}", origin(&self.endpoint), self.interval)
    }
}

/// The values of headers, and those parts of the endpoint that people put keys into.
fn secrets(endpoint: &Url) -> Vec<String> {
    let headers = exporter_variable("HEADERS").map(|(_, headers)| headers).unwrap_or_default();
    let values = headers.split(',').filter_map(|header| Some(header.split_once('=')?.1.trim()));
    let folders = endpoint.path().trim_end_matches("/v1/metrics").split('/');
    let keys = folders.filter(|folder| folder.len() >= SHORTEST_KEY_IN_A_PATH);
    values.chain(keys).chain(endpoint.password()).chain(endpoint.query()).map(str::to_owned).collect()
}

fn is_switched_off() -> bool {
    let is_otlp = |exporter: &str| exporter.trim().eq_ignore_ascii_case("otlp");
    is_true(variable("OTEL_SDK_DISABLED"))
        || variable("OTEL_METRICS_EXPORTER").is_some_and(|exporters| !exporters.split(',').any(is_otlp))
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn named(name: &str) -> Option<(String, String)> {
    variable(name).map(|value| (name.to_owned(), value))
}

/// The name and value of the variable for metrics, or else of the one for all signals.
fn exporter_variable(suffix: &str) -> Option<(String, String)> {
    named(&format!("OTEL_EXPORTER_OTLP_METRICS_{suffix}")).or_else(|| named(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
}

fn url_of(name: &str, text: &str, grpc: bool) -> anyhow::Result<Url> {
    if grpc && !text.contains("://") {
        let insecure = is_true(exporter_variable("INSECURE").map(|(_, value)| value));
        return parse_url(&format!("{}://{text}", if insecure { "http" } else { "https" }));
    }
    let mut url = parse_url(text)?;
    if !grpc && !name.contains("METRICS") {
        url.set_path(&format!("{}/v1/metrics", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

/// The first of `known` is the default.
fn choice(suffix: &str, known: &[&'static str], warnings: &mut Vec<String>) -> &'static str {
    let Some((name, value)) = exporter_variable(suffix) else { return known[0] };
    known.iter().copied().find(|known| value.eq_ignore_ascii_case(known)).unwrap_or_else(|| {
        warnings.push(format!("{name}={} is ignored: expected one of {}", Printable(&value), known.join(", ")));
        known[0]
    })
}

fn milliseconds(setting: Option<(String, String)>, default: u32, warnings: &mut Vec<String>) -> Duration {
    let given = setting.and_then(|(name, value)| {
        value.parse().ok().filter(|&count: &u32| count > 0).or_else(|| {
            warnings
                .push(format!("{name}={} is ignored: expected a positive number of milliseconds", Printable(&value)));
            None
        })
    });
    Duration::from_millis(given.unwrap_or(default).into())
}

/// The crates leave out a header that they cannot parse, and all that the user would see is a refusal.
fn check_headers() -> anyhow::Result<()> {
    const FOR_METRICS: &str = "OTEL_EXPORTER_OTLP_METRICS_HEADERS";
    let Some((name, headers)) = exporter_variable("HEADERS") else { return Ok(()) };
    ensure!(name == FOR_METRICS || std::env::var_os(FOR_METRICS).is_none(), "an empty {FOR_METRICS} hides {name}");
    let is_valid = |header: &str| {
        header.split_once('=').is_some_and(|(name, value)| {
            HeaderName::try_from(name.trim()).is_ok() && HeaderValue::try_from(value.trim()).is_ok()
        })
    };
    for (number, header) in (1..).zip(headers.split_terminator(',')) {
        ensure!(is_valid(header), "{name}: header {number} is not of the form name=value");
    }
    Ok(())
}

/// No error quotes the path, which by a common mistake is the key itself.
fn pem(suffix: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let Some((name, path)) = exporter_variable(suffix) else { return Ok(None) };
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_PEM_BYTES).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the file that {name} names"))?;
    ensure!(memchr::memmem::find(&bytes, b"-----BEGIN ").is_some(), "the file that {name} names is not PEM");
    Ok(Some(bytes))
}
