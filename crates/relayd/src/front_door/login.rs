//! From an upgrade request to a client on a shard.

use std::net::SocketAddr;

use relayd_common::limits::derp::REFUSAL_HOLD;
use relayd_derp::Close;
use relayd_derp::login::{Login, health, put_greeting};
use relayd_runtime::{Handover, HandshakeStream};
use relayd_sessions::Traits;
use relayd_wire::derp::PROTOCOL_VERSION;
use relayd_wire::key::SecretKey;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use super::request::Upgrade;
use super::{FrontDoor, close_reason, within};
use crate::Applicant;
use crate::admission::{self, Decision};
use crate::context::Context;
use crate::derp::Arrival;

pub(super) async fn run(
    door: &FrontDoor,
    mut stream: HandshakeStream,
    upgrade: Upgrade,
    address: SocketAddr,
    deadline: Instant,
) -> Result<(), Close> {
    let context = &door.context;
    let login = within(deadline, exchange_keys(&mut stream, upgrade, &context.identity.key)).await?;
    let applicant = Applicant { key: login.key, address };
    let mesh_peer = context.mesh.accepts(login.info.mesh_key.as_ref());
    let traits = Traits { mesh_peer, prober: login.info.is_prober, ..Traits::default() };
    let decision = match mesh_peer {
        true => crate::Verdict::admit().0,
        false => within(deadline, async { Ok(admission::decide(context, applicant).await) }).await?,
    };
    match decision {
        Decision::Admit { tenant } => {
            let mut welcome = login.welcome();
            let handover = within(deadline, hand_over(context, stream, &mut welcome)).await?;
            let account = context.table.account(login.key, tenant);
            context.derp.place(Arrival { handover, account, address, welcome, traits, uplink: None }).await
        }
        Decision::Refuse { why } => {
            tracing::info!(key = %login.key, %address, ?why, "client refused");
            // Any frame resets a stock client's back-off, so an explanation must come with a wait.
            if let Ok(_held) = door.refusals.try_acquire() {
                let _ = timeout(REFUSAL_HOLD, explain(&mut stream, &why)).await;
            }
            Err(Close::Refused)
        }
    }
}

async fn hand_over(
    context: &Context,
    stream: HandshakeStream,
    welcome: &mut Vec<u8>,
) -> Result<Handover, Close> {
    match context.ktls.as_ref().and_then(|offload| offload.kernel_for(&stream)) {
        // Boxed, so that other logins do not pay for its size.
        Some(kernel) => Box::pin(stream.hand_over_to_kernel(kernel, welcome)).await,
        None => stream.hand_over().await,
    }
    .map_err(close_reason)
}

async fn exchange_keys(
    stream: &mut HandshakeStream,
    upgrade: Upgrade,
    key: &SecretKey,
) -> Result<Login, Close> {
    stream.consume(upgrade.head_len);
    let mut opening = Vec::new();
    if !upgrade.fast_start {
        let public = hex::encode(key.node_key().as_bytes());
        opening = format!(
            "HTTP/1.1 101 Switching Protocols\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\
             Derp-Version: {PROTOCOL_VERSION}\r\nDerp-Public-Key: {public}\r\n\r\n"
        )
        .into_bytes();
    }
    put_greeting(&mut opening, &key.node_key());
    stream.write_all(&opening).await.map_err(close_reason)?;
    stream.flush().await.map_err(close_reason)?;
    loop {
        if let Some((login, length)) = Login::read(stream.buffered(), key)? {
            stream.consume(length);
            return Ok(login);
        }
        stream.fill().await.map_err(close_reason)?;
    }
}

/// Says why, and then waits for the client to leave.
async fn explain(stream: &mut HandshakeStream, why: &str) -> std::io::Result<()> {
    stream.write_all(&health(why)).await?;
    loop {
        stream.consume(usize::MAX);
        stream.fill().await?;
    }
}
