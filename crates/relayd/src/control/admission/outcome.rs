use relayd_common::reasons;

reasons! {
    /// A kind of source.
    pub(super) enum Kind {
        Tailnet = "tailnet",
        KeysFile = "keys_file",
        VerifyUrl = "verify_url",
        Tailscaled = "tailscaled",
        Hook = "hook",
    }
}

reasons! {
    /// What came of asking one source about one key. In the last three the source gave no answer.
    pub(super) enum Outcome {
        Allowed = "allowed",
        Denied = "denied",
        Remembered = "remembered",
        FailOpen = "fail_open",
        Unavailable = "unavailable",
    }
}
