//! The crates' exporter, given its certificates and a runtime, and made to tell how each request went.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use opentelemetry_otlp::tonic_types::transport::{self as tonic, ClientTlsConfig};
use opentelemetry_otlp::{MetricExporter, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use parking_lot::Mutex;
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity, Url, redirect};
use tokio::runtime::Handle;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::answer::Listener;
use super::settings::Settings;
use crate::export::destination::{cause, spawn_runtime};

#[derive(Clone)]
pub struct Transport(Arc<Shared>);

struct Shared {
    exporter: MetricExporter,
    link: Link,
    /// The SDK keeps the reason of a failed flush to itself.
    failure: Mutex<Option<String>>,
    listener: Listener,
    dispatch: Dispatch,
    secrets: Vec<String>,
}

pub enum Failure {
    Whole(String),
    /// The receiver took the request, but not all of its points.
    Partial {
        rejected: u64,
        reason: String,
    },
}

enum Link {
    Http { client: Client, endpoint: Url },
    Grpc { runtime: Handle, timeout: Duration },
}

impl Transport {
    /// Connects to nothing yet. It must be called outside any runtime.
    pub fn new(settings: &Settings) -> anyhow::Result<Transport> {
        let (exporter, link) = if settings.grpc { grpc(settings) } else { http(settings) }?;
        let listener = Listener::default();
        let (dispatch, secrets) = (listener.dispatch(), settings.secrets.clone());
        Ok(Transport(Arc::new(Shared { exporter, link, failure: Mutex::default(), listener, dispatch, secrets })))
    }

    /// How the last request went.
    pub fn take_outcome(&self) -> Result<(), Failure> {
        let answer = self.0.listener.take();
        match (self.0.failure.lock().take(), answer.rejected) {
            (Some(failure), _) => Err(Failure::Whole(answer.explain(&failure, &self.0.secrets))),
            (None, 0) => Ok(()),
            (None, rejected) => {
                let reason = answer.explain(&format!("it rejected {rejected} of the points"), &self.0.secrets);
                Err(Failure::Partial { rejected, reason })
            }
        }
    }

    /// A failure with its likely fix, or with its cause.
    pub fn explain(&self, failure: String) -> String {
        let refusals = ["code: 401", "code: 403", "code: Unauthenticated", "code: PermissionDenied"];
        match &self.0.link {
            _ if refusals.iter().any(|refusal| failure.contains(refusal)) => {
                format!("{failure}; check the key in OTEL_EXPORTER_OTLP_HEADERS")
            }
            // The crates do not tell a refused connection from a bad certificate, so the client is asked directly.
            Link::Http { client, endpoint } if failure.contains("network error") => {
                client.head(endpoint.clone()).send().map_or_else(cause, |_| failure)
            }
            _ => failure,
        }
    }
}

impl PushMetricExporter for Transport {
    /// Runs on the SDK's own thread, which has no runtime.
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let request = self.0.exporter.export(metrics).with_subscriber(self.0.dispatch.clone());
        let outcome = match self.0.link {
            Link::Http { .. } => request.await,
            // The channel's own timeout does not cover connecting.
            Link::Grpc { ref runtime, timeout } => runtime.block_on(async {
                tokio::time::timeout(timeout, request).await.unwrap_or(Err(OTelSdkError::Timeout(timeout)))
            }),
        };
        *self.0.failure.lock() = outcome.err().map(|error| match error {
            OTelSdkError::InternalFailure(reason) => reason.replace("TonicMetricsClient ", ""),
            other => other.to_string(),
        });
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.0.exporter.temporality()
    }
}

fn http(settings: &Settings) -> anyhow::Result<(MetricExporter, Link)> {
    // A redirect would take the headers, and any key in them, to another host.
    let mut client = Client::builder().timeout(settings.request_timeout).redirect(redirect::Policy::none());
    if let Some(authority) = &settings.authority {
        client = client.tls_certs_only(Certificate::from_pem_bundle(authority).context("the CA certificate")?);
    } else if !settings.uses_tls() {
        // An image may have no authorities, and to look for them would then be an error.
        client = client.tls_certs_only([]);
    }
    if let Some((certificate, key)) = &settings.identity {
        let both = [certificate, &b"\n"[..], key].concat();
        client = client.identity(Identity::from_pem(&both).context("the client's certificate and key")?);
    }
    let client = client.build().context("cannot set up TLS")?;
    let exporter = MetricExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary)
        .with_endpoint(settings.endpoint.as_str())
        .with_timeout(settings.request_timeout)
        .with_http_client(client.clone());
    Ok((exporter.build()?, Link::Http { client, endpoint: settings.endpoint.clone() }))
}

fn grpc(settings: &Settings) -> anyhow::Result<(MetricExporter, Link)> {
    let timeout = settings.request_timeout;
    let mut exporter =
        MetricExporter::builder().with_tonic().with_endpoint(settings.endpoint.as_str()).with_timeout(timeout);
    if settings.uses_tls() {
        let mut tls = match &settings.authority {
            Some(authority) => ClientTlsConfig::new().ca_certificate(tonic::Certificate::from_pem(authority)),
            None => ClientTlsConfig::new().with_enabled_roots(),
        };
        if let Some((certificate, key)) = &settings.identity {
            tls = tls.identity(tonic::Identity::from_pem(certificate, key));
        }
        // Without a limit, a handshake that hangs would hold up every later export.
        exporter = exporter.with_tls_config(tls.timeout(timeout));
    }
    let runtime = spawn_runtime("otlp-grpc")?;
    Ok((runtime.block_on(async { exporter.build() })?, Link::Grpc { runtime, timeout }))
}
