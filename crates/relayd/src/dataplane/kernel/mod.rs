//! The kernel path: eBPF programs that forward the flows of every UDP service. They are loaded and kept by a thread
//! of their own, which starts once the shards serve, and is the only one that keeps a capability.

#[cfg(not(feature = "kernel-forwarding"))]
mod absent;
#[cfg(feature = "kernel-forwarding")]
mod loaded;

use std::net::SocketAddr;
use std::sync::OnceLock;

use relayd_wire::finding::Finding;

#[cfg(not(feature = "kernel-forwarding"))]
use self::absent::Program;
#[cfg(feature = "kernel-forwarding")]
use self::loaded::Program;
use super::udp::UdpEnv;
use crate::{Error, ErrorKind, KernelForwarding, Stats};

const NAME: &str = "kernel forwarding";

pub(crate) struct Kernel {
    wanted: KernelForwarding,
    /// Those that forward.
    ports: Vec<SocketAddr>,
    env: UdpEnv,
    /// The program, or why there is none. Empty while it loads.
    program: OnceLock<Result<Program, String>>,
}

impl Kernel {
    pub fn new(wanted: KernelForwarding, ports: Vec<SocketAddr>, env: &UdpEnv) -> Self {
        let kernel = Self { wanted, ports, env: env.clone(), program: OnceLock::new() };
        if wanted == KernelForwarding::Off {
            kernel.program.get_or_init(|| Err("kernel-forwarding is off".into()));
        } else if kernel.ports.iter().all(|port| port.ip().to_canonical().is_loopback()) {
            kernel.publish(Err("no UDP port forwards beyond loopback".into()));
        }
        kernel
    }

    pub fn needs_thread(&self) -> bool {
        self.program.get().is_none()
    }

    /// The thread's work. It calls `go_on` when the start need wait no longer, which is at once unless the program is
    /// required.
    pub async fn run(&self, go_on: impl Fn()) {
        let is_required = self.wanted == KernelForwarding::On;
        if !is_required {
            go_on();
        }
        let loaded = Program::load(&self.ports, is_required, &self.env);
        Program::drop_capabilities(loaded.is_ok());
        let (program, work) = match loaded {
            Ok((program, work)) => (Ok(program), Some(work)),
            Err(cause) => (Err(cause), None),
        };
        self.publish(program);
        if is_required {
            go_on();
        }
        if let Some(work) = work {
            self.env.core.stopping.run_until_cancelled(work).await;
        }
    }

    fn publish(&self, program: Result<Program, String>) {
        self.program.get_or_init(|| program);
        let finding = self.condition();
        let (summary, problem) = (&finding.seen, finding.advice());
        tracing::info!("{NAME} is {summary}");
        if let Some(problem) = problem {
            tracing::warn!("{problem}");
        }
    }

    /// Fails if the program is required and is not there.
    pub fn check(&self) -> Result<(), Error> {
        match self.program.get() {
            Some(Err(cause)) if self.wanted == KernelForwarding::On => Err(Error::new(
                ErrorKind::System,
                format!("kernel-forwarding is on, but {cause}. Set it to auto or off to do without."),
            )),
            _ => Ok(()),
        }
    }

    pub fn condition(&self) -> Finding {
        let (summary, problem) = match self.program.get() {
            None => ("still loading".into(), None),
            Some(Ok(program)) => program.describe(),
            Some(Err(cause)) => (format!("not in use, because {cause}"), None),
        };
        Finding::new(NAME, summary, problem)
    }

    /// Each of the relay's other threads calls it once, before it serves.
    pub fn drop_capabilities() {
        Program::drop_capabilities(false);
    }

    /// Call it after the services' own, and before their sessions are listed.
    pub fn add_stats(&self, stats: &mut Stats) {
        if let Some(Ok(program)) = self.program.get() {
            program.add_stats(stats);
        }
    }

    /// Brings the counts of the flows, and when each was last heard, up to date.
    pub fn count(&self) {
        self.add_stats(&mut Stats::default());
    }

    pub fn finish(&self) {
        if let Some(Ok(program)) = self.program.get() {
            program.stop();
        }
    }
}
