//! Where the database is, and how it is trusted.

use std::net::IpAddr;
use std::path::PathBuf;

use relayd_common::limits::dial::STEP;
use relayd_dial::Trust;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

/// It has no `Debug`, because of the password.
#[derive(Clone)]
pub struct Address {
    pub(crate) config: Config,
    pub(crate) trust: Trust,
}

impl Address {
    /// Reads libpq's URL. Unlike there, another host's certificate is checked unless `sslmode` says otherwise. An error holds none of the text.
    pub fn parse(url: &str, password: Option<&str>) -> Result<Self, String> {
        let expected = "the database must be postgres://USER@HOST[:PORT]/NAME[?sslmode=…&sslrootcert=FILE]";
        let (place, query) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
        if !["postgres://", "postgresql://"].iter().any(|scheme| place.starts_with(scheme)) {
            return Err(expected.into());
        }
        // The driver knows neither these modes nor this file.
        let (mut mode, mut ca_file, mut rest) = (None, None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match form_urlencoded::parse(pair.as_bytes()).next() {
                Some((name, value)) if name == "sslmode" => mode = Some(value),
                Some((name, value)) if name == "sslrootcert" => {
                    ca_file = (value != "system").then(|| PathBuf::from(&*value))
                }
                _ => rest.push(pair),
            }
        }
        let mut config: Config = format!("{place}?{}", rest.join("&"))
            .parse()
            .map_err(|_| format!("{expected}, with any / ? @ or % in a password escaped"))?;
        if config.get_hosts().is_empty() || config.get_user().is_none() {
            return Err(expected.into());
        }
        let is_local = |host: &Host| match host {
            Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
            Host::Unix(_) => true,
        };
        let (ssl_mode, checks) = match mode.as_deref() {
            None if ca_file.is_none() && config.get_hosts().iter().all(is_local) => (SslMode::Prefer, false),
            None | Some("verify-full" | "verify-ca") => (SslMode::Require, true),
            Some("require") => (SslMode::Require, ca_file.is_some()),
            Some("prefer" | "allow") => (SslMode::Prefer, false),
            Some("disable") => (SslMode::Disable, false),
            Some(_) => {
                return Err("the database's sslmode must be verify-full, require, prefer or disable".into());
            }
        };
        let trust = if checks { Trust::Roots { ca_file } } else { Trust::Anything };
        trust.client_config().map_err(|error| format!("the database's sslrootcert: {error}"))?;
        config.ssl_mode(ssl_mode).application_name("relayd").connect_timeout(STEP);
        if let Some(password) = password {
            config.password(password);
        }
        Ok(Self { config, trust })
    }

    pub fn has_password(&self) -> bool {
        self.config.get_password().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_hosts_certificate_is_checked_unless_that_is_turned_off() {
        for (url, mode, is_checked) in [
            ("postgres://me@db.example/relayd", SslMode::Require, true),
            ("postgresql://me@localhost,db.example/relayd?connect_timeout=3", SslMode::Require, true),
            (" postgres://me@[::1]:5433/relayd\n", SslMode::Prefer, false),
            ("postgres://me@db.example/relayd?sslmode=require", SslMode::Require, false),
            ("postgres://me@db.example/relayd?sslmode=disable", SslMode::Disable, false),
        ] {
            let address = Address::parse(url, None).unwrap();
            assert_eq!(
                (address.config.get_ssl_mode(), address.trust != Trust::Anything),
                (mode, is_checked),
                "{url}"
            );
        }
    }

    #[test]
    fn an_error_repeats_no_password() {
        for url in [
            "mysql://me:sesame@db/a",
            "postgres://me:sesame@db:x/a",
            "postgres://me:ses/ame@db/a?sesame=1",
            "postgres://me@db/a?sslmode=sesame",
        ] {
            assert!(
                !Address::parse(url, None).err().unwrap().contains("ame@")
                    && !Address::parse(url, None).err().unwrap().contains("sesame")
            );
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn database_urls() {
        relayd_fuzz::text(&["postgres://me:%41@[::1]:1,a/b?sslmode=disable&options=-c"], |text| {
            assert!(
                Address::parse(&format!("{text}&sslmode=disable"), Some("word"))
                    .ok()
                    .is_none_or(|it| it.has_password())
            );
        });
    }
}
