/// What encrypts a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TlsMode {
    #[default]
    Off,
    Rustls,
    Kernel,
}

impl TlsMode {
    pub fn label(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Rustls => "rustls",
            Self::Kernel => "kernel",
        }
    }
}
