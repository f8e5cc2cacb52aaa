use std::num::NonZero;
use std::thread;

use relayd_common::Resources;
use relayd_common::limits::memory::LEAST_MEMORY_BYTES;
use relayd_common::limits::udp::SOCKET_BYTES_RANGE;
use relayd_runtime::host;

use super::placement;
use super::settings::Settings;
use crate::api::invalid;
use crate::{Error, Io};

/// The threads, and what they may take of the host.
pub(crate) struct RuntimeOptions {
    pub cpus: usize,
    /// For each shard, the CPU that it is pinned to.
    pub pins: Vec<Option<usize>>,
    pub io: Io,
    pub resources: Resources,
    pub raise_file_limit: bool,
    pub udp_buffer: Option<usize>,
}

impl RuntimeOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        if let Some(bytes) = settings.udp_buffer.filter(|bytes| !SOCKET_BYTES_RANGE.contains(bytes)) {
            let least = SOCKET_BYTES_RANGE.start() >> 10;
            let most = SOCKET_BYTES_RANGE.end() >> 20;
            return Err(invalid(format!("udp-buffer is {bytes} bytes: choose from {least}KiB to {most}MiB")));
        }
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let resources = resources(settings)?;
        Ok(Self {
            cpus,
            pins: placement::plan(settings, cpus.min(resources.most_shards()))?,
            io: settings.io,
            resources,
            raise_file_limit: !settings.keep_file_limit,
            udp_buffer: settings.udp_buffer,
        })
    }
}

/// Descriptors are counted later, once the relay has opened its own.
fn resources(settings: &Settings) -> Result<Resources, Error> {
    if let Some(bytes) = settings.memory_limit.filter(|&bytes| bytes < LEAST_MEMORY_BYTES) {
        let least = LEAST_MEMORY_BYTES >> 20;
        return Err(invalid(format!("memory-limit is {bytes} bytes: give at least {least}MiB")));
    }
    let known = |bytes: Option<u64>| bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
    let memory = known(host::memory_limit()).min(settings.memory_limit.unwrap_or(usize::MAX));
    Ok(Resources { memory, machine_memory: known(host::machine_memory()), descriptors: usize::MAX })
}
