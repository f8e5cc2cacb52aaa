//! `reach`: the near end of a forwarded TCP port.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::time::Duration;

use clap::Args;
use relayd_command::{Failure, output};
use relayd_common::limits::tunnel::FORWARDS;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::control::{self, Command};
use crate::daemon::{self, Role};
use crate::forward::{resets, splice};
use crate::settings::{Flags, local_address};

/// How long a tunnel that was started for this may take to listen, and the pause between looks.
const START: Duration = Duration::from_secs(5);
const LOOK: Duration = Duration::from_millis(10);

#[derive(Debug, Args)]
pub struct Reach {
    /// A key or a name, with the port if that peer offers several
    #[arg(value_name = "PEER[:PORT]")]
    target: String,

    /// Take TCP connections here, on 127.0.0.1 unless an address is given
    #[arg(long, value_name = "[IP:]PORT", value_parser = local_address)]
    listen: Option<SocketAddr>,

    /// Be the tunnel that others reach through, until it has been unused for a minute
    #[arg(long, hide = true)]
    in_background: bool,
}

impl Reach {
    pub async fn run(&self, flags: &Flags) -> Result<(), Failure> {
        let load = || flags.settings_with(None);
        if self.in_background {
            return daemon::run(load, Role::Background).await;
        }
        let settings = load().map_err(Failure::Usage)?;
        let control = settings.control_file;
        let Some(address) = self.listen else {
            if !control::is_running(&control) {
                // A wrong setting would otherwise be named where nobody reads it. Nothing is dialled before the first await.
                drop(settings.login.start().map_err(Failure::Usage)?);
                start_in_background(&control).await.map_err(Failure::Other)?;
            }
            return on_standard_streams(open(&control, &self.target).await.map_err(Failure::Other)?).await;
        };
        let cannot_listen =
            |cause| Failure::Other(format!("cannot listen on {address}: {cause}; choose a free port"));
        let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
        if !address.ip().is_loopback() {
            tracing::warn!("{address} is not loopback: whoever reaches it can reach the peer's port");
        }
        let address = listener.local_addr().map_err(cannot_listen)?;
        let serve = async {
            await_tunnel(&control).await.map_err(Failure::Other)?;
            output(&format!("listening on {address}\n"))?;
            match self.serve(listener, control.clone()).await {}
        };
        if control::is_running(&control) {
            return serve.await;
        }
        tokio::select! {
            ended = daemon::run(load, Role::Foreground) => ended,
            ended = serve => ended,
        }
    }

    async fn serve(&self, listener: TcpListener, control: PathBuf) -> Infallible {
        let mut forwards = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                Some(_) = forwards.join_next() => continue,
                accepted = listener.accept(), if forwards.len() < FORWARDS => accepted,
            };
            let Ok((mut local, _)) = accepted else {
                sleep(LOOK).await;
                continue;
            };
            let (control, target) = (control.clone(), self.target.clone());
            forwards.spawn(async move {
                resets(&local, true);
                match open(&control, &target).await {
                    Ok(mut tunnel) => {
                        resets(&tunnel, true);
                        let has_ended = splice(&mut local, &mut tunnel).await;
                        resets(&tunnel, !has_ended);
                    }
                    Err(problem) => tracing::warn!("cannot reach the port: {problem}"),
                }
            });
        }
    }
}

async fn open(control: &Path, target: &str) -> Result<TcpStream, String> {
    let with_port = target.rsplit_once(':').filter(|&(peer, _)| peer != "nodekey");
    let (peer, port) =
        with_port.and_then(|(peer, port)| Some((peer, port.parse().ok()?))).unwrap_or((target, 0));
    control::ask(control, Command::Reach { peer: peer.into(), port }).await.map(|((), stream)| stream)
}

/// Two logins with one key would take each other's packets. So all of a user's `ssh` sessions share one process, which outlives each.
async fn start_in_background(control: &Path) -> Result<(), String> {
    let failed = |cause| format!("cannot start the tunnel: {cause}");
    let mut command = process::Command::new(std::env::current_exe().map_err(failed)?);
    command.args(std::env::args_os().skip(1)).arg("--in-background");
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map_err(failed)?;
    await_tunnel(control).await
}

async fn await_tunnel(control: &Path) -> Result<(), String> {
    let running = async {
        while !control::is_running(control) {
            sleep(LOOK).await;
        }
    };
    let late = |_| {
        format!(
            "the tunnel did not start; check that {} can be written, and that its ports are free",
            control.display()
        )
    };
    timeout(START, running).await.map_err(late)
}

/// Standard input can only be read by blocking, so each direction has a thread.
async fn on_standard_streams(tunnel: TcpStream) -> Result<(), Failure> {
    let carry = async {
        let mut inward = tunnel.into_std()?;
        inward.set_nonblocking(false)?;
        inward.set_nodelay(true)?;
        let mut outward = inward.try_clone()?;
        let sent = spawn_blocking(move || {
            pump(&mut io::stdin(), &mut outward).and_then(|()| outward.shutdown(Shutdown::Write))
        });
        spawn_blocking(move || pump(&mut inward, &mut io::stdout())).await??;
        // The reader sees the end, and may go on writing. Elsewhere only exiting shows the end.
        #[cfg(unix)]
        nix::unistd::dup2_stdout(std::fs::File::open("/dev/null")?)?;
        if cfg!(unix) { sent.await? } else { Ok(()) }
    };
    carry.await.map_err(|cause: io::Error| Failure::Other(format!("the connection broke: {cause}")))
}

/// As `io::copy`, but it flushes: standard output would hold back what is not a whole line.
fn pump(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length]).and_then(|()| to.flush())?,
        }
    }
}
