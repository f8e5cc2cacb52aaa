//! Which trains of UDP datagrams this host may send (GSO) and receive (GRO) as one.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

/// The largest datagram, or train of them, that the kernel delivers.
pub const TRAIN_BYTES: usize = 64 << 10;
/// Messages in one receive call while they are small.
pub const RECEIVE_MESSAGES: usize = 64;
/// Bytes in one segmented send: the largest UDP payload over IPv4.
pub const SEND_BYTES: usize = 65_507;

/// The datagram with which Tailscale ends a train of equal ones, in `coalesceMessages`. It travels with its train.
/// relayd adds none of its own, because it has crashed a network card's firmware.
pub const TRAIN_TAIL: &[u8] = &[0x07];

/// The trains that may be sent, from fewest to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gso {
    Off,
    /// Those whose last datagram is shorter than the rest.
    Unequal,
    On,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offloads {
    pub gso: Gso,
    pub gro: bool,
}

impl Offloads {
    pub const ALL: Self = Self { gso: Gso::On, gro: true };
    pub const NONE: Self = Self { gso: Gso::Off, gro: false };

    /// Linux 7.0.0 to 7.1.4 mangles the headers of a train of equal datagrams with some drivers, and reports no error.
    pub fn of_kernel(release: &str) -> Self {
        let mut numbers =
            release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok());
        let version: [u32; 3] = std::array::from_fn(|_| numbers.next().unwrap_or(0));
        let mangles = ([7, 0, 0]..=[7, 1, 4]).contains(&version);
        Self { gso: if mangles { Gso::Unequal } else { Gso::On }, gro: true }
    }

    /// What both allow.
    pub fn and(self, other: Self) -> Self {
        Self { gso: self.gso.min(other.gso), gro: self.gro && other.gro }
    }
}

/// The offloads in force, which every socket reads for each batch.
#[derive(Debug)]
pub struct LiveOffloads {
    /// What the operator and the kernel allow.
    host: Offloads,
    gso: AtomicU8,
    gro: AtomicBool,
}

impl LiveOffloads {
    pub fn new(host: Offloads) -> Self {
        Self { host, gso: AtomicU8::new(host.gso as u8), gro: AtomicBool::new(host.gro) }
    }

    /// Puts what control allows now in force, within what the host does.
    pub fn follow_control(&self, allowed: Offloads) {
        let Offloads { gso, gro } = self.host.and(allowed);
        self.gso.store(gso as u8, Relaxed);
        self.gro.store(gro, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> Offloads {
        let gso = [Gso::Off, Gso::Unequal, Gso::On][usize::from(self.gso.load(Relaxed))];
        Offloads { gso, gro: self.gro.load(Relaxed) }
    }

    /// For the status.
    pub fn describe(&self) -> String {
        let now = self.get();
        let what = match now.gso {
            Gso::On => "GSO",
            Gso::Unequal => "GSO only for trains with a shorter last datagram,",
            Gso::Off => "no GSO",
        };
        let why = match now {
            Offloads::ALL => "",
            _ if now != self.host => ", as the node's attributes ask",
            Offloads::NONE => ", because udp-offload is off",
            _ => ", because this Linux version can mangle other trains",
        };
        format!("{what} and {}GRO{why}", if now.gro { "" } else { "no " })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_that_mangle_are_restricted() {
        for release in ["7.0.0-14-generic", "7.0.2-6-pve", "7.1.4", "7.1-rc1", "7.0.14+deb14-amd64\n"] {
            assert_eq!(Offloads::of_kernel(release).gso, Gso::Unequal, "{release}");
        }
        for release in ["6.19.14", "7.1.5-arch1", "7.1.40", "7.2.0", "70.0.0", "", "linux"] {
            assert_eq!(Offloads::of_kernel(release), Offloads::ALL, "{release}");
        }
    }

    #[test]
    fn control_restricts_and_never_widens() {
        let live = LiveOffloads::new(Offloads::of_kernel("7.0.0"));
        live.follow_control(Offloads::NONE);
        assert_eq!(live.describe(), "no GSO and no GRO, as the node's attributes ask");
        live.follow_control(Offloads::ALL);
        assert_eq!(live.get(), Offloads { gso: Gso::Unequal, gro: true });
    }
}
