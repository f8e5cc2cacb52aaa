//! What the kernel's TLS can do, and giving it a connection's keys.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ktls::{CompatibleCiphers, CryptoInfo};
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_256_GCM_SHA384;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{ConnectionTrafficSecrets, SupportedCipherSuite};

use crate::ktls_sys::{self, Direction};
use crate::tls::{Tls, invalid};

/// Asking the kernel, at start, which ciphers it has.
const PROBE: Duration = Duration::from_secs(10);

/// The kernel's TLS, as a probe found it.
pub struct KernelTls {
    ciphers: CompatibleCiphers,
    rekeys: bool,
    records_per_key: u64,
}

impl KernelTls {
    /// Fails if the kernel has no TLS. A connection will write about `records_per_key` under one AES-GCM key.
    pub fn probe(records_per_key: u64) -> io::Result<Self> {
        let rekeys = probe_rekey()?;
        // The caller's thread may be in a runtime already.
        let probe = std::thread::Builder::new().spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async { tokio::time::timeout(PROBE, CompatibleCiphers::new()).await? })
        })?;
        let ciphers = probe.join().unwrap_or_else(|_| Err(io::Error::other("the probe failed")))?;
        Ok(Self { ciphers, rekeys, records_per_key })
    }

    /// Whether a TLS 1.3 connection can change keys, as from Linux 6.14 on.
    pub fn rekeys(&self) -> bool {
        self.rekeys
    }

    /// Keeps to what Linux passes on to a network card: TLS 1.2 with AES-GCM.
    pub fn only_for_cards(mut self) -> Self {
        self.ciphers.tls13 = Default::default();
        self.ciphers.tls12.chacha20_poly1305 = false;
        self
    }

    pub(crate) fn has(&self, suite: SupportedCipherSuite) -> bool {
        self.ciphers.is_compatible(suite)
    }

    /// `socket` has the TLS layer attached, and `tls` is between records in both directions.
    pub(crate) fn take_over(&self, socket: BorrowedFd<'_>, tls: Tls) -> io::Result<Keys> {
        let (secrets, schedule) = tls.into_kernel()?;
        let suite = schedule.negotiated_cipher_suite();
        let info_len = install(socket, Direction::Write, suite, secrets.tx)?;
        install(socket, Direction::Read, suite, secrets.rx)?;
        let (limit, rekeys) = match suite {
            SupportedCipherSuite::Tls12(suite) => (suite.common.confidentiality_limit, false),
            SupportedCipherSuite::Tls13(suite) => (suite.common.confidentiality_limit, self.rekeys),
        };
        let record_limit = if limit == u64::MAX { limit } else { limit.min(self.records_per_key) };
        Ok(Keys { schedule, info_len, record_limit, rekeys })
    }
}

/// The source of a connection's next keys.
pub(crate) struct Keys {
    schedule: KernelConnection<ServerConnectionData>,
    info_len: usize,
    record_limit: u64,
    pub rekeys: bool,
}

impl Keys {
    pub fn is_tls13(&self) -> bool {
        self.schedule.negotiated_cipher_suite().tls13().is_some()
    }

    /// Whether the key for writing has reached its limit.
    pub fn are_spent(&self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        Ok(ktls_sys::records_written(socket, self.info_len)? >= self.record_limit)
    }

    pub fn update(&mut self, socket: BorrowedFd<'_>, direction: Direction) -> io::Result<()> {
        let secret = match direction {
            Direction::Read => self.schedule.update_rx_secret(),
            Direction::Write => self.schedule.update_tx_secret(),
        };
        install(socket, direction, self.schedule.negotiated_cipher_suite(), secret.map_err(invalid)?)
            .map(drop)
    }
}

/// Returns the size of the kernel's structure for this cipher.
fn install(
    socket: BorrowedFd<'_>,
    direction: Direction,
    suite: SupportedCipherSuite,
    secret: (u64, ConnectionTrafficSecrets),
) -> io::Result<usize> {
    let info = CryptoInfo::from_rustls(suite, secret).map_err(invalid)?;
    ktls_sys::set_key(socket, direction, &info).map_err(invalid)?;
    Ok(info.size())
}

/// Sets a key on a loopback connection, and says whether the kernel takes a second.
fn probe_rekey() -> io::Result<bool> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let socket = TcpStream::connect_timeout(&listener.local_addr()?, PROBE)?;
    ktls_sys::attach(socket.as_fd())?;
    let set_key = || {
        let secret = ConnectionTrafficSecrets::Aes256Gcm { key: [0; 32].into(), iv: [0; 12].into() };
        install(socket.as_fd(), Direction::Write, TLS13_AES_256_GCM_SHA384, (0, secret))
    };
    set_key()?;
    Ok(set_key().is_ok())
}
