//! Who scrapes `/metrics`, so that a daemon that drains can wait for each of them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use axum::http::HeaderValue;
use tokio::sync::watch;

/// Beyond these the one that has been away longest is forgotten.
const SCRAPERS: usize = 16;
/// One that has been away for longer is not waited for.
const REGULAR_WITHIN: Duration = Duration::from_secs(120);

#[derive(PartialEq)]
pub struct Scraper {
    pub address: IpAddr,
    pub user_agent: Option<HeaderValue>,
}

/// Each with its latest scrape, oldest first.
#[derive(Clone, Default)]
pub struct Scrapers(watch::Sender<VecDeque<(Scraper, Instant)>>);

impl Scrapers {
    pub fn note(&self, scraper: Scraper) {
        self.0.send_modify(|seen| {
            seen.retain(|(known, _)| *known != scraper);
            seen.drain(..seen.len().saturating_sub(SCRAPERS - 1));
            seen.push_back((scraper, Instant::now()));
        });
    }

    /// Waits for a scrape from each regular scraper, or from anyone if there is none.
    pub async fn all_again(&self) {
        let start = Instant::now();
        let is_due = |latest: Instant| latest < start && start - latest < REGULAR_WITHIN;
        let done = |seen: &VecDeque<(Scraper, Instant)>| {
            seen.back().is_some_and(|&(_, latest)| latest >= start) && !seen.iter().any(|&(_, latest)| is_due(latest))
        };
        _ = self.0.subscribe().wait_for(done).await;
    }
}
