//! How many shards there are, and on which CPUs.

use std::thread;

use relayd_common::limits::shard::MAX_SHARDS;
use relayd_runtime::host;

use super::settings::Settings;
use crate::{Error, ErrorKind, PinCpus};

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
