//! Every call into a rustls connection.

use std::io;
use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::kernel::KernelConnection;
use rustls::pki_types::ServerName;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, EncryptError};
use rustls::{ClientConfig, ExtractedSecrets, ServerConfig, SupportedCipherSuite};

/// TLS bytes that wait for the rest of their record or handshake message.
pub(crate) const TLS_PARTIAL_BYTES: usize = 80 << 10;
/// TLS replies, such as key updates, that wait to be written.
const TLS_REPLY_BYTES: usize = 64 << 10;

/// The most that a record adds to its plaintext, and the most plaintext that it holds.
const RECORD_OVERHEAD: usize = 29;
const RECORD_PLAINTEXT: usize = 1 << 14;
const RECORD_HEADER: usize = 5;

/// The relay is a client only on its links to mesh peers.
#[expect(clippy::large_enum_variant, reason = "the large one is the common one, and is boxed with its owner")]
enum Connection {
    Server(UnbufferedServerConnection),
    Client(Box<UnbufferedClientConnection>),
}

/// Evaluates `$body` for whichever side it is. rustls gives the two the same methods and no common trait.
macro_rules! on_either_side {
    ($connection:expr, |$side:ident| $body:expr) => {
        match $connection {
            Connection::Server($side) => $body,
            Connection::Client($side) => $body,
        }
    };
}

/// One side of a TLS connection. When idle it holds no buffer.
pub(crate) struct Tls {
    connection: Connection,
    /// Received bytes that rustls has not finished with. They must lead the next input.
    pub partial: Vec<u8>,
    /// Records that rustls made by itself. They must be written before anything encrypted later.
    pub replies: Vec<u8>,
    /// Whether the peer has sent close_notify.
    pub closed: bool,
    /// Set after a bad record. The input that rustls holds offsets into is then gone, so it must not be called.
    failed: bool,
}

impl Tls {
    pub fn server(config: Arc<ServerConfig>) -> io::Result<Box<Self>> {
        Ok(Self::new(Connection::Server(UnbufferedServerConnection::new(config).map_err(invalid)?)))
    }

    pub fn client(config: Arc<ClientConfig>, host: &str) -> io::Result<Box<Self>> {
        let name = ServerName::try_from(host.to_owned()).map_err(invalid)?;
        Ok(Self::new(Connection::Client(
            UnbufferedClientConnection::new(config, name).map_err(invalid)?.into(),
        )))
    }

    fn new(connection: Connection) -> Box<Self> {
        Box::new(Self { connection, partial: Vec::new(), replies: Vec::new(), closed: false, failed: false })
    }

    #[inline]
    pub fn buffered(&self) -> usize {
        self.partial.capacity() + self.replies.capacity()
    }

    pub fn is_handshaking(&self) -> bool {
        on_either_side!(&self.connection, |connection| connection.is_handshaking())
    }

    pub fn application_protocol(&self) -> Option<&[u8]> {
        on_either_side!(&self.connection, |connection| connection.alpn_protocol())
    }

    pub fn suite(&self) -> Option<SupportedCipherSuite> {
        on_either_side!(&self.connection, |connection| connection.negotiated_cipher_suite())
    }

    /// How many bytes may be read without passing the end of a record that has begun to arrive.
    pub fn rest_of_record(&self) -> usize {
        match self.partial[..] {
            [] => 0,
            [_, _, _, high, low, ref body @ ..] => {
                usize::from(u16::from_be_bytes([high, low])).saturating_sub(body.len())
            }
            _ => RECORD_HEADER - self.partial.len(),
        }
    }

    #[cfg_attr(target_env = "musl", expect(dead_code))]
    pub fn into_kernel(self) -> io::Result<(ExtractedSecrets, KernelConnection<ServerConnectionData>)> {
        match self.connection {
            Connection::Server(connection) => connection.dangerous_into_kernel_connection().map_err(invalid),
            Connection::Client(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// The room that `length` bytes of plaintext take once encrypted.
    pub fn encrypted_len(length: usize) -> usize {
        length + length.div_ceil(RECORD_PLAINTEXT) * RECORD_OVERHEAD
    }

    /// Handles every whole record in `input`, and returns how many bytes of it are done with.
    #[inline]
    pub fn decrypt(&mut self, input: &mut [u8], on_plaintext: impl FnMut(&[u8])) -> io::Result<usize> {
        self.check_usable()?;
        self.read_records(input, on_plaintext).inspect_err(|_| self.failed = true)
    }

    #[inline]
    fn check_usable(&self) -> io::Result<()> {
        if self.failed { Err(invalid("the connection has failed")) } else { Ok(()) }
    }

    #[inline]
    fn read_records(&mut self, input: &mut [u8], mut on_plaintext: impl FnMut(&[u8])) -> io::Result<usize> {
        let length = input.len();
        let mut done = 0;
        on_either_side!(&mut self.connection, |connection| loop {
            let status = connection.process_tls_records(&mut input[done..]);
            done += status.discard;
            match status.state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(record) = traffic.next_record() {
                        let record = record.map_err(invalid)?;
                        done += record.discard;
                        on_plaintext(record.payload);
                    }
                }
                Ok(ConnectionState::EncodeTlsData(reply)) => append_reply(reply, &mut self.replies)?,
                Ok(ConnectionState::TransmitTlsData(transmit)) => transmit.done(),
                Ok(ConnectionState::PeerClosed) => self.closed = true,
                Ok(_) if length - done > TLS_PARTIAL_BYTES => {
                    return Err(invalid("a TLS message is too long"));
                }
                Ok(_) => return Ok(done),
                Err(error) => {
                    // The alert tells the peer why.
                    if let Ok(ConnectionState::EncodeTlsData(alert)) =
                        connection.process_tls_records(&mut input[done..]).state
                    {
                        append_reply(alert, &mut self.replies)?;
                    }
                    return Err(invalid(error));
                }
            }
        })
    }

    /// Writes any replies and then the records for `plaintexts` to `out` from `at` on, and cuts `out` off after
    /// them. What `out` holds beyond `at` is overwritten, which spares clearing it.
    #[inline]
    pub fn encrypt<'a>(
        &mut self,
        plaintexts: impl Iterator<Item = &'a [u8]>,
        out: &mut Vec<u8>,
        at: usize,
    ) -> io::Result<()> {
        self.write(plaintexts, false, out, at)
    }

    /// Appends any replies and close_notify to `out`.
    pub fn close(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        self.write(std::iter::empty(), true, out, out.len())
    }

    #[inline]
    fn write<'a>(
        &mut self,
        plaintexts: impl Iterator<Item = &'a [u8]>,
        close: bool,
        out: &mut Vec<u8>,
        mut at: usize,
    ) -> io::Result<()> {
        self.check_usable()?;
        on_either_side!(&mut self.connection, |connection| loop {
            // rustls may hold offsets into the partial input, so it must see that even to write.
            match connection.process_tls_records(&mut self.partial).state.map_err(invalid)? {
                ConnectionState::WriteTraffic(mut traffic) => {
                    if !self.replies.is_empty() {
                        out.truncate(at);
                        out.extend(std::mem::take(&mut self.replies));
                        at = out.len();
                    }
                    for plaintext in plaintexts {
                        let room = Self::encrypted_len(plaintext.len());
                        at += write_records(out, at, room, |space| traffic.encrypt(plaintext, space))?;
                    }
                    if close {
                        at += write_records(out, at, 0, |space| traffic.queue_close_notify(space))?;
                    }
                    out.truncate(at);
                    return Ok(());
                }
                ConnectionState::EncodeTlsData(reply) => append_reply(reply, &mut self.replies)?,
                ConnectionState::TransmitTlsData(transmit) => transmit.done(),
                _ => return Err(io::ErrorKind::NotConnected.into()),
            }
        })
    }
}

/// Runs `write` on at least `room` bytes of `out`, and on more if a key update needs them.
#[inline]
fn write_records(
    out: &mut Vec<u8>,
    at: usize,
    mut room: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, EncryptError>,
) -> io::Result<usize> {
    loop {
        if out.len() < at + room {
            out.resize(at + room, 0);
        }
        match write(&mut out[at..]) {
            Err(EncryptError::InsufficientSize(short)) if short.required_size > room => {
                room = short.required_size
            }
            outcome => return outcome.map_err(invalid),
        }
    }
}

fn append_reply<Side>(mut reply: EncodeTlsData<'_, Side>, replies: &mut Vec<u8>) -> io::Result<()> {
    let Err(EncodeError::InsufficientSize(short)) = reply.encode(&mut []) else { return Ok(()) };
    let at = replies.len();
    if at > TLS_REPLY_BYTES {
        return Err(invalid("the peer asks for TLS replies and does not read them"));
    }
    replies.resize(at + short.required_size, 0);
    reply.encode(&mut replies[at..]).map(drop).map_err(invalid)
}

/// TLS failures, and nothing else in this crate, have the kind `InvalidData`.
pub(crate) fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_record_after_half_a_message_leaves_only_errors() {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let certificates = Arc::new(rustls::server::ResolvesServerCertUsingSni::new());
        let mut tls =
            Tls::server(Arc::new(config.with_no_client_auth().with_cert_resolver(certificates))).unwrap();
        let mut input = [[22, 3, 3, 0, 2, 1, 0], [99, 3, 3, 0, 2, 0, 0]].concat();
        assert!(tls.decrypt(&mut input, |_| {}).is_err());
        assert!(tls.close(&mut Vec::new()).is_err() && tls.decrypt(&mut [], |_| {}).is_err());
    }
}
