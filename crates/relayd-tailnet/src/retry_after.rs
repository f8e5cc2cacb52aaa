//! The `Retry-After` of a busy server.

use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};
use relayd_common::limits::tailnet::{RETRY_AFTER_DEFAULT, RETRY_AFTER_MAX};

/// Follows `controlclient.parseRateLimitError`. `None` leaves the wait to the usual back-off.
pub fn of(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let asked = text.and_then(|text| parse(text, SystemTime::now()));
    match status {
        StatusCode::TOO_MANY_REQUESTS => {
            asked.or_else(|| Some(RETRY_AFTER_DEFAULT.mul_f32(rand::random_range(0.5..1.0))))
        }
        StatusCode::SERVICE_UNAVAILABLE => asked,
        _ => None,
    }
}

fn parse(text: &str, now: SystemTime) -> Option<Duration> {
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok()?,
    };
    (!wait.is_zero()).then(|| wait.min(RETRY_AFTER_MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_seconds_or_a_date_and_is_bounded() {
        for (text, seconds) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 1970 00:02:00 GMT", Some(60)),
            ("18446744073709551615", Some(3600)),
            ("Thu, 01 Jan 1970 00:00:30 GMT", None),
            ("0", None),
            ("-1", None),
            ("soon", None),
        ] {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
            assert_eq!(parse(text, now), seconds.map(Duration::from_secs), "{text}");
        }
    }
}
