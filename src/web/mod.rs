//! The read-only HTTP side: metrics, health, the API and the status page.

mod unsent;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet};

use crate::export::prometheus;
use crate::hub::Hub;
use crate::page;

/// Beyond these the oldest is closed, so that clients that never finish or never read cannot lock out a scrape.
const CONNECTIONS: usize = 64;
const REQUEST_BYTES: usize = 64 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For answers that are under way at shutdown.
const FINISH_WITHIN: Duration = Duration::from_millis(300);

pub async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; give another --listen"))
}

pub struct Server {
    scraped: Arc<Notify>,
    stopping: watch::Sender<bool>,
    task: JoinHandle<()>,
}

impl Server {
    pub fn start(listener: TcpListener, hub: &Hub) -> Server {
        let scraped = Arc::new(Notify::new());
        let routes = Router::new()
            .route("/metrics", get(metrics).with_state((hub.clone(), scraped.clone())))
            .route("/healthz", get(async || "ok\n"))
            .route("/api/v1/runs", get(async |State(hub): State<Hub>| Json(hub.status())).with_state(hub.clone()))
            .merge(page::routes(hub))
            .layer(axum::middleware::map_response_with_state(unsent::Unsent::default(), unsent::bound));
        let (stopping, stop) = watch::channel(false);
        Server { scraped, stopping, task: tokio::spawn(accept(listener, routes, stop)) }
    }

    pub async fn next_scrape(&self) {
        self.scraped.notified().await;
    }

    pub async fn stop(self) {
        self.stopping.send_replace(true);
        _ = self.task.await;
    }
}

async fn metrics(State((hub, scraped)): State<(Hub, Arc<Notify>)>) -> Response {
    scraped.notify_waiters();
    match prometheus::render(&hub.status()) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::CONTENT_TYPE)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn accept(listener: TcpListener, routes: Router, mut stop: watch::Receiver<bool>) {
    let mut tasks = JoinSet::new();
    let mut by_age = VecDeque::<AbortHandle>::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    by_age.retain(|task| !task.is_finished());
                    by_age.drain(..(by_age.len() + 1).saturating_sub(CONNECTIONS)).for_each(|task| task.abort());
                    by_age.push_back(tasks.spawn(answer(stream, routes.clone(), stop.clone())));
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
