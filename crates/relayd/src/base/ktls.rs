//! Decides which connections leave their encryption to the kernel.

use std::net::IpAddr;
use std::sync::Arc;

use relayd_runtime::{HandshakeStream, KernelTls, WRITES_PER_COUNT, card_offloads_tls};
use relayd_wire::finding::Finding;
use rustls::ServerConfig;

use crate::{Error, ErrorKind, Ktls};

/// Records written under one AES-GCM key. It leaves 256 records for each uncounted write below 2^23, the
/// lowest limit that rustls applies.
const RECORDS_PER_KEY: u64 = (1 << 23) - 256 * WRITES_PER_COUNT as u64;

const FIX: &str = if cfg!(target_env = "musl") {
    "Install a build for glibc, such as the Debian package"
} else {
    "Run `modprobe tls` on the host, which needs a kernel built with CONFIG_TLS"
};

pub(crate) struct Offload {
    kernel: KernelTls,
    /// The addresses of the cards that offload TLS. `None` takes connections to any address.
    cards: Option<Vec<IpAddr>>,
}

fn report(summary: &str, problem: Option<String>) -> Finding {
    match &problem {
        Some(problem) => tracing::warn!("{summary}: {problem}"),
        None => tracing::info!("{summary}"),
    }
    Finding::new("kTLS", summary, problem)
}

impl Offload {
    /// Logs what will be in use. Only if that may be the kernel does it let `tls` give out keys.
    pub fn prepare(choice: Ktls, tls: &mut Arc<ServerConfig>) -> Result<(Option<Self>, Finding), Error> {
        let (offload, condition) = match choice {
            Ktls::On => Self::everywhere()?,
            Ktls::Auto => Self::on_cards(),
            Ktls::Off => (None, report("TLS runs in rustls, because ktls is off", None)),
        };
        if offload.is_some() {
            Arc::make_mut(tls).enable_secret_extraction = true;
        }
        Ok((offload, condition))
    }

    fn everywhere() -> Result<(Option<Self>, Finding), Error> {
        let kernel = KernelTls::probe(RECORDS_PER_KEY).map_err(|error| {
            let message = format!("kernel TLS is not available: {error}. {FIX}, or set ktls to auto or off.");
            Error::new(ErrorKind::System, message).because(error)
        })?;
        let key_updates = if kernel.rekeys() { "with" } else { "without" };
        let condition = report(&format!("TLS runs in the kernel, {key_updates} key updates"), None);
        Ok((Some(Self { kernel, cards: None }), condition))
    }

    fn on_cards() -> (Option<Self>, Finding) {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let cards: Vec<_> =
            interfaces.iter().filter(|card| card_offloads_tls(&card.name)).map(|card| card.ip()).collect();
        if cards.is_empty() {
            return (None, report("TLS runs in rustls, because no network card offloads it", None));
        }
        match KernelTls::probe(RECORDS_PER_KEY) {
            Ok(kernel) => {
                let summary =
                    format!("TLS 1.2 with AES-GCM runs on the card at {cards:?}, and the rest in rustls");
                (Some(Self { kernel: kernel.only_for_cards(), cards: Some(cards) }), report(&summary, None))
            }
            Err(error) => {
                let problem = format!("a card offloads it, but the kernel cannot: {error}. {FIX}.");
                (None, report("TLS runs in rustls", Some(problem)))
            }
        }
    }

    pub fn kernel_for(&self, stream: &HandshakeStream) -> Option<&KernelTls> {
        let carries = |cards: &Vec<_>| stream.local_ip().is_ok_and(|address| cards.contains(&address));
        self.cards.as_ref().is_none_or(carries).then_some(&self.kernel)
    }
}
