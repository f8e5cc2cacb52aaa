//! The options of the process: its threads, its memory, its state directory and its identity.

use std::num::NonZero;
use std::path::PathBuf;
use std::thread;

use relayd_common::Resources;
use relayd_common::limits::memory::LEAST_MEMORY_BYTES;
use relayd_common::limits::shard::MAX_SHARDS;
use relayd_common::limits::udp::SOCKET_BYTES_RANGE;
use relayd_runtime::host;

use super::settings::Settings;
use crate::api::{Host, invalid};
use crate::{Error, ErrorKind, Io, PinCpus, Tls};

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
            pins: plan(settings, cpus.min(resources.most_shards()))?,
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

// How many shards there are, and on which CPUs.

/// For each shard, the CPU that it is pinned to. `cpus` is how many the process can keep busy.
pub(super) fn plan(settings: &Settings, cpus: usize) -> Result<Vec<Option<usize>>, Error> {
    let wanted = if let PinCpus::List(list) = &settings.pin_cpus { check(list)?.len() } else { cpus };
    let shards = settings.shards.unwrap_or(wanted.min(MAX_SHARDS));
    if !(1..=MAX_SHARDS).contains(&shards) {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("shards is {shards}: choose from 1 to {MAX_SHARDS}"),
        ));
    }
    let allowed = host::allowed_cpus();
    let pins = match &settings.pin_cpus {
        PinCpus::List(list) => list,
        // With fewer shards than CPUs, as under a cgroup quota, every relay on the host would crowd the first CPUs.
        PinCpus::Auto if allowed.len() == shards => &allowed,
        PinCpus::Auto | PinCpus::Off => return Ok(vec![None; shards]),
    };
    Ok(pins.iter().copied().map(Some).cycle().take(shards).collect())
}

/// Tries each on a spare thread, because an isolated CPU can be had although it is not in the affinity mask.
fn check(list: &[usize]) -> Result<&[usize], Error> {
    let refused = thread::scope(|scope| {
        let find = || list.iter().find(|&&cpu| host::pin_to_cpu(cpu).is_err());
        thread::Builder::new().spawn_scoped(scope, find).ok()?.join().ok()?
    });
    let problem = match refused {
        Some(cpu) => format!("names CPU {cpu}, which this process may not use"),
        None if list.is_empty() => "names no CPU".to_owned(),
        None => return Ok(list),
    };
    let allowed = host::allowed_cpus();
    Err(Error::new(
        ErrorKind::Invalid,
        format!("pin-cpus {problem}: choose from {allowed:?}, or auto or off"),
    ))
}

pub(crate) struct StateOptions {
    pub directory: Option<PathBuf>,
    /// Whether writes are only pretended.
    pub dry_run: bool,
}

impl StateOptions {
    pub fn of(settings: &Settings) -> Self {
        Self { directory: settings.state_dir.clone(), dry_run: settings.dry_run }
    }
}

pub(crate) struct IdentityOptions {
    pub host: Option<Host>,
    /// [`Tls::Off`] if DERP is off.
    pub tls: Tls,
    /// derper's key file, in place of the state directory's.
    pub key_file: Option<PathBuf>,
}

impl IdentityOptions {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        Ok(Self {
            host: settings
                .hostname
                .as_deref()
                .map(|name| Host::parse_for(name, &settings.tls))
                .transpose()?,
            tls: if settings.derp.is_some() { settings.tls.clone() } else { Tls::Off },
            key_file: settings.key_file.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(pin_cpus: PinCpus, shards: Option<usize>) -> Result<Vec<Option<usize>>, Error> {
        plan(&Settings { pin_cpus, shards, ..Settings::default() }, host::allowed_cpus().len())
    }

    #[test]
    fn auto_pins_only_a_shard_to_each_cpu() {
        let each: Vec<_> = host::allowed_cpus().into_iter().map(Some).collect();
        assert_eq!(planned(PinCpus::Auto, Some(each.len() + 1)).unwrap(), vec![None; each.len() + 1]);
        assert_eq!(planned(PinCpus::Off, None).unwrap(), vec![None; each.len()]);
        assert_eq!(planned(PinCpus::Auto, None).unwrap(), each);
    }

    #[test]
    fn a_list_is_checked_and_sets_the_default_count() {
        let cpu = host::allowed_cpus()[0];
        assert_eq!(planned(PinCpus::List(vec![cpu]), None).unwrap(), [Some(cpu)]);
        assert_eq!(planned(PinCpus::List(vec![cpu]), Some(2)).unwrap(), [Some(cpu); 2]);
        assert!(planned(PinCpus::List(vec![cpu, 9999]), None).unwrap_err().to_string().contains("CPU 9999"));
        assert!(planned(PinCpus::List(Vec::new()), Some(1)).is_err());
    }
}
