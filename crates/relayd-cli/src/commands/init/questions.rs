//! Questions on a terminal. They go to standard error, so that the result can be saved.

use std::io::{self, Write};

#[derive(Clone, Copy)]
pub struct Terminal;

impl Terminal {
    pub fn ask(self, question: &str, default: &str) -> Result<String, String> {
        let shown = if default.is_empty() { String::new() } else { format!(" [{default}]") };
        let _ = write!(io::stderr(), "{question}{shown}: ");
        let answer = io::stdin()
            .lines()
            .next()
            .and_then(Result::ok)
            .ok_or("no answer came, so nothing was changed")?;
        Ok(if answer.trim().is_empty() { default } else { answer.trim() }.to_owned())
    }

    pub fn ask_secret(self, question: &str) -> Result<String, String> {
        rpassword::prompt_password(format!("{question}: "))
            .map_err(|cause| format!("cannot read the answer: {cause}"))
    }

    pub fn confirms(self, question: &str) -> bool {
        self.ask(question, "no").is_ok_and(|answer| matches!(answer.to_lowercase().as_str(), "y" | "yes"))
    }
}
