use std::io::{self, Write};

use super::Failure;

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
