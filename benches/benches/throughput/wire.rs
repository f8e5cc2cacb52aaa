//! A veth pair between the load and a relay in a namespace of its own.
//!
//! Over loopback the kernel's receiving is billed to the sender. Here a kernel thread does it on the relay's CPU, so
//! its time can be counted, and with it whatever the kernel forwards.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};

use relayd_benches::Result;

pub const RELAY_HOST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

pub struct Wire {
    /// Keeps the relay's namespace alive until its input ends.
    holder: Child,
    /// The kernel's threads that work for the relay.
    threads: Vec<String>,
}

impl Wire {
    pub fn new(relay_cpu: usize, load_cpu: usize) -> Result<Self> {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut wire = Self { holder: command.spawn()?, threads: Vec::new() };
        BufReader::new(wire.holder.stdout.take().ok_or("unshare has no output")?)
            .read_line(&mut String::new())?;
        let holder = wire.holder.id();
        shell(
            Command::new("unshare"),
            &format!("ip link add load0 type veth peer name wire0 netns {holder}"),
        )?;
        // Without segmentation offload, packets cross one MTU at a time.
        let load = "ethtool -K load0 tso off tx-udp-segmentation off";
        shell(Command::new("unshare"), &format!("{}; {load}", end("load0", "198.18.0.2", load_cpu)))?;
        let mut inside = wire.enter();
        inside.arg("unshare");
        let receiver = shell(inside, &end("wire0", &RELAY_HOST.to_string(), relay_cpu))?;
        let softirq = shell(Command::new("unshare"), &format!("pgrep -x ksoftirqd/{relay_cpu}"))?;
        wire.threads = vec![receiver, softirq];
        Ok(wire)
    }

    /// A command whose arguments are a program to run on the relay's side.
    pub fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.holder.id()));
        command
    }

    pub fn kernel_seconds(&self) -> Result<f64> {
        let seconds = |thread: &String| -> Result<f64> {
            let stat = fs::read_to_string(format!("/proc/{thread}/schedstat"))?;
            Ok(stat.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
        };
        self.threads.iter().map(seconds).sum()
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["link", "delete", "load0"]).status();
        let _ = self.holder.wait();
    }
}

/// Brings one end up, with GRO in a thread on `cpu`, and prints that thread's ID.
fn end(name: &str, address: &str, cpu: usize) -> String {
    format!(
        "ip address add {address}/24 dev {name}; ip link set lo up; ip link set {name} up
        ethtool -K {name} gro on >/dev/null; tc qdisc add dev {name} root pfifo limit 10000
        mount -t sysfs sysfs /sys; echo 1 >/sys/class/net/{name}/threaded
        thread=$(pgrep -n napi/{name}); taskset -pc {cpu} $thread >/dev/null; echo $thread"
    )
}

/// `unshare` gives the script mounts of its own.
fn shell(mut unshare: Command, script: &str) -> Result<String> {
    let output = unshare.args(["--mount", "sh", "-ec", script]).output()?;
    if !output.status.success() {
        let cause = String::from_utf8_lossy(&output.stderr);
        return Err(format!(
            "cannot make the wire, which needs root, iproute2 and ethtool: {}",
            cause.trim()
        )
        .into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}
