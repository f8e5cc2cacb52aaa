//! `relayd init`: from flags and a few questions to a config file, a secret and a certificate.

mod addresses;
mod files;
mod next_steps;
mod plan;

use std::fs;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::Args;
use nix::unistd::{User, geteuid};

use self::plan::{Plan, Terminal, first};
use crate::config::Layer;
use crate::config::file::Contents;
use crate::options::Options;
use crate::process::{Failure, output};
use crate::values::text::variable;

const SYSTEM_CONFIG: &str = "/etc/relayd/relayd.toml";
const SYSTEM_STATE: &str = "/var/lib/relayd";
const SYSTEM_USER: &str = "relayd";

#[derive(Debug, Args)]
#[command(next_help_heading = "Init options")]
#[command(after_help = "Every other option that is given goes into the config file, which --config names.")]
pub struct Init {
    /// Ask nothing, even on a terminal
    #[arg(long)]
    yes: bool,
    /// Replace values of the config file, and an auth key, that differ
    #[arg(long)]
    force: bool,
    /// Who the relay runs as, and so owns its state and its secret [default: relayd, for the system's own paths]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

type Load = fn(&Path) -> Result<(Contents, Options), String>;

impl Init {
    pub fn run(&self, mut given: Layer, options: &Options, load: Load) -> Result<(), Failure> {
        let config = first(&given, "config").map_or_else(default_config, PathBuf::from);
        given.remove("config");
        let existing = match fs::exists(&config) {
            Ok(false) => Contents::default(),
            _ => load(&config).map_err(Failure::Usage)?.0,
        };
        let terminal = (!self.yes && std::io::stdin().is_terminal()).then_some(Terminal);
        let state =
            if config == Path::new(SYSTEM_CONFIG) { SYSTEM_STATE.into() } else { options.state_dir() };
        let plan = Plan::make(given, &existing, &config, &state, terminal).map_err(Failure::Usage)?;

        let replaced = plan.replaces(&existing);
        let question = format!("Replace {} of {}?", replaced.join(", "), config.display());
        if !(replaced.is_empty()
            || self.force
            || terminal.is_some_and(|terminal| terminal.confirms(&question)))
        {
            return Err(Failure::Usage(format!(
                "{} has another {}, so nothing was changed; add --force to replace that",
                config.display(),
                replaced.join(", ")
            )));
        }

        let owner = self.owner(&config).map_err(Failure::Usage)?;
        let (written, options) = files::write(&plan, &config, owner.as_ref(), |draft| {
            let (written, options) = load(draft).map_err(Failure::Usage)?;
            options.builder_with_secrets().map_err(Failure::Usage)?.check()?;
            for path in ["cert", "key"].iter().filter_map(|name| first(&written.options, name)) {
                owner.iter().try_for_each(|owner| files::check_readable(Path::new(&path), owner))?;
            }
            Ok((written, options))
        })?;
        files::make_state(&options.state_dir(), owner.as_ref())?;
        options.builder().map_err(Failure::Usage)?.prepare()?;
        output(&next_steps::describe(
            &config,
            config == Path::new(SYSTEM_CONFIG),
            &written.options,
            &options,
        )?)
    }

    fn owner(&self, config: &Path) -> Result<Option<User>, String> {
        match &self.user {
            Some(name) => {
                User::from_name(name).ok().flatten().map(Some).ok_or(format!("there is no user {name:?}"))
            }
            None if config == Path::new(SYSTEM_CONFIG) => Ok(User::from_name(SYSTEM_USER).ok().flatten()),
            None => Ok(None),
        }
    }
}

fn default_config() -> PathBuf {
    let home = || Some(PathBuf::from(variable("HOME")?).join(".config"));
    let base = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(home);
    base.filter(|_| !geteuid().is_root()).map_or(SYSTEM_CONFIG.into(), |base| base.join("relayd/relayd.toml"))
}
