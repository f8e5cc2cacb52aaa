//! The options for the certificate, ACME, the plain-HTTP listener and derper's key file.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use relayd::{Acme, Builder, Tls};

use super::derp::Derp;
use crate::values::address::{Listen, every_interface};
use crate::values::text;

#[derive(Debug, Args)]
pub struct Certificates {
    /// Where the certificate comes from [default: self-signed, or files with --cert]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    pub tls: Option<TlsMode>,

    /// The PEM certificate chain, leaf first
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,

    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,

    /// Plain HTTP, for ACME challenges and captive-portal checks [default: off, or :80 with --tls acme]
    #[arg(long, value_name = "ADDR|off")]
    http: Option<Listen>,

    /// The ACME authority's directory [default: Let's Encrypt's]
    #[arg(long, value_name = "URL")]
    acme_directory: Option<String>,

    /// The PEM root of the ACME directory's server, if that is a private one
    #[arg(long, value_name = "FILE")]
    acme_ca: Option<PathBuf>,

    /// The contact address of a new ACME account
    #[arg(long, value_name = "ADDRESS")]
    acme_email: Option<String>,

    /// The key ID for external account binding
    #[arg(long, value_name = "ID")]
    acme_eab_kid: Option<String>,

    /// A file that holds the base64 HMAC key for external account binding
    #[arg(long, value_name = "FILE")]
    acme_eab_key_file: Option<PathBuf>,

    /// Keep ACME's files in derper's -certdir, and not in the state directory
    #[arg(long, value_name = "DIR")]
    derper_cert_dir: Option<PathBuf>,

    /// Keep the server key in derper's -c file, and not in the state directory
    #[arg(long, value_name = "FILE")]
    derper_key_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TlsMode {
    SelfSigned,
    Acme,
    Files,
    Off,
}

impl Certificates {
    pub fn configure(&self, mut builder: Builder, derp: &Derp) -> Result<Builder, String> {
        builder = builder.tls(self.tls()?);
        let acme = self.tls == Some(TlsMode::Acme);
        if !acme && (self.acme() != Acme::new() || self.acme_eab_kid.is_some()) {
            tracing::warn!("the ACME options are not used, because --tls is not acme");
        }
        let beside_derp = match derp.listen {
            Some(Listen(address)) => address.map(|address| SocketAddr::new(address.ip(), 80)),
            None => derp.hostname.as_ref().map(|_| every_interface(80)),
        };
        builder = self
            .http
            .map_or(beside_derp.filter(|_| acme), |given| given.0)
            .into_iter()
            .fold(builder, Builder::http);
        Ok(self.derper_key_file.iter().fold(builder, Builder::derper_key_file))
    }

    fn tls(&self) -> Result<Tls, String> {
        let has_files = self.cert.is_some() || self.key.is_some();
        let mode = self.tls.unwrap_or(if has_files { TlsMode::Files } else { TlsMode::SelfSigned });
        if has_files && mode != TlsMode::Files {
            tracing::warn!("--cert and --key are not used, because --tls is not files");
        }
        match (mode, self.cert.clone(), self.key.clone()) {
            (TlsMode::SelfSigned, ..) => Ok(Tls::SelfSigned),
            (TlsMode::Acme, ..) => Ok(Tls::Acme(self.acme())),
            (TlsMode::Off, ..) => Ok(Tls::Off),
            (TlsMode::Files, Some(cert), Some(key)) => Ok(Tls::Files { cert, key }),
            (TlsMode::Files, ..) => Err("a certificate from files needs both --cert and --key".to_owned()),
        }
    }

    /// All but the secret.
    fn acme(&self) -> Acme {
        let mut acme = self.acme_directory.iter().fold(Acme::new(), Acme::directory);
        acme = self.acme_ca.iter().fold(acme, Acme::directory_ca);
        acme = self.acme_email.iter().fold(acme, Acme::email);
        self.derper_cert_dir.iter().fold(acme, Acme::autocert_dir)
    }

    pub fn with_secrets(&self, builder: Builder) -> Result<Builder, String> {
        match (&self.acme_eab_kid, &self.acme_eab_key_file) {
            _ if self.tls != Some(TlsMode::Acme) => Ok(builder),
            (None, None) => Ok(builder),
            (Some(id), Some(file)) => {
                Ok(builder.tls(Tls::Acme(self.acme().external_account(id, text::read(file)?))))
            }
            _ => Err("external account binding needs both --acme-eab-kid and --acme-eab-key-file".to_owned()),
        }
    }
}
