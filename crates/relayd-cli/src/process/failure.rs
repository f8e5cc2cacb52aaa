/// Why the command stops, in words for the operator.
#[derive(Debug)]
pub enum Failure {
    /// The options are wrong, so trying again cannot help.
    Usage(String),
    Other(String),
}

impl From<relayd::Error> for Failure {
    fn from(error: relayd::Error) -> Self {
        match error.kind() {
            relayd::ErrorKind::Invalid => Self::Usage(error.to_string()),
            _ => Self::Other(error.to_string()),
        }
    }
}
