//! The options for threads, memory and I/O.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use relayd::Builder;

use super::set;
use crate::values::amount::{self, parse_cpus, parse_size};

#[derive(Debug, Args)]
pub struct Tuning {
    /// Threads that move packets [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    shards: Option<u16>,

    /// The CPUs that those threads are kept on, such as 0,2-3
    #[arg(long, value_name = "auto|off|LIST", default_value = "auto", value_parser = parse_cpus)]
    pin_cpus: relayd::PinCpus,

    /// DERP's congestion control [default: bbr where the kernel permits]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    tcp_congestion: Option<String>,

    /// Each peer-relay socket's buffers [default: 8MiB, or less where memory is short]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    udp_buffer: Option<usize>,

    /// The memory to keep within [default: what the machine and the cgroup allow]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,

    /// The I/O driver
    #[arg(long, value_name = "DRIVER", ignore_case = true, default_value = "auto")]
    io: Driver,

    /// Whether the kernel encrypts DERP; auto is only where the network card offloads TLS
    #[arg(long, value_name = "WHEN", ignore_case = true, default_value = "auto")]
    ktls: When,

    /// Whether an eBPF program forwards proven UDP flows; auto is wherever the system permits
    #[arg(long, value_name = "WHEN", ignore_case = true, default_value = "auto")]
    kernel_forwarding: When,

    /// Whether UDP datagrams are sent and received in trains (GSO, GRO); auto avoids those that this Linux mangles
    #[arg(long, value_name = "WHEN", ignore_case = true, default_value = "auto")]
    udp_offload: When,

    /// Whether the peer relay passes datagrams on over DERP; auto is wherever that is faster
    #[arg(long, value_name = "WHEN", ignore_case = true, default_value = "auto")]
    bridge: Bridge,

    /// The longest that a busy DERP connection waits to gather packets, or 0 [default: 1ms]
    #[arg(long, value_name = "TIME", value_parser = amount::parse)]
    batch_delay: Option<Duration>,
}

impl Tuning {
    pub fn configure(&self, mut builder: Builder) -> Builder {
        builder = set(builder, Builder::shards, self.shards.map(usize::from));
        builder = builder.pin_cpus(self.pin_cpus.clone());
        builder =
            set(builder, Builder::tcp_congestion, self.tcp_congestion.as_deref().map(str::to_lowercase));
        builder = set(builder, Builder::udp_buffer, self.udp_buffer);
        builder = set(builder, Builder::memory_limit, self.memory_limit);
        builder = set(builder, Builder::batch_delay, self.batch_delay);
        builder = builder.udp_offload(self.udp_offload.into()).bridge(self.bridge.into());
        builder.io(self.io.into()).ktls(self.ktls.into()).kernel_forwarding(self.kernel_forwarding.into())
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Driver {
    Auto,
    Uring,
    Epoll,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum When {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Bridge {
    Auto,
    Always,
    Off,
}

impl From<Bridge> for relayd::Bridging {
    fn from(bridge: Bridge) -> Self {
        match bridge {
            Bridge::Auto => Self::Auto,
            Bridge::Always => Self::Always,
            Bridge::Off => Self::Off,
        }
    }
}

macro_rules! from_when {
    ($($choice:ty),*) => {$(
        impl From<When> for $choice {
            fn from(when: When) -> Self {
                match when {
                    When::Auto => Self::Auto,
                    When::On => Self::On,
                    When::Off => Self::Off,
                }
            }
        }
    )*};
}

from_when!(relayd::Ktls, relayd::KernelForwarding, relayd::UdpOffload);

impl From<Driver> for relayd::Io {
    fn from(driver: Driver) -> Self {
        match driver {
            Driver::Auto => Self::Auto,
            Driver::Uring => Self::Uring,
            Driver::Epoll => Self::Epoll,
        }
    }
}
