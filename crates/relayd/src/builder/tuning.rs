//! Threads, memory and sockets.

use std::time::Duration;

use super::Builder;
use crate::{Io, KernelForwarding, Ktls, PinCpus, UdpOffload};

impl Builder {
    /// The number of threads that move packets. The default is one for each CPU that the process may use.
    pub fn shards(mut self, count: usize) -> Self {
        self.0.shards = Some(count);
        self
    }

    /// Chooses the shards' CPUs.
    pub fn pin_cpus(mut self, cpus: PinCpus) -> Self {
        self.0.pin_cpus = cpus;
        self
    }

    /// The congestion control of DERP connections, by the kernel's name for it. One that the kernel refuses
    /// fails the start. The default is `bbr` where that is permitted, and the system's own elsewhere.
    pub fn tcp_congestion(mut self, name: impl Into<String>) -> Self {
        self.0.tcp_congestion = Some(name.into());
        self
    }

    /// The bytes of buffer that each peer-relay socket asks of the kernel in each direction, from 64 KiB
    /// to 512 MiB. The default is 8 MiB, or less where memory is short.
    pub fn udp_buffer(mut self, bytes: usize) -> Self {
        self.0.udp_buffer = Some(bytes);
        self
    }

    /// The bytes of memory that the relay keeps within, the kernel's socket buffers included: at least 32 MiB. The
    /// default, and the most, is what the machine and the process's cgroup allow.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.0.memory_limit = Some(bytes);
        self
    }

    /// Chooses the I/O driver.
    pub fn io(mut self, io: Io) -> Self {
        self.0.io = io;
        self
    }

    /// Chooses whether the kernel encrypts DERP connections.
    pub fn ktls(mut self, ktls: Ktls) -> Self {
        self.0.ktls = ktls;
        self
    }

    /// Chooses whether the kernel forwards proven UDP flows. Off by default.
    pub fn kernel_forwarding(mut self, forwarding: KernelForwarding) -> Self {
        self.0.kernel_forwarding = forwarding;
        self
    }

    /// Chooses whether trains of UDP datagrams are sent and received as one.
    pub fn udp_offload(mut self, offload: UdpOffload) -> Self {
        self.0.udp_offload = offload;
        self
    }

    /// The longest that a busy shard pauses to let DERP packets gather: at most a millisecond, which is the
    /// default. Zero turns that off. A quiet relay never pauses.
    pub fn batch_delay(mut self, most: Duration) -> Self {
        self.0.batch_delay = Some(most);
        self
    }

    /// Whether the relay raises the process's open-file limit to the hard limit when it starts. On by default.
    /// Either way it serves as many clients as the limit allows.
    pub fn raise_file_limit(mut self, raise: bool) -> Self {
        self.0.keep_file_limit = !raise;
        self
    }

    /// How long a DERP connection may be idle before the kernel probes it. The default is zero, for never,
    /// since DERP sends a keep-alive of its own every minute.
    pub fn tcp_keepalive(mut self, idle: Duration) -> Self {
        self.0.tcp_keepalive = idle;
        self
    }

    /// How long bytes may go unacknowledged before the kernel closes a DERP connection. The default is
    /// zero, for the system's own limit.
    pub fn tcp_user_timeout(mut self, limit: Duration) -> Self {
        self.0.tcp_user_timeout = limit;
        self
    }

    /// How long a DERP client may accept no bytes before it is closed, to within a second. The default is a
    /// minute, which mesh peers always get, and zero is for ever.
    pub fn tcp_write_timeout(mut self, limit: Duration) -> Self {
        self.0.tcp_write_timeout = Some(limit);
        self
    }
}
