//! The options for a relay behind a proxy.

use clap::{Args, ValueEnum};
use relayd::{Builder, ProxyHeader};

#[derive(Debug, Args)]
pub struct Proxies {
    /// The address or range of a proxy in front of DERP; may be repeated
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    trusted_proxy: Vec<String>,

    /// How a trusted proxy names the client
    #[arg(long, value_name = "HEADER", ignore_case = true)]
    proxy_header: Option<Header>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Header {
    ProxyProtocol,
    XForwardedFor,
    XRealIp,
    Forwarded,
}

impl Proxies {
    pub fn configure(&self, builder: Builder) -> Builder {
        let builder = self.trusted_proxy.iter().fold(builder, Builder::trusted_proxy);
        match self.proxy_header {
            None => builder,
            Some(Header::ProxyProtocol) => builder.proxy_header(ProxyHeader::ProxyProtocol),
            Some(Header::XForwardedFor) => builder.proxy_header(ProxyHeader::XForwardedFor),
            Some(Header::XRealIp) => builder.proxy_header(ProxyHeader::XRealIp),
            Some(Header::Forwarded) => builder.proxy_header(ProxyHeader::Forwarded),
        }
    }
}
