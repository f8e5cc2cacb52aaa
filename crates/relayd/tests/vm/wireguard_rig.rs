//! Hosts with the kernel's WireGuard. Each is a network namespace that can reach the relay and nothing else.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::{Child, Command};
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::RngCore;
use relayd_wire::key::SecretKey;
use tempfile::TempDir;

use crate::support::udp::wait_until;

/// The manual's relay. `relay.example.com` has only the second address, whose headers leave the least room.
pub const RELAY_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 7));
pub const RELAY_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 7));
pub const FILE_BYTES: u64 = 256 << 10;

pub struct Host {
    pub name: String,
    /// Where the relay reaches it.
    pub address: String,
    pub v4: String,
    key: SecretKey,
    directory: TempDir,
    servers: Vec<Child>,
    serves_files: bool,
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn ip(mut command: Command, batch: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, batch).unwrap();
    output(command.arg("-batch").arg(file.path()));
}

impl Host {
    pub fn new() -> Self {
        static RELAY: Once = Once::new();
        static HOSTS: AtomicU8 = AtomicU8::new(1);
        RELAY.call_once(|| {
            ip(
                Command::new("ip"),
                &format!("address add {RELAY_V4} dev lo\naddress add {RELAY_V6} dev lo\n"),
            );
            fs::write("/etc/hosts", format!("{RELAY_V6} relay.example.com\n")).unwrap();
            // Until its link-local address has passed this check, a link finds no neighbour.
            fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
            fs::write("/proc/sys/net/core/devconf_inherit_init_net", "1").unwrap();
        });
        let number = HOSTS.fetch_add(1, Relaxed);
        let (name, v4, v6) =
            (format!("host{number}"), format!("192.168.{number}"), format!("fd00:{number}:"));
        let outside = format!(
            "netns add {name}
            link add {name} up type veth peer name eth0 netns {name}
            address add {v4}.1/24 dev {name}
            address add {v6}:1/64 dev {name} nodad\n"
        );
        let inside = format!(
            "link set lo up
            link set eth0 up
            address add {v4}.2/24 dev eth0
            address add {v6}:2/64 dev eth0 nodad
            route add default via {v4}.1
            route add ::/0 via {v6}:1\n"
        );
        let (address, key, directory) =
            (format!("[{v6}:2]"), SecretKey::generate(), tempfile::tempdir().unwrap());
        let host = Self {
            name,
            address,
            v4: format!("{v4}.2"),
            key,
            directory,
            servers: Vec::new(),
            serves_files: false,
        };
        ip(Command::new("ip"), &outside);
        ip(host.command("ip"), &inside);
        host
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).args(line.split_whitespace());
        command.current_dir(&self.directory);
        command
    }

    pub fn run(&self, line: &str) -> String {
        output(&mut self.command(line))
    }

    /// Starts a program that runs until the host is dropped.
    pub fn spawn(&mut self, line: &str) {
        self.servers.push(self.command(line).spawn().unwrap());
    }

    pub fn public_key(&self) -> String {
        BASE64_STANDARD.encode(self.key.node_key().as_bytes())
    }

    /// Fills in the keys of a `wg-quick` file, whatever it calls them, and brings it up.
    pub fn wg_quick_up(&self, file: &str, peer: &Self) {
        let fill = |line: &str| match line.split_once(" = ") {
            Some(("PrivateKey", _)) => {
                format!("PrivateKey = {}\n", BASE64_STANDARD.encode(self.key.expose_bytes()))
            }
            Some(("PublicKey", _)) => format!("PublicKey = {}\n", peer.public_key()),
            _ => format!("{line}\n"),
        };
        fs::write(self.directory.path().join("wg0.conf"), file.lines().map(fill).collect::<String>())
            .unwrap();
        self.run("wg-quick up ./wg0.conf");
    }

    pub fn pings(&self, address: &str) -> bool {
        self.command(&format!("ping -c 1 -W 1 -s 1384 {address}")).output().unwrap().status.success()
    }

    /// Fetches random bytes over TCP from `server`, at an address of its own, and compares them.
    pub fn download(&self, server: &mut Self, address: &str) {
        let mut file = vec![0; FILE_BYTES as usize];
        rand::rng().fill_bytes(&mut file);
        fs::write(server.directory.path().join("file"), &file).unwrap();
        if !std::mem::replace(&mut server.serves_files, true) {
            server.spawn(&format!("httpd -f -p {address}:80"));
        }
        wait_until("a download", || {
            let fetched =
                self.command(&format!("timeout 30 wget -q -O - http://{address}/file")).output().unwrap();
            assert!(!fetched.status.success() || fetched.stdout == file, "the file arrived changed");
            fetched.status.success()
        });
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        for server in &mut self.servers {
            let _ = server.kill().and_then(|()| server.wait());
        }
        // Its WireGuard would go on calling the next test's relay.
        let _ = Command::new("ip").args(["netns", "delete", &self.name]).status();
    }
}

/// The `wg-quick` files on a page of the manual.
pub fn files(page: &str) -> Vec<&str> {
    page.split("```ini\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// An MTU that is too high shows as IPv6 fragments at the relay.
pub fn assert_nothing_was_fragmented() {
    let counters = fs::read_to_string("/proc/net/snmp6").unwrap();
    for name in ["Ip6ReasmReqds", "Ip6FragCreates", "Ip6FragFails"] {
        assert_eq!(counters.split_whitespace().skip_while(|word| *word != name).nth(1), Some("0"), "{name}");
    }
}
