//! relayd in derper's place: under a name like `derper`, or as `relayd derper`.

mod certificate;
mod flags;
mod listeners;
mod rates;
mod settings;

use std::env;
use std::ffi::OsString;
use std::net::TcpListener;
use std::path::Path;

use relayd::Relay;

use self::flags::Flags;
use super::serve;
use crate::process::logging::{self, LogFormat, LogLevel};
use crate::process::{Failure, output};
use crate::values::text::variable;

const NAME: &str = "derper";

/// Variables that derper heeds and relayd has no use for.
const IDLE_VARIABLES: [&str; 4] = [
    "DERP_PROBER_DEBUG_LOGS",
    "TS_DEBUG_DERP_PER_CLIENT_SEND_QUEUE_DEPTH",
    "TS_DEBUG_VERBOSE_DROPS",
    "TS_DERP_DISABLE_RTT_STATS",
];

/// The words that are derper's, if this process is to be one. It may have taken the place of a binary of any name.
pub fn arguments() -> Result<Option<Vec<OsString>>, Failure> {
    let mut words = env::args_os();
    let program = words.next().unwrap_or_default();
    let program = Path::new(&program).file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut words: Vec<_> = words.collect();
    let stray = words.iter().filter_map(|word| word.to_str()).find(|word| flags::is_derpers(word));
    match (stray, program.starts_with("relayd")) {
        _ if words.first().is_some_and(|word| word == NAME) => Ok(Some(words.split_off(1))),
        (Some(flag), true) => Err(Failure::Usage(format!(
            "{} is one of derper's flags. Run `relayd derper` with those, or see relayd --help",
            flag.split('=').next().unwrap_or_default()
        ))),
        (stray, is_own) => Ok((stray.is_some() || (!is_own && program.contains(NAME))).then_some(words)),
    }
}

pub fn run(arguments: Vec<OsString>, inherited: Vec<TcpListener>) -> Result<(), Failure> {
    let words: Result<Vec<_>, _> = arguments.into_iter().map(OsString::into_string).collect();
    let words = words.map_err(|_| Failure::Usage("the arguments must be UTF-8 text".to_owned()))?;
    let flags = Flags::parse(&words).map_err(Failure::Usage)?;
    if flags.wants_help || flags.is_on("version") {
        let text = if flags.wants_help { flags::usage() } else { format!("{}\n", version()) };
        return output(&text);
    }
    let verbose = variable("DERP_DEBUG_LOGS").and_then(|value| flags::boolean(value.to_str()?));
    let level = if verbose == Some(true) { LogLevel::Debug } else { LogLevel::Info };
    logging::init(level, LogFormat::Text, crate::process::drop_loading_capabilities);
    if let Some(position) = flags.stray {
        // Not quoted, since it may be a secret.
        tracing::warn!(
            "argument {position} is no flag, so it and those after it have no effect, as in derper. \
             A true or false value needs an equals sign: -stun=false."
        );
    }
    let builder = settings::builder(&flags).map_err(Failure::Usage)?;
    for name in flags.unused() {
        tracing::warn!("-{name} has no effect beside these other flags, as in derper");
    }
    for name in IDLE_VARIABLES.into_iter().filter(|name| variable(name).is_some()) {
        tracing::warn!("the variable {name} has no effect on relayd");
    }
    serve::run(builder, inherited, || Ok((settings::builder(&flags)?, level)), describe)
}

fn version() -> String {
    format!("relayd {} (with the flags of derper 1.102.5)", env!("CARGO_PKG_VERSION"))
}

fn describe(relay: &Relay) -> String {
    let addresses = relay.addresses();
    let rows = [
        ("DERP", addresses.derp.map(|address| address.to_string())),
        ("HTTP", addresses.http.map(|address| address.to_string())),
        ("STUN", addresses.stun.map(|address| address.to_string())),
        ("server key", Some(relay.key().to_string())),
        ("CertName", relay.derp_map().ok().and_then(|map| map.pin().map(str::to_owned))),
    ];
    let mut text = format!("{} is serving\n\n", version());
    text.extend(rows.into_iter().filter_map(|(name, value)| Some(format!("  {name:<12}{}\n", value?))));
    text + "\n"
}
