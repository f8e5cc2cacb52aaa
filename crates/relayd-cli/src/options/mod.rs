//! The relay's options. Each file declares some flags and gives their values to the library's `Builder`.
//!
//! A flag is all that an option needs: `config` derives its TOML key and its `RELAYD_*` variable.

mod admission;
mod certificates;
mod derp;
mod rates;
mod set;
mod site;
#[cfg(feature = "tailnet")]
mod tailnet;
mod tuning;
mod wireguard;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{ArgMatches, Args, Command, CommandFactory, FromArgMatches};
use relayd::{Builder, Relay};
use relayd_wire::status::ADMIN_TOKEN_FILE;

pub use self::certificates::TlsMode;
pub use self::set::set;
use crate::process::logging::{LogFormat, LogLevel};
use crate::values::address::Listen;
use crate::values::text::{self, ADMIN_TOKEN_VARIABLE, variable};

const SYSTEM_STATE_DIR: &str = "/var/lib/relayd";

#[derive(Debug, Args)]
pub struct Options {
    /// A TOML file of options
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    pub derp: derp::Derp,

    #[command(flatten)]
    pub derp_map: derp::DerpMap,
    #[command(flatten)]
    pub certificates: certificates::Certificates,

    #[command(flatten)]
    proxies: derp::Proxies,

    #[command(flatten)]
    site: site::Site,

    #[command(flatten)]
    udp: derp::Udp,

    #[command(flatten)]
    rates: rates::Rates,

    #[cfg(feature = "tailnet")]
    #[command(flatten)]
    tailnets: tailnet::Tailnets,

    #[command(flatten)]
    admission: admission::Admission,

    #[command(flatten)]
    pub mesh: derp::Mesh,

    #[command(flatten)]
    database: derp::Database,

    #[command(flatten)]
    wireguard: wireguard::WireGuard,

    /// Health, metrics and the admin API
    #[arg(long, value_name = "ADDR|off", default_value = "127.0.0.1:9340")]
    pub admin: Listen,

    /// A file that holds the admin token, which RELAYD_ADMIN_TOKEN may hold instead [default: admin.token in the state directory]
    #[arg(long, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,

    /// Where the key and certificate are kept [default: ~/.local/state/relayd]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    #[command(flatten)]
    tuning: tuning::Tuning,

    /// How much is logged to standard error
    #[arg(long, value_name = "LEVEL", ignore_case = true, default_value = "info")]
    pub log_level: LogLevel,

    /// The form of each log line
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,
}

impl Options {
    /// Reads no secret, so that a command which serves nothing needs no access to them.
    pub fn builder(&self) -> Result<Builder, String> {
        let mut builder = Relay::builder().state_dir(self.state_dir());
        builder = self.derp.configure(builder);
        builder = self.derp_map.configure(builder);
        builder = self.certificates.configure(builder, &self.derp)?;
        builder = self.udp.configure(builder, &self.derp);
        builder = self.wireguard.configure(builder);
        builder = set(builder, Builder::admin, self.admin.0);
        builder = self.proxies.configure(builder);
        builder = self.site.configure(builder);
        builder = self.admission.configure(builder);
        builder = builder.limits(self.rates.limits()?);
        Ok(self.tuning.configure(builder))
    }

    pub fn builder_with_secrets(&self) -> Result<Builder, String> {
        let builder = self.builder()?;
        #[cfg(feature = "tailnet")]
        let builder = self.tailnets.configure(builder)?;
        #[cfg(not(feature = "tailnet"))]
        if let Some((name, _)) = crate::values::auth_key::from_variables()? {
            return Err(format!("this relayd was built without the tailnet feature; unset {name}"));
        }
        let builder = self.mesh.configure(builder)?;
        let builder = self.database.configure(builder)?;
        let builder = self.certificates.with_secrets(builder)?;
        Ok(set(builder, Builder::admin_token, self.admin_token()?))
    }

    pub fn admin_token(&self) -> Result<Option<String>, String> {
        let token = match &self.admin_token_file {
            Some(path) => Some(text::read(path)?),
            None => variable(ADMIN_TOKEN_VARIABLE).map(|token| token.to_string_lossy().into_owned()),
        };
        Ok(token.map(|token| token.trim().to_owned()))
    }

    /// The tokens that a relay on this host has made for itself, as far as this user may read them. Unless the options
    /// name a state directory, that relay may be this user's or the system's.
    pub fn stored_admin_tokens(&self, relay: SocketAddr) -> Vec<String> {
        let directories = match &self.state_dir {
            Some(named) => vec![named.clone()],
            None if relay.ip().is_loopback() => vec![self.state_dir(), SYSTEM_STATE_DIR.into()],
            None => Vec::new(),
        };
        let read =
            |directory: &PathBuf| Some(text::read(&directory.join(ADMIN_TOKEN_FILE)).ok()?.trim().to_owned());
        directories.iter().filter_map(read).collect()
    }

    pub fn state_dir(&self) -> PathBuf {
        // systemd sets STATE_DIRECTORY, to a list.
        let of_service = || std::env::split_paths(&variable("STATE_DIRECTORY")?).next();
        let under = |name, rest| {
            variable(name).map(|base| PathBuf::from(base).join(rest)).filter(|p| p.is_absolute())
        };
        (self.state_dir.clone())
            .or_else(of_service)
            .or_else(|| under("XDG_STATE_HOME", "relayd"))
            .or_else(|| under("HOME", ".local/state/relayd"))
            .unwrap_or_else(|| SYSTEM_STATE_DIR.into())
    }
}

/// A kind of `[[table]]` in the config file.
pub struct Table {
    /// Has the table's name, and its keys as flags.
    pub command: fn() -> Command,
    /// Adds one such table to the options.
    pub add: fn(&mut Options, &ArgMatches) -> Result<(), clap::Error>,
}

pub const TABLES: &[Table] = &[
    Table {
        command: wireguard::GroupTable::command,
        add: |options, keys| {
            FromArgMatches::from_arg_matches(keys).map(|it| options.wireguard.groups.push(it))
        },
    },
    Table {
        command: rates::TenantTable::command,
        add: |options, keys| FromArgMatches::from_arg_matches(keys).map(|it| options.rates.tables.push(it)),
    },
    Table {
        command: rates::LimitTable::command,
        add: |options, keys| {
            FromArgMatches::from_arg_matches(keys).map(|it| options.rates.limit_tables.push(it))
        },
    },
    #[cfg(feature = "tailnet")]
    Table {
        command: tailnet::TailnetTable::command,
        add: |options, keys| {
            FromArgMatches::from_arg_matches(keys).map(|it| options.tailnets.tables.push(it))
        },
    },
];
