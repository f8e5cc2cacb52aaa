//! What the system asks of the running tunnel.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{self, SignalKind};

pub enum Signal {
    Stop(&'static str),
    #[cfg_attr(not(unix), allow(dead_code))]
    Reload,
}

#[cfg(unix)]
pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hang_up: Option<unix::Signal>,
}

#[cfg(unix)]
impl Signals {
    /// Without a file to read again, a terminal that closes ends the tunnel, unless `nohup` has ruled that out.
    pub fn new(reloads: bool) -> io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hang_up: reloads.then(|| unix::signal(SignalKind::hangup())).transpose()?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::Stop("SIGTERM"),
            _ = self.interrupt.recv() => Signal::Stop("SIGINT"),
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => Signal::Reload,
        }
    }
}

#[cfg(windows)]
pub struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    pub fn new(_reloads: bool) -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        self.0.recv().await;
        Signal::Stop("Ctrl-C")
    }
}
