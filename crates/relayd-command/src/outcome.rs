//! How a command ends: with its result on standard output, or with a failure.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::logging;

/// Why the command stops, in words for the operator.
#[derive(Debug)]
pub enum Failure {
    /// The options are wrong, so trying again cannot help.
    Usage(String),
    Other(String),
}

#[cfg(feature = "relay")]
impl From<relayd::Error> for Failure {
    fn from(error: relayd::Error) -> Self {
        match error.kind() {
            relayd::ErrorKind::Invalid => Self::Usage(error.to_string()),
            _ => Self::Other(error.to_string()),
        }
    }
}

/// Prints a command's result.
pub fn output(text: &str) -> Result<(), Failure> {
    print(text).map_err(|cause| Failure::Other(format!("cannot write to standard output: {cause}")))
}

/// Writes to standard output. A reader that has gone, as `head` does, is no fault.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn exit(outcome: Result<(), Failure>) -> ExitCode {
    logging::flush();
    let (code, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Usage(message)) => (2, message),
        Err(Failure::Other(message)) => (1, message),
    };
    // Unlike `eprintln!`, this does not panic on a closed pipe.
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

pub fn block_on(command: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| Failure::Other(format!("cannot start: {cause}")))?;
    let outcome = runtime.block_on(command);
    // A look-up of a name may be under way, and cannot be cancelled.
    runtime.shutdown_background();
    outcome
}
