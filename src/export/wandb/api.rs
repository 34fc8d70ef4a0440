//! The requests that the SDK makes to a W&B server. Each is tried until it succeeds or is refused for good.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, RequestBuilder, StatusCode, Url, redirect};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{error, info, warn};
use uuid::Uuid;

use super::SINK;
use super::account::Account;
use super::retry::{self, Operation};
use crate::export::destination::{cause, origin};
use crate::hub::Hub;
use crate::text::{Printable, shortened};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const GRAPHQL_TIMEOUT: Duration = Duration::from_secs(30);
const STREAM_TIMEOUT: Duration = Duration::from_secs(180);
/// Between the attempts of the last flush, which has no time for backing off.
const HURRIED_WAIT: Duration = Duration::from_millis(300);
const MAX_REPLY_BYTES: usize = 4 << 20;

const VIEWER: &str = "query Viewer { viewer { id entity } }";
const RESUME_STATUS: &str = "query RunResumeStatus($project: String, $entity: String, $name: String!) { \
    model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) { \
    id historyLineCount historyTail summaryMetrics config } } }";
const UPSERT: &str = "mutation UpsertBucket($id: String, $name: String, $project: String, $entity: String, \
    $groupName: String, $displayName: String, $notes: String, $config: JSONString, $host: String, $jobType: String, \
    $tags: [String!]) { upsertBucket(input: {id: $id, name: $name, modelName: $project, entityName: $entity, \
    groupName: $groupName, displayName: $displayName, notes: $notes, config: $config, host: $host, \
    jobType: $jobType, tags: $tags}) { bucket { id name project { name entity { name } } } inserted } }";

pub struct Api {
    pub account: Account,
    client: Client,
    hub: Hub,
    entity: OnceCell<Option<String>>,
    hurried: watch::Sender<bool>,
    /// The refusal that was logged since the last success. A wrong key is the same for every run, and is said once.
    complaint: Mutex<String>,
}

/// The server will not take the request, however often it is sent. That has been logged and counted.
pub struct Refused;

/// Where a run's lines go, during one spell of writing.
pub struct Stream {
    url: Url,
    segment: String,
}

enum Failure {
    Passing { reason: String, wait: Option<Duration> },
    Lasting(String),
}

impl Api {
    pub fn new(account: Account, hub: Hub) -> anyhow::Result<Api> {
        let mut authorization = HeaderValue::try_from(format!("Basic {}", account.credentials()))?;
        authorization.set_sensitive(true);
        let mut client = Client::builder()
            .user_agent(concat!("mfud/", env!("CARGO_PKG_VERSION")))
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, authorization)]))
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(redirect::Policy::none());
        if account.base.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        let client = client.build().context("cannot set up TLS; SSL_CERT_FILE can name the authorities")?;
        let hurried = watch::Sender::new(false);
        Ok(Api { account, client, hub, entity: OnceCell::new(), hurried, complaint: Mutex::default() })
    }

    /// Shows a wrong key at once, not when the first run begins.
    pub async fn check_key(self: Arc<Self>) {
        _ = self.entity().await;
    }

    /// The daemon is stopping: requests stop backing off.
    pub fn hurry(&self) {
        self.hurried.send_replace(true);
    }

    /// What the server has of a run, which is null for a new one.
    pub async fn find_run(&self, id: &str) -> Result<Value, Refused> {
        let variables = json!({"name": id, "project": self.account.project, "entity": self.entity().await?});
        let data = self.graphql(Operation::Query, "RunResumeStatus", RESUME_STATUS, variables).await?;
        Ok(data["model"]["bucket"].clone())
    }

    /// Creates a run, or sets it running again with these variables.
    pub async fn upsert(&self, id: &str, mut variables: Value) -> Result<Stream, Refused> {
        variables["name"] = id.into();
        variables["project"] = self.account.project.as_str().into();
        variables["entity"] = self.entity().await?.into();
        let data = self.graphql(Operation::Upsert, "UpsertBucket", UPSERT, variables).await?;
        // The server may spell the names its own way.
        let project = &data["upsertBucket"]["bucket"]["project"];
        let names = project["entity"]["name"].as_str().zip(project["name"].as_str());
        let (entity, project) = names.ok_or_else(|| self.refuse("the server did not create the run"))?;
        Ok(Stream {
            url: self.url(&["files", entity, project, id, "file_stream"]),
            segment: Uuid::now_v7().to_string(),
        })
    }

    /// Returns the gap that the server wants before the next request.
    pub async fn send(&self, stream: &Stream, body: Value) -> Result<Duration, Refused> {
        let request = self.client.post(stream.url.clone()).timeout(STREAM_TIMEOUT).json(&body);
        drop(body);
        let request = request.header("X-Wandb-Segment-Id", &stream.segment);
        self.persist(Operation::Stream, &request).await.map(|(headers, _)| retry::pace(&headers))
    }

    /// Counts a refusal, and logs it unless it was the last one too.
    pub fn refuse(&self, reason: &str) -> Refused {
        self.hub.health().note_export(SINK, false);
        let mut complaint = self.complaint.lock();
        if *complaint != reason {
            error!("{SINK}: {}; rows are dropped", Printable(reason));
            *complaint = reason.into();
        }
        Refused
    }

    async fn entity(&self) -> Result<Option<&str>, Refused> {
        let ask = async || {
            let data = self.graphql(Operation::Query, "Viewer", VIEWER, json!({})).await?;
            Ok(self.account.entity.clone().or_else(|| data["viewer"]["entity"].as_str().map(String::from)))
        };
        self.entity.get_or_try_init(ask).await.map(Option::as_deref)
    }

    async fn graphql(&self, kind: Operation, name: &str, query: &str, variables: Value) -> Result<Value, Refused> {
        let body = json!({"operationName": name, "query": query, "variables": variables});
        let request = self.client.post(self.url(&["graphql"])).timeout(GRAPHQL_TIMEOUT).json(&body);
        self.persist(kind, &request).await.map(|(_, reply)| reply["data"].clone())
    }

    async fn persist(&self, operation: Operation, request: &RequestBuilder) -> Result<(HeaderMap, Value), Refused> {
        let (began, server) = (Instant::now(), origin(&self.account.base));
        let mut failures = 0_u32;
        loop {
            match self.attempt(operation, request, began).await {
                Ok(reply) => {
                    if self.hub.health().note_export(SINK, true) {
                        info!("{SINK}: {server} takes requests again");
                        self.complaint.lock().clear();
                    }
                    return Ok(reply);
                }
                Err(Failure::Lasting(reason)) => return Err(self.refuse(&reason)),
                Err(Failure::Passing { reason, wait }) => {
                    if self.hub.health().note_export(SINK, false) {
                        warn!("{SINK}: cannot export to {server}: {}; trying again", Printable(&reason));
                    }
                    match wait {
                        Some(wait) => sleep(wait).await,
                        None => self.back_off(failures).await,
                    }
                    failures = failures.saturating_add(1);
                }
            }
        }
    }

    async fn back_off(&self, failures: u32) {
        let (soonest, mut hurried) = (Instant::now() + HURRIED_WAIT, self.hurried.subscribe());
        _ = tokio::time::timeout(retry::back_off(failures, fastrand::f64()), hurried.wait_for(|&yes| yes)).await;
        sleep_until(soonest).await;
    }

    async fn attempt(
        &self,
        operation: Operation,
        request: &RequestBuilder,
        began: Instant,
    ) -> Result<(HeaderMap, Value), Failure> {
        let request = request.try_clone().ok_or_else(|| Failure::Lasting("cannot build the request".into()))?;
        let exchange = exchange(request).await;
        let (status, headers, reply) =
            exchange.map_err(|error| Failure::Passing { reason: cause(error), wait: None })?;
        let message = [&reply["errors"][0]["message"], &reply["error"]].into_iter().find_map(Value::as_str);
        let message = message.map(|text| format!(" ({})", shortened(&self.account.without_key(text), 300)));
        let reason = format!("HTTP {status}{}", message.as_deref().unwrap_or_default());
        let server = origin(&self.account.base);
        if status == StatusCode::UNAUTHORIZED
            || (status.is_success() && reply["data"].get("viewer") == Some(&Value::Null))
        {
            let source = &self.account.key_source;
            Err(Failure::Lasting(format!("{server} does not accept the key in {source}: correct it and restart")))
        } else if retry::is_retried(operation, status.as_u16(), &headers, began.elapsed()) {
            Err(Failure::Passing { reason, wait: retry::asked_wait(&headers, SystemTime::now()) })
        } else if !status.is_success() || message.is_some() {
            let fix = "check WANDB_BASE_URL, the entity, and that the key may write to the project";
            Err(Failure::Lasting(format!("{server} refused a request with {reason}: {fix}")))
        } else if operation != Operation::Stream && !reply["data"].is_object() {
            Err(Failure::Passing { reason: "its answer is not that of a W&B server".into(), wait: None })
        } else {
            Ok((headers, reply))
        }
    }

    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.account.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }
}

/// A body that is too long or is not JSON reads as null.
async fn exchange(request: RequestBuilder) -> reqwest::Result<(StatusCode, HeaderMap, Value)> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while body.len() < MAX_REPLY_BYTES
        && let Some(chunk) = response.chunk().await?
    {
        body.extend(chunk);
    }
    Ok((response.status(), response.headers().clone(), serde_json::from_slice(&body).unwrap_or_default()))
}
