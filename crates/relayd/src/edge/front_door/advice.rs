//! Tells the operator about connections that point to a wrong setting, here or in a proxy.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;
use relayd_common::limits::front_door::ADVICE_PAUSE;
use relayd_common::{Moment, Reason};
use relayd_derp::Close;

/// When each reason was last logged. Anyone can cause them, so each is logged rarely.
#[derive(Default)]
pub(super) struct Advice(Mutex<BTreeMap<usize, Moment>>);

impl Advice {
    pub fn give(&self, reason: Close, address: SocketAddr, now: Moment) {
        if let Some(text) = text(reason).filter(|_| self.is_due(reason, now)) {
            tracing::warn!(%address, reason = reason.label(), "{text}");
        }
    }

    fn is_due(&self, reason: Close, now: Moment) -> bool {
        let mut logged = self.0.lock();
        let due = logged.get(&reason.index()).is_none_or(|&last| now.since(last) >= ADVICE_PAUSE);
        if due {
            logged.insert(reason.index(), now);
        }
        due
    }
}

fn text(reason: Close) -> Option<&'static str> {
    Some(match reason {
        Close::TlsToPlainPort => {
            "TLS was sent to the DERP listener, which speaks plain HTTP. Make the proxy end TLS and connect \
             with http://, or give the relay a certificate."
        }
        Close::PlainHttpToTlsPort => {
            "something other than TLS was sent to the DERP listener. If a proxy sent it, make that connect \
             with https://, or set tls to off."
        }
        Close::MissingUpgrade => {
            "a request for /derp had no Upgrade header for DERP. If a proxy sent it, make that pass the \
             Upgrade and Connection headers over HTTP/1.1."
        }
        Close::UnexpectedProxyHeader => {
            "a PROXY protocol header came from an address that is not trusted to send one. If that is your \
             proxy, list it in trusted-proxy and set proxy-header to proxy-protocol."
        }
        Close::BadProxyHeader => {
            "a trusted proxy sent no PROXY protocol header, or a malformed one. Turn the PROXY protocol on in \
             the proxy, or take this address out of trusted-proxy."
        }
        Close::MemoryBudget => {
            "a newcomer was turned away, because the memory budget is spent. If the clients are yours, give the \
             relay more memory."
        }
        Close::OpenFileLimit => {
            "a newcomer was turned away, because clients hold every descriptor that they may. Raise the open-file \
             limit (LimitNOFILE)."
        }
        Close::CrowdedOut => {
            "too many connections are logging in at once, so the slowest give way. If they are your clients, give \
             the relay more memory or raise the open-file limit (LimitNOFILE)."
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_is_logged_once_a_minute() {
        let advice = Advice::default();
        let due = |reason, seconds: u64| advice.is_due(reason, Moment::from_micros(seconds * 1_000_000));
        assert_eq!([0, 59, 60, 61].map(|at| due(Close::MissingUpgrade, at)), [true, false, true, false]);
        assert!(due(Close::TlsToPlainPort, 61));
    }
}
