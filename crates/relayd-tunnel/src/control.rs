//! How other commands reach the tunnel that runs with a key.
//!
//! It listens on loopback, as every system can. A file that only its owner can read has the port and a cookie, and a lock beside that
//! shows whether it still runs. A request and its answer are a line of JSON each.

use std::fs::{self, File, TryLockError};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use relayd_command::key_file::replace_private;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Connections that have not yet sent their request, how long they have for it, and its size.
const PENDING: usize = 64;
const REQUEST_TIME: Duration = Duration::from_secs(2);
const REQUEST_BYTES: usize = 1 << 10;
/// An answer, and how long it may take.
const ANSWER_BYTES: usize = 1 << 20;
const ANSWER_TIME: Duration = Duration::from_secs(40);
/// The pause before the lock or the listener is tried again.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Deserialize, Serialize)]
pub enum Command {
    Status,
    Reload,
    /// After the answer, the connection carries the peer's port. Port 0 is the one that it offers.
    Reach {
        peer: String,
        port: u16,
    },
}

#[derive(Deserialize, Serialize)]
struct Door {
    address: SocketAddr,
    cookie: u128,
}

pub struct Listener {
    listener: TcpListener,
    cookie: u128,
    pending: JoinSet<Option<(Command, TcpStream)>>,
    file: PathBuf,
    _lock: File,
}

pub enum Refusal {
    Taken,
    Failed(String),
}

fn lock_of(file: &Path) -> PathBuf {
    file.with_extension("lock")
}

impl Listener {
    pub async fn open(file: &Path) -> Result<Self, Refusal> {
        let failed = |cause| Refusal::Failed(format!("cannot use {}: {cause}", file.display()));
        // Whoever can open the lock can hold it.
        let _ = relayd_command::key_file::create_private(&lock_of(file), "");
        let lock = File::open(lock_of(file)).map_err(failed)?;
        // A command that looks whether the tunnel runs holds it for a moment.
        let locked = async {
            while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
                sleep(RETRY).await;
            }
        };
        timeout(10 * RETRY, locked).await.map_err(|_| Refusal::Taken)?;
        let _ = fs::remove_file(file);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
        let door = Door { address: listener.local_addr().map_err(failed)?, cookie: rand::random() };
        replace_private(file, &serde_json::to_string(&door).unwrap_or_default()).map_err(Refusal::Failed)?;
        Ok(Self {
            listener,
            cookie: door.cookie,
            pending: JoinSet::new(),
            file: file.to_owned(),
            _lock: lock,
        })
    }

    /// The next request that has the cookie. Dropping the future loses none.
    pub async fn next(&mut self) -> (Command, TcpStream) {
        loop {
            tokio::select! {
                Some(read) = self.pending.join_next() => if let Ok(Some(request)) = read {
                    return request;
                },
                accepted = self.listener.accept(), if self.pending.len() < PENDING => match accepted {
                    Ok((stream, _)) => drop(self.pending.spawn(read_request(stream, self.cookie))),
                    Err(_) => sleep(RETRY).await,
                },
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.file);
    }
}

async fn read_request(mut stream: TcpStream, cookie: u128) -> Option<(Command, TcpStream)> {
    let (shown, command): (u128, _) =
        timeout(REQUEST_TIME, read_line(&mut stream, REQUEST_BYTES)).await.ok()??;
    (shown == cookie).then_some((command, stream))
}

/// A byte at a time, so that what follows the line stays in the socket.
async fn read_line<T: DeserializeOwned>(stream: &mut TcpStream, most: usize) -> Option<T> {
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < most {
        line.push(stream.read_u8().await.ok()?);
    }
    serde_json::from_slice(&line).ok()
}

async fn write_line(stream: &mut TcpStream, value: &impl Serialize) -> Option<()> {
    let line = serde_json::to_string(value).ok()? + "\n";
    timeout(ANSWER_TIME, stream.write_all(line.as_bytes())).await.ok()?.ok()
}

/// If the asker has gone, nobody needs to know.
pub async fn answer(stream: &mut TcpStream, answer: &Result<impl Serialize, String>) {
    write_line(stream, answer).await;
}

/// Without the lock, the port in a file that was left behind may be anybody's.
pub fn is_running(file: &Path) -> bool {
    let is_locked = |lock: File| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
    File::open(lock_of(file)).is_ok_and(is_locked) && file.exists()
}

pub async fn ask<T: DeserializeOwned>(file: &Path, command: Command) -> Result<(T, TcpStream), String> {
    if !is_running(file) {
        let file = file.display();
        return Err(format!(
            "no tunnel runs that has {file}; start it, or run this as its user and with its --config or --key"
        ));
    }
    let exchange = async {
        let door: Door = serde_json::from_str(&fs::read_to_string(file).ok()?).ok()?;
        let mut stream = TcpStream::connect(door.address).await.ok()?;
        write_line(&mut stream, &(door.cookie, command)).await?;
        Some((read_line::<Result<T, String>>(&mut stream, ANSWER_BYTES).await?, stream))
    };
    let exchanged = timeout(ANSWER_TIME, exchange).await.ok().flatten();
    let (answer, stream) = exchanged.ok_or("the tunnel does not answer; its log may say why")?;
    Ok((answer?, stream))
}
