//! Whether and when to try again, as the SDK decides it.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// However long a server asks for.
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(3600);
const NEVER_RETRIED: [u16; 11] = [400, 401, 402, 403, 404, 409, 410, 413, 415, 422, 501];
/// For how long a 404 is put down to a proxy whose server is away.
const PROXY_PATIENCE: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Query,
    Upsert,
    Stream,
}

/// `failing_for` is the time since the request was first tried.
pub fn is_retried(operation: Operation, status: u16, headers: &HeaderMap, failing_for: Duration) -> bool {
    match (operation, status) {
        (Operation::Upsert, 409) => true,
        (Operation::Stream, 404) => !headers.contains_key("x-wandb-server") && failing_for < PROXY_PATIENCE,
        _ => status >= 400 && !NEVER_RETRIED.contains(&status),
    }
}

/// The wait after a request has failed `earlier_failures` times before. `jitter` is from 0 to 1.
pub fn back_off(earlier_failures: u32, jitter: f64) -> Duration {
    (FIRST_WAIT * (1 << earlier_failures.min(16))).mul_f64(1.0 + jitter / 4.0).min(LONGEST_WAIT)
}

/// `Retry-After`, in seconds or as a date. The least wait keeps a server that says 0 from being flooded.
pub fn asked_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let until_date = || {
        let date = httpdate::parse_http_date(headers.get(RETRY_AFTER)?.to_str().ok()?).ok()?;
        Some(date.duration_since(now).unwrap_or_default())
    };
    let seconds = number(headers, RETRY_AFTER.as_str()).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(until_date).map(|wait| wait.clamp(Duration::from_millis(100), LONGEST_ASKED_WAIT))
}

/// The gap between requests that makes the rest of the server's quota last until it is renewed.
pub fn pace(headers: &HeaderMap) -> Duration {
    let quota = number(headers, "ratelimit-reset").zip(number(headers, "ratelimit-remaining"));
    let gap = quota.and_then(|(reset, remaining)| Duration::try_from_secs_f64(reset / remaining.max(1.0)).ok());
    gap.unwrap_or_default().min(LONGEST_WAIT)
}

fn number(headers: &HeaderMap, name: &str) -> Option<f64> {
    headers.get(name)?.to_str().ok()?.trim().parse().ok()
}
