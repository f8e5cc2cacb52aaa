//! A relay in a process of its own, so that its CPU time can be told from the load's.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use relayd_benches::{LOOPBACK, Result, dialer};
use relayd_dial::{Dialer, Trust};
use serde::de::DeserializeOwned;

use crate::child::{Question, Setup};

const DERPER_START: Duration = Duration::from_secs(10);

pub enum Contender {
    Relayd { uring: bool, ktls: bool },
    Derper(PathBuf),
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
        }
    }

    pub fn start(&self, cpus: &[usize], tls: bool, shards: usize) -> Result<Server> {
        self.start_beside(cpus, tls, shards, None)
    }

    /// With a `peer`, the server forwards to that one's clients.
    pub fn start_beside(
        &self,
        cpus: &[usize],
        tls: bool,
        shards: usize,
        peer: Option<&Server>,
    ) -> Result<Server> {
        let mut command = Command::new("taskset");
        command.arg("-c").arg(cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
        match *self {
            Self::Relayd { uring, ktls } => start_relayd(
                command,
                Setup { uring, ktls, tls, shards, mesh_with: peer.map(|peer| peer.mesh_entry.clone()) },
            ),
            Self::Derper(ref binary) => start_derper(command, binary, tls, peer),
        }
    }
}

pub struct Server {
    pub dialer: Dialer,
    mesh_entry: String,
    /// Where derper keeps the certificate that its peer must trust.
    state: Option<tempfile::TempDir>,
    process: Process,
    answers: Option<BufReader<ChildStdout>>,
}

impl Server {
    pub fn ask<T: DeserializeOwned>(&mut self, question: &Question) -> Result<T> {
        let pipes = self.process.0.stdin.as_mut().zip(self.answers.as_mut());
        let (questions, answers) = pipes.ok_or("only relayd answers questions")?;
        writeln!(questions, "{}", serde_json::to_string(question)?)?;
        Ok(serde_json::from_str(&read_line(answers)?)?)
    }

    /// User and kernel time of all its threads so far.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let clock = clock_getcpuclockid(Pid::from_raw(self.process.0.id().try_into()?))?;
        Ok(Duration::from(clock.now()?).as_secs_f64())
    }
}

struct Process(Child);

impl Process {
    fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().map_err(|cause| format!("cannot run taskset, from util-linux: {cause}"))?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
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
    Ok(Server { dialer: dialer(&description)?, mesh_entry, state: None, process, answers: Some(answers) })
}

fn start_derper(mut command: Command, binary: &Path, tls: bool, peer: Option<&Server>) -> Result<Server> {
    let (state, address) = (tempfile::tempdir()?, TcpListener::bind(LOOPBACK)?.local_addr()?);
    command.arg(binary).args(["-a", &address.to_string(), "-http-port", "-1", "-stun=false", "-c"]);
    command.arg(state.path().join("key"));
    if tls {
        command.args(["-hostname", "127.0.0.1", "-certmode", "manual", "-certdir"]).arg(state.path());
    }
    std::fs::write(state.path().join("mesh"), crate::child::MESH_KEY)?;
    command.arg("-mesh-psk-file").arg(state.path().join("mesh"));
    if let Some(Server { mesh_entry, state: Some(theirs), .. }) = peer {
        command.args(["-mesh-with", mesh_entry]).env("SSL_CERT_FILE", theirs.path().join("127.0.0.1.crt"));
    }
    let (log, started) = (state.path().join("log"), Instant::now());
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
        mesh_entry: address.to_string(),
        state: Some(state),
        process,
        answers: None,
    })
}
