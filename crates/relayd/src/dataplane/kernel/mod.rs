//! The kernel path: an eBPF program that forwards the flows of every UDP service.

#[cfg(not(feature = "kernel-forwarding"))]
mod absent;
#[cfg(feature = "kernel-forwarding")]
mod loaded;

use std::net::SocketAddr;

use relayd_sessions::Match;
use relayd_wire::status::Condition;

#[cfg(not(feature = "kernel-forwarding"))]
use self::absent::Program;
#[cfg(feature = "kernel-forwarding")]
use self::loaded::Program;
use super::udp::UdpEnv;
use crate::{Error, ErrorKind, KernelForwarding, Stats};

const NAME: &str = "kernel forwarding";

/// The program, or why there is none.
pub(crate) struct Kernel(Result<Program, String>);

impl Kernel {
    /// `ports` are those that forward, and what kind of data each takes.
    pub fn start(
        wanted: KernelForwarding,
        ports: &[(SocketAddr, Match)],
        env: &UdpEnv,
    ) -> Result<Self, Error> {
        let is_required = wanted == KernelForwarding::On;
        let program = match wanted {
            KernelForwarding::Off => return Ok(Self(Err("kernel-forwarding is off".into()))),
            _ if ports.iter().all(|(address, _)| address.ip().to_canonical().is_loopback()) => {
                Err("no UDP port forwards beyond loopback".into())
            }
            _ => Program::load(ports, is_required, env),
        };
        if let (Err(cause), true) = (&program, is_required) {
            let problem =
                format!("kernel-forwarding is on, but {cause}. Set it to auto or off to do without.");
            return Err(Error::new(ErrorKind::System, problem));
        }
        let kernel = Self(program);
        let Condition { summary, problem, .. } = kernel.condition();
        tracing::info!("{NAME} is {summary}");
        problem.iter().for_each(|problem| tracing::warn!("{problem}"));
        Ok(kernel)
    }

    pub fn add_port(&self, port: Option<(SocketAddr, Match)>) {
        self.0.iter().zip(port).for_each(|(program, (address, matches))| program.add_port(address, matches));
    }

    pub fn remove_port(&self, port: Option<(SocketAddr, Match)>) {
        self.0.iter().zip(port).for_each(|(program, (address, _))| program.remove_port(address.port()));
    }

    pub fn condition(&self) -> Condition {
        let (summary, problem) = match &self.0 {
            Ok(program) => program.describe(),
            Err(cause) => (format!("not in use, because {cause}"), None),
        };
        Condition::new(NAME, summary, problem)
    }

    /// Each of the relay's threads calls it once, before it serves.
    pub fn drop_capabilities(&self) {
        Program::drop_capabilities(self.0.is_ok());
    }

    pub async fn maintain(&self) {
        if let Ok(program) = &self.0 {
            program.maintain().await;
        }
    }

    /// Call it after the services' own, and before their sessions are listed.
    pub fn add_stats(&self, stats: &mut Stats) {
        self.0.iter().for_each(|program| program.add_stats(stats));
    }

    /// Brings the counts of the flows, and when each was last heard, up to date.
    pub fn count(&self) {
        self.add_stats(&mut Stats::default());
    }

    pub fn finish(&self) {
        self.0.iter().for_each(Program::detach);
    }
}
