use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

use super::account::password;
use super::retry::{Operation, asked_wait, back_off, is_retried, pace};
use super::sibling::id;

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

#[test]
fn waits_double_from_two_seconds_to_a_minute_with_a_quarter_of_jitter() {
    assert_eq!([0, 1, 2, 4, 5, u32::MAX].map(|n| back_off(n, 0.0).as_secs_f64()), [2.0, 4.0, 8.0, 32.0, 60.0, 60.0]);
    assert_eq!([0, 4, 5].map(|n| back_off(n, 1.0).as_secs_f64()), [2.5, 40.0, 60.0]);
}

#[test]
fn retry_after_is_seconds_or_a_date_and_is_bounded() {
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(784_111_770);
    for (text, seconds) in [
        ("3", Some(3.0)),
        ("0.5", Some(0.5)),
        ("Sun, 06 Nov 1994 08:49:37 GMT", Some(7.0)),
        ("Sun, 06 Nov 1994 08:00:00 GMT", Some(0.1)),
        ("0", Some(0.1)),
        ("1e12", Some(3600.0)),
        ("-1", None),
        ("NaN", None),
        ("soon", None),
    ] {
        assert_eq!(
            asked_wait(&headers(&[("retry-after", text)]), now).map(|wait| wait.as_secs_f64()),
            seconds,
            "{text}"
        );
    }
}

#[test]
fn the_rest_of_a_quota_is_spread_over_its_time() {
    let gap = |remaining, reset| pace(&headers(&[("ratelimit-remaining", remaining), ("ratelimit-reset", reset)]));
    assert_eq!(
        [gap("5", "10"), gap("0", "10"), gap("0", "9999"), gap("1", "-1")].map(|gap| gap.as_secs()),
        [2, 10, 60, 0]
    );
}

#[test]
fn the_statuses_that_the_sdk_retries_are_retried() {
    let retried =
        |operation, status| is_retried(operation, status, &headers(&[("x-wandb-server", "1")]), Duration::ZERO);
    assert!([408, 429, 500, 502, 503, 504].into_iter().all(|status| retried(Operation::Stream, status)));
    assert!(
        ![200, 302, 400, 401, 403, 404, 409, 413, 501].into_iter().any(|status| retried(Operation::Stream, status))
    );
    assert!(retried(Operation::Upsert, 409));
    let from_a_proxy = |hours| is_retried(Operation::Stream, 404, &HeaderMap::new(), Duration::from_hours(hours));
    assert_eq!([1, 3].map(from_a_proxy), [true, false]);
}

#[test]
fn netrc_gives_the_password_of_its_own_host_alone() {
    for (netrc, key) in [
        ("machine a:1\n  login user\n  password k\n", Some("k")),
        ("machine b password x machine a:1 login password password 'k' # password y", Some("k")),
        ("machine a:1 password old\r\n# machine b\r\nmachine a:1 password \"k\"\r\n", Some("k")),
        ("machine a password x", None),
        ("machine a:1 login user\ndefault password x", None),
        ("machine a:1 password", None),
    ] {
        assert_eq!(password(netrc, "a:1"), key, "{netrc}");
    }
}

/// Computed with another implementation of FNV-1a. An id that changed would no longer resume its run.
#[test]
fn ids_stay_as_they_are() {
    assert_eq!(id("llama-8b", "g"), "mfud-45a10b97fdb55af1");
    assert_ne!(id("ab", "c"), id("a", "bc"));
}
