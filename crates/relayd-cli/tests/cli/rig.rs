use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use relayd_dial::{Dialer, Trust};
use relayd_load::{Load, Pace, Workload};
use tempfile::TempDir;

/// Every service on a free port of loopback.
pub const LOCAL: &str =
    "--listen 127.0.0.1:0 --stun 127.0.0.1:0 --peer-relay 127.0.0.1:0 --admin 127.0.0.1:0 --shards 1";

/// The header for a relay that has `sesame` as its admin token.
pub const SESAME: &str = "Authorization: Bearer sesame\r\n";

/// A home and working directory, with an environment that holds nothing else.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn relayd(&self, arguments: &str) -> Command {
        self.prepare(Command::new(env!("CARGO_BIN_EXE_relayd")), arguments)
    }

    /// The same, in a shell that has first run `script`.
    pub fn relayd_after(&self, script: &str, arguments: &str) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!(r#"{script}; exec "$0" "$@""#), env!("CARGO_BIN_EXE_relayd")]);
        self.prepare(shell, arguments)
    }

    fn prepare(&self, mut command: Command, arguments: &str) -> Command {
        command
            .args(arguments.split_whitespace())
            .env_clear()
            // These tests have no network namespace of their own.
            .env("RELAYD_KERNEL_FORWARDING", "off")
            .env("HOME", self.0.path())
            .current_dir(&self.0);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

/// A process that is killed if a test fails.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{name} {}", self.0.id()))
                .status()
                .unwrap()
                .success()
        );
    }

    /// The exit code, and what is left of stdout and stderr.
    pub fn finish(mut self) -> (Option<i32>, String, String) {
        let status = eventually(|| self.0.try_wait().unwrap());
        let rest = |pipe: Option<&mut dyn Read>| pipe.map(|pipe| std::io::read_to_string(pipe).unwrap());
        let stdout = rest(self.0.stdout.as_mut().map(|pipe| pipe as _));
        let stderr = rest(self.0.stderr.as_mut().map(|pipe| pipe as _));
        (status.code(), stdout.unwrap_or_default(), stderr.unwrap_or_default())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match attempt() {
            Some(value) => return value,
            None => assert!(Instant::now() < deadline, "waited too long"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn succeeds(command: &mut Command) -> String {
    let (code, stdout, stderr) = Process(command.spawn().unwrap()).finish();
    assert_eq!(code, Some(0), "{stderr}");
    stdout
}

pub fn fails(command: &mut Command, code: i32, phrases: &[&str]) -> String {
    let (actual, _, stderr) = Process(command.spawn().unwrap()).finish();
    assert_eq!(actual, Some(code), "{stderr}");
    assert!(phrases.iter().all(|phrase| stderr.contains(phrase)), "no {phrases:?} in {stderr}");
    stderr
}

/// Starts a relay and reads its summary, which ends with the DERP map and a second empty line.
pub fn start(command: &mut Command) -> (Process, String) {
    let mut process = Process(command.spawn().unwrap());
    let mut stdout = BufReader::new(process.0.stdout.take().unwrap());
    let mut summary = String::new();
    while summary.matches("\n\n").count() < 2 {
        if stdout.read_line(&mut summary).unwrap() == 0 {
            panic!("relayd ended: {:?}", process.finish());
        }
    }
    (process, summary)
}

/// The first word after a label of the summary.
pub fn field<'a>(summary: &'a str, label: &str) -> &'a str {
    summary.split_once(&format!("  {label} ")).unwrap().1.split_whitespace().next().unwrap()
}

pub fn exchange(address: &str, request: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    std::io::read_to_string(stream).unwrap()
}

pub fn status_of(address: &str, path: &str, token: &str) -> u16 {
    exchange(address, &format!("GET {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n"))[9..12]
        .parse()
        .unwrap()
}

/// The value of one series, such as `relayd_derp_clients`.
pub fn metric(summary: &str, series: &str) -> f64 {
    let page = exchange(field(summary, "admin"), "GET /metrics HTTP/1.0\r\n\r\n");
    page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap()
}

/// For the DERP listener of a relay that printed `summary`.
pub fn dialer(summary: &str) -> Dialer {
    let url = format!("https://{}", field(summary, "DERP")).parse().unwrap();
    Dialer::new(url, &Trust::Pin(field(summary, "certname:").trim_matches('"').parse().unwrap())).unwrap()
}

/// Two clients that are logged in, and will send checked packets for a moment.
pub fn pair(summary: &str) -> Load {
    let (pace, duration) = (Pace::Window(4), Duration::from_millis(200));
    Load::derp(&dialer(summary), Workload { pairs: 1, size: 1400, burst: 1, pace, duration, probe: false })
        .unwrap()
}

pub fn assert_carried(pair: Load) {
    let report = pair.run().unwrap();
    assert!(report.packets > 0 && report.corrupt == 0, "{report:?}");
}
