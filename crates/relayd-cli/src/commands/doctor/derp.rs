//! Admission, and a packet between two clients.

use std::io;

use relayd_dial::{Error, FrameReader, Transport, login};
use relayd_wire::derp::{ClientInfo, MAGIC, kind, put_frame, split_key};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};
use relayd_wire::status::{CHECK_FAILED, Guests, Status, VERIFIER_DOWN};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use super::connect::{Approach, DOCTOR_WAIT};
use super::report::Report;
use crate::commands::admin::Admin;
use crate::options::Options;

/// A whole WireGuard packet, so that a path that loses large ones fails.
const PACKET_BYTES: usize = 1400;

pub struct Client {
    pub key: NodeKey,
    pub server: NodeKey,
    pub allocator: Option<DiscoKey>,
    stream: Transport,
    frames: FrameReader,
    /// What the server last said is wrong.
    health: Option<String>,
}

impl Client {
    async fn log_in(route: &Approach, key: &SecretKey) -> Result<Self, Error> {
        let (mut stream, early) = route.open().await?;
        let welcome = login(&mut stream, early, key, &ClientInfo::current()).await?;
        let server = welcome.server_key;
        let allocator = welcome.info.allocator;
        let frames = FrameReader::new(welcome.early);
        Ok(Self { key: key.node_key(), server, allocator, stream, frames, health: None })
    }

    pub async fn send(&mut self, to: NodeKey, packet: &[u8]) -> io::Result<()> {
        let mut frame = Vec::new();
        put_frame(&mut frame, kind::SEND_PACKET, [to.as_bytes(), packet]);
        timeout(DOCTOR_WAIT, async { self.stream.write_all(&frame).await.and(self.stream.flush().await) })
            .await?
    }

    pub async fn receive(&mut self, from: NodeKey) -> io::Result<Vec<u8>> {
        let next = async {
            loop {
                let frame = self.frames.read(&mut self.stream).await?;
                match (frame.kind, split_key(frame.body)) {
                    (kind::RECV_PACKET, Some((sender, packet))) if sender == from => {
                        return Ok(packet.to_vec());
                    }
                    (kind::HEALTH, _) => self.health = Some(String::from_utf8_lossy(frame.body).into_owned()),
                    _ => {}
                }
            }
        };
        timeout(DOCTOR_WAIT, next).await?
    }
}

/// Whether the route ends at the local relay, by the key in the server's greeting.
pub async fn leads_here(report: &mut Report, route: &Approach, status: &Status) -> bool {
    let greeting = async {
        let (mut stream, early) = route.open().await.ok()?;
        let mut frames = FrameReader::new(early);
        Some(split_key(frames.read(&mut stream).await.ok()?.body.strip_prefix(MAGIC)?)?.0)
    };
    // If there is no greeting, the login will say why.
    let Ok(Some(other)) = timeout(DOCTOR_WAIT, greeting).await else { return true };
    match (other == status.server_key, status.mesh.iter().any(|link| link.state == "up")) {
        (true, _) => return true,
        (false, true) => {
            report.pass("server key", "the name is shared in the region, so the next steps dial this relay")
        }
        (false, false) => report
            .fail("server key", "the name leads to another DERP server. Check DNS and any port forward."),
    }
    false
}

/// Returns a client that is logged in, if any key gets in.
pub async fn check(
    report: &mut Report,
    route: &Approach,
    keys: Vec<SecretKey>,
    local: Option<&Local>,
) -> Option<Client> {
    let (mut sender, second_key) = check_admission(report, route, keys, local).await?;
    let mut receiver = match second_key {
        Some(key) => Some(report.unless_failed("packet", Client::log_in(route, &key).await)?),
        None => None,
    };
    let between = if receiver.is_some() { "between two clients" } else { "from the key to itself" };
    let packet = rand::random_iter().take(PACKET_BYTES).collect::<Vec<u8>>();
    let start = Instant::now();
    let from = sender.key;
    let to = receiver.as_ref().unwrap_or(&sender).key;
    let sent = sender.send(to, &packet).await;
    let receiver = receiver.as_mut().unwrap_or(&mut sender);
    match (sent.and(receiver.receive(from).await), &receiver.health) {
        (Ok(arrived), _) if arrived == packet => {
            report.pass("packet", format!("{PACKET_BYTES} bytes {between} in {:.1?}", start.elapsed()));
        }
        (Ok(_), _) => report.fail("packet", "it arrived changed. Check any proxy in front of the relay."),
        (Err(_), Some(health)) => report.fail("packet", format!("none arrived. The server says: {health}")),
        (Err(cause), None) => report.fail(
            "packet",
            format!("none arrived: {cause}. If several servers share this address, they must be meshed."),
        ),
    }
    Some(sender)
}

/// Returns a client, and another key that should get in too.
async fn check_admission(
    report: &mut Report,
    route: &Approach,
    given: Vec<SecretKey>,
    local: Option<&Local>,
) -> Option<(Client, Option<SecretKey>)> {
    let mut client = None;
    let mut second = given.get(1).cloned();
    let how = if let Some(key) = given.first() {
        client = Some(report.unless_failed("admission", Client::log_in(route, key).await)?);
        format!("{} is admitted", key.node_key())
    } else {
        match Client::log_in(route, &SecretKey::generate()).await {
            Ok(stranger) => {
                client = Some(stranger);
                second = Some(SecretKey::generate());
                "a new key is admitted".to_owned()
            }
            Err(Error::Refused(why)) if why == VERIFIER_DOWN => {
                let fix = "Check the verify URL or tailscaled; the relay's log says what it answers.";
                return report
                    .unless_failed("admission", Err(format!("the relay's verifier is down. {fix}")));
            }
            Err(Error::Refused(why)) if why != CHECK_FAILED => "private: a new key is refused".to_owned(),
            Err(error) if error.is_hang_up() && local.is_none() => {
                report.warn(
                    "admission",
                    "the server hung up on a new key, as a private derper does. Give --client-key.",
                );
                return None;
            }
            Err(error) => return report.unless_failed("admission", Err(error)),
        }
    };
    if let (None, Some(local)) = (&client, local) {
        let [first, other] = report.unless_failed("admission", guest_keys(local).await)?;
        client = Some(report.unless_failed("admission", Client::log_in(route, &first).await)?);
        second = Some(other);
    }
    report.pass("admission", how);
    if client.is_none() {
        report.skip(
            "packet",
            "it needs a key that is admitted: give --client-key, or run this on the relay's host",
        );
    }
    Some((client?, second))
}

async fn guest_keys(local: &Local) -> Result<[SecretKey; 2], String> {
    let Guests { private_keys: [first, second], .. } = local.admin.post("/v1/guests", String::new()).await?;
    let parse =
        |text: String| text.parse().map_err(|cause| format!("the relay's guest key is wrong: {cause}"));
    Ok([parse(first)?, parse(second)?])
}

/// The relay on this host, whose admin listener answers.
pub struct Local {
    pub admin: Admin,
    pub status: Status,
}

impl Local {
    pub async fn find(options: &Options) -> Result<Self, String> {
        let admin = Admin::of(options)?;
        Ok(Self { status: admin.get("/v1/status").await?, admin })
    }
}
