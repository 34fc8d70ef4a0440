//! The read-only HTTP side: metrics, health, the API and the status page.

mod scrapers;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet};

use crate::export::prometheus;
use crate::hub::Hub;
use crate::page;
use scrapers::{Scraper, Scrapers};

/// Beyond these the oldest is closed, so that clients that never finish or never read cannot lock out a scrape.
const CONNECTIONS: usize = 64;
/// What the connections' latest answers may hold together. The newest answer is sent whatever its size.
const ANSWERS_BYTES: u64 = 16 << 20;
/// Answers of this size fit into the limit even if every connection has one.
const SMALL_ANSWER_BYTES: u64 = ANSWERS_BYTES / CONNECTIONS as u64;
const REQUEST_BYTES: usize = 64 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For answers that are under way at shutdown.
const FINISH_WITHIN: Duration = Duration::from_millis(300);

pub async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; give another --listen"))
}

pub struct Server {
    scrapers: Scrapers,
    stopping: watch::Sender<bool>,
    task: JoinHandle<()>,
}

impl Server {
    pub fn start(listener: TcpListener, hub: &Hub) -> Server {
        let scrapers = Scrapers::default();
        let routes = Router::new()
            .route("/metrics", get(metrics).with_state((hub.clone(), scrapers.clone())))
            .route("/healthz", get(async || "ok\n"))
            .route("/api/v1/runs", get(async |State(hub): State<Hub>| Json(hub.status())).with_state(hub.clone()))
            .merge(page::routes(hub));
        let (stopping, stop) = watch::channel(false);
        Server { scrapers, stopping, task: tokio::spawn(accept(listener, routes, stop)) }
    }

    pub async fn last_scrapes(&self) {
        self.scrapers.all_again().await;
    }

    pub async fn stop(self) {
        self.stopping.send_replace(true);
        _ = self.task.await;
    }
}

async fn metrics(
    State((hub, scrapers)): State<(Hub, Scrapers)>,
    Extension(peer): Extension<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    scrapers.note(Scraper { address: peer.ip(), user_agent: headers.get(header::USER_AGENT).cloned() });
    ([(header::CONTENT_TYPE, prometheus::CONTENT_TYPE)], prometheus::render(&hub.status())).into_response()
}

/// The open connections, oldest first, each with the size of its latest answer.
type Connections = Arc<Mutex<VecDeque<(AbortHandle, u64)>>>;

/// Makes one answer at a time, and closes other connections until the answers that may be unread fit into the limit.
async fn limit_memory(State(connections): State<Connections>, request: Request, next: Next) -> Response {
    let mut connections = connections.lock().await;
    let response = next.run(request).await;
    let size = response.body().size_hint().lower();
    let mut held = size;
    for (task, answer_bytes) in connections.iter_mut().rev().filter(|(task, _)| !task.is_finished()) {
        if task.id() == tokio::task::id() {
            *answer_bytes = size;
        } else if *answer_bytes > SMALL_ANSWER_BYTES && held + *answer_bytes > ANSWERS_BYTES {
            task.abort();
        } else {
            held += *answer_bytes;
        }
    }
    // Lets the closed connections free their answers before the next is made.
    tokio::task::yield_now().await;
    response
}

async fn accept(listener: TcpListener, routes: Router, mut stop: watch::Receiver<bool>) {
    let mut tasks = JoinSet::new();
    let connections = Connections::default();
    let routes = routes.layer(middleware::from_fn_with_state(connections.clone(), limit_memory));
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => {
                    let routes = routes.clone().layer(Extension(peer));
                    let mut by_age = connections.lock().await;
                    by_age.retain(|(task, _)| !task.is_finished());
                    let excess = (by_age.len() + 1).saturating_sub(CONNECTIONS);
                    by_age.drain(..excess).for_each(|(task, _)| task.abort());
                    by_age.push_back((tasks.spawn(answer(stream, routes, stop.clone())), 0));
                }
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
            Some(_) = tasks.join_next() => {}
            _ = stop.changed() => break,
        }
    }
    drop(listener);
    _ = tokio::time::timeout(FINISH_WITHIN, async { while tasks.join_next().await.is_some() {} }).await;
}

async fn answer(stream: TcpStream, routes: Router, mut stop: watch::Receiver<bool>) {
    let (stream, service) = (TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = pin!(http1::Builder::new().max_buf_size(REQUEST_BYTES).serve_connection(stream, service));
    tokio::select! {
        _ = &mut connection => return,
        _ = stop.changed() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}
