//! The upgrade and the login, against scripted servers.
#![cfg(test)]

use relayd_dial::{Error, Step, Welcome, login, upgrade};
use relayd_wire::derp::{ClientInfo, MAGIC, ServerInfo, kind, put_frame, seal_info};
use relayd_wire::key::SecretKey;
use tokio::io::AsyncReadExt;

const SWITCHING: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: DERP\r\n\r\n";

fn key(number: u8) -> SecretKey {
    SecretKey::from_bytes([number; 32])
}

/// The reply and greeting of key 1, and then one more frame.
fn script(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = SWITCHING.to_vec();
    put_frame(&mut bytes, kind::SERVER_KEY, [MAGIC, key(1).node_key().as_bytes()]);
    put_frame(&mut bytes, kind::KEEP_ALIVE, []);
    put_frame(&mut bytes, kind, [body]);
    bytes
}

fn welcome_from(sealer: u8) -> Vec<u8> {
    let shared = key(sealer).shared_with(key(2).node_key().as_bytes());
    script(
        kind::SERVER_INFO,
        &seal_info(&shared, &ServerInfo { version: 2, allocator: None, takes_mesh_key: false }),
    )
}

async fn dial(script: &[u8], cut: usize) -> Result<Welcome, Error> {
    let (first, second) = script.split_at(cut);
    let mut stream = tokio::io::join(first.chain(second), tokio::io::sink());
    let early = upgrade(&mut stream, &"http://relay.example".parse()?).await?;
    login(&mut stream, early, &key(2), &ClientInfo::default()).await
}

#[tokio::test]
async fn keeps_the_bytes_beyond_the_login_wherever_reads_end() {
    let script = [&welcome_from(1)[..], b"more"].concat();
    for cut in 0..script.len() - 4 {
        let Welcome { server_key, info, early } = dial(&script, cut).await.unwrap();
        assert_eq!((server_key, info.version, &early[..]), (key(1).node_key(), 2, &b"more"[..]));
    }
}

#[tokio::test]
async fn a_health_frame_is_a_refusal_whose_text_is_printed_escaped() {
    let error = dial(&script(kind::HEALTH, b"not\nyou"), 0).await.unwrap_err();
    assert!(error.to_string().contains(r"not\nyou"), "{error}");
    assert!(matches!(error, Error::Refused(text) if text == "not\nyou"));
}

#[tokio::test]
async fn names_the_step_and_the_cause() {
    for (script, step, cause) in [
        (b"".to_vec(), Step::Upgrade, "closed"),
        (b"HTTP/1.1 426 Upgrade Required\r\n\r\n".to_vec(), Step::Upgrade, "status 426"),
        (b"SSH-2.0\r\n".to_vec(), Step::Upgrade, "not HTTP"),
        ([&b"HTTP/1.1 101 "[..], &[b'x'; 20_000]].concat(), Step::Upgrade, "is over"),
        ([SWITCHING, &[kind::SERVER_KEY, 0, 0, 0, 0]].concat(), Step::Login, "not a server key"),
        (script(kind::HEALTH, b""), Step::Login, "may not admit"),
        (welcome_from(3), Step::Login, "not sealed"),
    ] {
        let error = dial(&script, 0).await.unwrap_err();
        assert!(
            error.to_string().starts_with(&step.to_string()) && error.to_string().contains(cause),
            "{cause}: {error}"
        );
    }
}
