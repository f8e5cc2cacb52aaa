//! `-certmode` and the flags that go with it. It follows `certProviderByCertMode` in cmd/derper.

use std::net::IpAddr;
use std::path::PathBuf;

use relayd::{Acme, Tls};

use super::flags::Flags;
use crate::values::text::variable;

const GOOGLE_DIRECTORY: &str = "https://dv.acme-v02.api.pki.goog/directory";

pub fn tls(flags: &Flags) -> Result<Tls, String> {
    let mode = flags.text("certmode");
    let hostname = flags.text("hostname");
    let directory = directory(flags)?;
    let is_ip = hostname.parse::<IpAddr>().is_ok();
    let problem = match (mode, is_ip, flags.is_on("acme-ip-certs")) {
        ("manual", _, false) => {
            // The file names of `NewManualCertManager`.
            let stem: String =
                hostname.matches(|c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.').collect();
            let [cert, key] = ["crt", "key"].map(|ending| directory.join(format!("{stem}.{ending}")));
            return Ok(if is_ip { Tls::FilesOrSelfSigned { cert, key } } else { Tls::Files { cert, key } });
        }
        ("manual" | "gcp", _, true) => "-acme-ip-certs needs -certmode letsencrypt",
        ("letsencrypt" | "gcp", ..) if !flags.is_given("hostname") => {
            "the default -hostname is Tailscale's own; give this server's name or address"
        }
        ("letsencrypt", false, false) | ("letsencrypt", true, true) | ("gcp", false, _) => {
            return acme(flags, directory).map(Tls::Acme);
        }
        ("letsencrypt", true, false) => {
            "-hostname is an IP address; add -acme-ip-certs, or use -certmode manual for a self-signed certificate"
        }
        ("letsencrypt", false, true) => {
            tracing::warn!(
                "-acme-ip-certs has no effect beside a DNS name: clients must connect as {hostname}"
            );
            return acme(flags, directory).map(Tls::Acme);
        }
        ("gcp", true, _) => "-certmode gcp needs -hostname to be a DNS name",
        _ => "-certmode must be manual, letsencrypt or gcp",
    };
    Err(problem.to_owned())
}

fn acme(flags: &Flags, cache: PathBuf) -> Result<Acme, String> {
    let mut acme = Acme::new().autocert_dir(cache);
    if flags.text("certmode") == "gcp" {
        let [Some(id), Some(key), Some(_)] =
            ["acme-eab-kid", "acme-eab-key", "acme-email"].map(|name| flags.optional(name))
        else {
            return Err("-certmode gcp needs -acme-eab-kid, -acme-eab-key and -acme-email".to_owned());
        };
        acme = acme.directory(GOOGLE_DIRECTORY).external_account(id, key);
    }
    if let Some(email) = flags.optional("acme-email") {
        acme = acme.email(email);
    }
    if let Some(url) = variable("RELAYD_ACME_DIRECTORY") {
        acme = acme.directory(url.to_string_lossy());
    }
    Ok(acme)
}

fn directory(flags: &Flags) -> Result<PathBuf, String> {
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(PathBuf::from(variable("HOME")?).join(".cache")));
    let default =
        cache.filter(|_| !flags.is_given("certdir")).map(|cache| cache.join("tailscale/derper-certs"));
    flags.optional("certdir").map(PathBuf::from).or(default).ok_or_else(|| "TLS needs a -certdir".to_owned())
}

#[cfg(test)]
mod tests {
    use super::super::flags::parse_line;
    use super::*;

    fn of(line: &str) -> Result<Tls, String> {
        tls(&parse_line(&format!("-certdir d {line}"))?)
    }

    #[test]
    fn each_mode_uses_derpers_files() {
        let (cert, key) = ("d/2001db81.crt".into(), "d/2001db81.key".into());
        assert_eq!(of("-certmode manual -hostname 2001:db8::1"), Ok(Tls::FilesOrSelfSigned { cert, key }));
        let (cert, key) = ("d/A.test.crt".into(), "d/A.test.key".into());
        assert_eq!(of("-certmode manual -hostname A.test"), Ok(Tls::Files { cert, key }));
        let acme = || Acme::new().autocert_dir("d");
        assert_eq!(of("-hostname a.test"), Ok(Tls::Acme(acme())));
        assert_eq!(of("-hostname 192.0.2.1 -acme-ip-certs"), Ok(Tls::Acme(acme())));
        assert_eq!(
            of("-hostname a.test -certmode gcp -acme-eab-kid id -acme-eab-key a2V5 -acme-email me@a.test"),
            Ok(Tls::Acme(
                acme().directory(GOOGLE_DIRECTORY).external_account("id", "a2V5").email("me@a.test")
            ))
        );
    }

    #[test]
    fn a_dns_name_gets_its_certificate_whatever_acme_ip_certs_says() {
        assert_eq!(of("-hostname a.test -acme-ip-certs").unwrap(), of("-hostname a.test").unwrap());
    }

    #[test]
    fn what_cannot_work_is_named() {
        for (line, phrase) in [
            ("", "Tailscale's own"),
            ("-hostname 192.0.2.1", "add -acme-ip-certs"),
            ("-certmode manual -acme-ip-certs", "needs -certmode letsencrypt"),
            ("-certmode gcp -hostname a.test", "-acme-eab-kid"),
            ("-certmode gcp -hostname 192.0.2.1", "DNS name"),
            ("-certmode auto", "manual, letsencrypt or gcp"),
            ("-certmode manual -certdir=", "-certdir"),
        ] {
            assert!(of(line).unwrap_err().contains(phrase), "{line}");
        }
    }
}
