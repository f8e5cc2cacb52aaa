//! A relay in a process of its own, so that its CPU time can be told from the load's.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use relayd_benches::{LOOPBACK, Result, dialer};
use relayd_dial::{Dialer, Trust};
use serde::de::DeserializeOwned;

use crate::child::{Query, Setup};
use crate::wire::{RELAY_HOST, Wire};

const DERPER_START: Duration = Duration::from_secs(10);

pub enum Contender {
    Relayd { uring: bool, ktls: bool },
    Derper(PathBuf),
    Socat(PathBuf),
}

impl Contender {
    pub const DERPER: &str = "derper";

    pub fn name(&self) -> &'static str {
        match self {
            Self::Relayd { uring: true, ktls: false } => "uring",
            Self::Relayd { uring: true, ktls: true } => "uring+ktls",
            Self::Relayd { uring: false, ktls: false } => "epoll",
            Self::Relayd { uring: false, ktls: true } => "epoll+ktls",
            Self::Derper(_) => Self::DERPER,
            Self::Socat(_) => "socat",
        }
    }

    pub fn start(&self, cpus: &[usize], tls: bool, shards: usize, upstream: Upstream<'_>) -> Result<Server> {
        let Upstream { peer, forward_to, wire } = upstream;
        let mut command = wire.map_or_else(|| Command::new("env"), Wire::enter);
        command.arg("taskset");
        command.arg("-c").arg(cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
        match *self {
            Self::Relayd { uring, ktls } => {
                let mesh_with = peer.map(|peer| peer.mesh_entry.clone());
                start_relayd(
                    command,
                    Setup { uring, ktls, tls, shards, mesh_with, forward_to, on_wire: wire.is_some() },
                )
            }
            Self::Derper(ref binary) => start_derper(command, binary, tls, upstream),
            Self::Socat(ref binary) => start_socat(command, binary, forward_to.ok_or("socat only forwards")?),
        }
    }
}

/// Where a server stands, and where it passes traffic on to.
#[derive(Clone, Copy, Default)]
pub struct Upstream<'a> {
    pub peer: Option<&'a Server>,
    pub forward_to: Option<SocketAddr>,
    pub wire: Option<&'a Wire>,
}

pub struct Server {
    pub dialer: Dialer,
    /// The port of a forwarder that answers no queries.
    pub forwarded: Option<SocketAddr>,
    mesh_entry: String,
    /// Where derper keeps the certificate that its peer must trust.
    state: Option<tempfile::TempDir>,
    process: Process,
    answers: Option<BufReader<ChildStdout>>,
}

impl Server {
    pub fn ask<T: DeserializeOwned>(&mut self, query: &Query) -> Result<T> {
        let pipes = self.process.0.stdin.as_mut().zip(self.answers.as_mut());
        let (queries, answers) = pipes.ok_or("only relayd answers queries")?;
        writeln!(queries, "{}", serde_json::to_string(query)?)?;
        Ok(serde_json::from_str(&read_line(answers)?)?)
    }

    /// User and kernel time so far, of all its threads and of the processes that it has forked.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let seconds = |process| Ok(Duration::from(clock_getcpuclockid(process)?.now()?).as_secs_f64());
        self.process.family().into_iter().map(seconds).sum()
    }

    pub fn resident_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.0.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
        Ok(kib.ok_or("the relay has no resident size")?.parse::<f64>()? / 1024.0)
    }
}

struct Process(Child);

impl Process {
    fn family(&self) -> Vec<Pid> {
        let id = self.0.id();
        let stat = |entry: std::fs::DirEntry| std::fs::read_to_string(entry.path().join("stat")).ok();
        let child = |stat: String| {
            let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
            (parent.parse() == Ok(id)).then(|| stat.split(' ').next()?.parse().ok())?
        };
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        processes.filter_map(stat).filter_map(child).chain([id as i32]).map(Pid::from_raw).collect()
    }

    fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().map_err(|cause| format!("cannot run taskset, from util-linux: {cause}"))?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for process in self.family() {
            let _ = nix::sys::signal::kill(process, nix::sys::signal::SIGKILL);
        }
        let _ = self.0.wait();
    }
}

fn read_line(answers: &mut impl BufRead) -> Result<String> {
    Ok(answers.lines().next().ok_or("the relay ended; its error is above")??)
}

fn start_relayd(mut command: Command, setup: Setup) -> Result<Server> {
    command.arg(std::env::current_exe()?).arg("--child").arg(serde_json::to_string(&setup)?);
    let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    let mut answers = BufReader::new(process.0.stdout.take().ok_or("the relay has no output")?);
    let description = read_line(&mut answers)?;
    let mesh_entry = description.replace(' ', "#");
    Ok(Server {
        dialer: dialer(&description)?,
        forwarded: None,
        mesh_entry,
        state: None,
        process,
        answers: Some(answers),
    })
}

fn start_derper(mut command: Command, binary: &Path, tls: bool, upstream: Upstream<'_>) -> Result<Server> {
    let state = tempfile::tempdir()?;
    let mut address = TcpListener::bind(LOOPBACK)?.local_addr()?;
    if upstream.wire.is_some() {
        address.set_ip(RELAY_HOST.into());
    }
    command.arg(binary).args(["-a", &address.to_string(), "-http-port", "-1", "-stun=false", "-c"]);
    command.arg(state.path().join("key"));
    if tls {
        command
            .args(["-hostname", &address.ip().to_string(), "-certmode", "manual", "-certdir"])
            .arg(state.path());
    }
    std::fs::write(state.path().join("mesh"), crate::child::MESH_KEY)?;
    command.arg("-mesh-psk-file").arg(state.path().join("mesh"));
    if let Some(Server { mesh_entry, state: Some(theirs), .. }) = upstream.peer {
        command.args(["-mesh-with", mesh_entry]).env("SSL_CERT_FILE", theirs.path().join("127.0.0.1.crt"));
    }
    let log = state.path().join("log");
    let started = Instant::now();
    let mut process = Process::spawn(command.stdout(Stdio::null()).stderr(File::create(&log)?))?;
    while TcpStream::connect(address).is_err() {
        if process.0.try_wait()?.is_some() || started.elapsed() > DERPER_START {
            return Err(format!("derper did not start: {:?}", std::fs::read_to_string(log)?).into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let url = format!("{}://{address}", if tls { "https" } else { "http" });
    Ok(Server {
        dialer: Dialer::new(url.parse()?, &Trust::Anything)?,
        forwarded: None,
        mesh_entry: address.to_string(),
        state: Some(state),
        process,
        answers: None,
    })
}

/// socat forks a process for each client.
fn start_socat(mut command: Command, binary: &Path, target: SocketAddr) -> Result<Server> {
    let address = UdpSocket::bind(LOOPBACK)?.local_addr()?;
    let buffer = relayd_load::SOCKET_BYTES;
    let listen =
        format!("UDP4-LISTEN:{},bind={},fork,reuseaddr,rcvbuf={buffer}", address.port(), address.ip());
    let process =
        Process::spawn(command.arg(binary).arg(listen).arg(format!("UDP4:{target}")).stderr(Stdio::null()))?;
    std::thread::sleep(Duration::from_millis(200));
    let dialer = dialer(&format!("http://{address}"))?;
    Ok(Server {
        dialer,
        forwarded: Some(address),
        mesh_entry: String::new(),
        state: None,
        process,
        answers: None,
    })
}
