//! Decides which connections leave their encryption to the kernel.

use std::net::IpAddr;
use std::sync::Arc;

use relayd_common::limits::ktls::RECORDS_PER_KEY;
use relayd_runtime::{HandshakeStream, KernelTls, card_offloads_tls};
use rustls::ServerConfig;

use crate::{Error, ErrorKind};

const FIX: &str = "Run `modprobe tls` on the host, which needs a kernel built with CONFIG_TLS";

/// Whether the kernel encrypts DERP connections once they have logged in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ktls {
    /// Only those that a network card will encrypt.
    #[default]
    Auto,
    /// All whose cipher the kernel has. Fail to start if it has no TLS.
    On,
    /// None.
    Off,
}

pub(crate) struct Offload {
    kernel: KernelTls,
    /// The addresses of the cards that offload TLS. `None` takes connections to any address.
    cards: Option<Vec<IpAddr>>,
}

impl Offload {
    /// Logs what will be in use. Only if that may be the kernel does it let `tls` give out keys.
    pub fn prepare(choice: Ktls, tls: Option<&mut Arc<ServerConfig>>) -> Result<Option<Self>, Error> {
        let offload = match (choice, &tls) {
            (Ktls::On, None) => {
                let message =
                    "ktls is on, but DERP or its TLS is off: turn those on, or set ktls to auto or off";
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            (_, None) => None,
            (Ktls::On, _) => Some(Self::everywhere()?),
            (Ktls::Auto, _) => Self::on_cards(),
            (Ktls::Off, _) => {
                tracing::info!("TLS runs in rustls, because ktls is off");
                None
            }
        };
        if let (Some(_), Some(tls)) = (&offload, tls) {
            Arc::make_mut(tls).enable_secret_extraction = true;
        }
        Ok(offload)
    }

    fn everywhere() -> Result<Self, Error> {
        let kernel = KernelTls::probe(RECORDS_PER_KEY).map_err(|error| {
            let message = format!("kernel TLS is not available: {error}. {FIX}, or set ktls to auto or off.");
            Error::new(ErrorKind::System, message)
        })?;
        tracing::info!(key_updates = kernel.rekeys(), "TLS runs in the kernel");
        Ok(Self { kernel, cards: None })
    }

    fn on_cards() -> Option<Self> {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let cards: Vec<_> =
            interfaces.iter().filter(|card| card_offloads_tls(&card.name)).map(|card| card.ip()).collect();
        if cards.is_empty() {
            tracing::info!("TLS runs in rustls, because no network card offloads it");
            return None;
        }
        let kernel = KernelTls::probe(RECORDS_PER_KEY).inspect_err(|error| {
            tracing::warn!("TLS runs in rustls: a card offloads it, but the kernel cannot: {error}. {FIX}.");
        });
        let kernel = kernel.ok()?.only_for_cards();
        tracing::info!(addresses = ?cards, "TLS 1.2 with AES-GCM runs on the network card, and the rest in rustls");
        Some(Self { kernel, cards: Some(cards) })
    }

    pub fn kernel_for(&self, stream: &HandshakeStream) -> Option<&KernelTls> {
        let carries = |cards: &Vec<_>| stream.local_ip().is_ok_and(|address| cards.contains(&address));
        self.cards.as_ref().is_none_or(carries).then_some(&self.kernel)
    }
}
