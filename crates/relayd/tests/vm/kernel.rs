//! Forwarding in the kernel, between the kernel's own WireGuard, by a relayd that runs as the systemd unit runs it.

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::support::udp::wait_until;
use crate::wireguard::{SERVER_FILE, WIREGUARD_PAGE};
use crate::wireguard_rig::{FILE_BYTES, Host, RELAY_V4, RELAY_V6, assert_nothing_was_fragmented, files};

const UNIT: &str = include_str!("../../../../packaging/systemd/relayd.service");

struct Daemon(Child);

fn of_unit(key: &str) -> &'static str {
    UNIT.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap()
}

fn run(line: &str) -> String {
    let output = Command::new("bash").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

impl Daemon {
    fn start(flags: &str) -> Self {
        let user = of_unit("User");
        fs::write("/etc/passwd", format!("{user}:x:999:999::/:/bin/false\n")).unwrap();
        run(&format!("rm -rf /tmp/state; mkdir -m 700 /tmp/state; chown {user} /tmp/state"));
        let set =
            |key| format!("-all,{}", of_unit(key).replace("CAP_", "+").replace(' ', ",").to_lowercase());
        let (ambient, bounding) = (set("AmbientCapabilities"), set("CapabilityBoundingSet"));
        let line = format!(
            "--reuid {user} --regid 999 --clear-groups --no-new-privs --inh-caps {ambient} --ambient-caps {ambient} \
             --bounding-set {bounding} relayd --listen off --stun off --peer-relay off --admin 127.0.0.1:9340 \
             --state-dir /tmp/state {flags}"
        );
        let mut child = Command::new("setpriv").args(line.split(' ')).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        Self(child)
    }

    fn kernel_bytes(&self) -> u64 {
        let metrics = run("wget -q -O - http://127.0.0.1:9340/metrics");
        let value =
            metrics.lines().find_map(|line| line.strip_prefix("relayd_kernel_forwarded_bytes_total "));
        value.unwrap().parse().unwrap()
    }

    fn await_kernel(&self, mut download: impl FnMut()) {
        let before = self.kernel_bytes();
        wait_until("the kernel to forward a file's worth", || {
            download();
            self.kernel_bytes() - before > FILE_BYTES
        });
    }

    fn stop(mut self) {
        run(&format!("kill {}", self.0.id()));
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Before Linux 6.6 the programs are clsact filters, which outlive a process that is killed.
#[test]
fn the_hub_forwards_after_another_relayd_was_killed() {
    let (a, mut b) = (Host::new(), Host::new());
    let members = format!("--wireguard-peer {} --wireguard-peer {}", a.public_key(), b.public_key());
    let flags = format!("--wireguard-hub [{RELAY_V6}]:51820 {members}");
    drop(Daemon::start(&format!("{flags} --kernel-forwarding on")));
    let relay = Daemon::start(&flags);
    let file = files(WIREGUARD_PAGE)[1];
    a.wg_quick_up(file, &b);
    b.wg_quick_up(&file.replace("0.1/24", "0.2/24").replace("0.2/32", "0.1/32"), &a);

    relay.await_kernel(|| a.download(&mut b, "10.9.0.2"));
    assert_nothing_was_fragmented();
    relay.stop();
    assert_eq!(
        run(&format!("for hook in ingress egress; do /sbin/tc filter show dev {} $hook; done", a.name)),
        ""
    );
}

#[test]
fn a_forward_over_ipv4() {
    let (client, mut server) = (Host::new(), Host::new());
    let relay = Daemon::start(&format!("--wireguard-forward :443={}:51820", server.v4));
    server.wg_quick_up(SERVER_FILE, &client);
    client
        .wg_quick_up(&files(WIREGUARD_PAGE)[0].replace("relay.example.com", &RELAY_V4.to_string()), &server);
    relay.await_kernel(|| client.download(&mut server, "10.8.0.1"));
}

/// The server takes nothing in the clear, so a download shows that nothing went round IPsec.
#[test]
fn a_leg_under_ipsec_is_left_to_the_stack() {
    let (client, mut server) = (Host::new(), Host::new());
    let relay = Daemon::start(&format!("--wireguard-forward :443={}:51820", server.address));
    server.wg_quick_up(SERVER_FILE, &client);
    // Leaves room for ESP, since other tests count the guest's fragments.
    client.wg_quick_up(&files(WIREGUARD_PAGE)[0].replace("MTU = 1420", "MTU = 1280"), &server);
    relay.await_kernel(|| client.download(&mut server, "10.8.0.1"));

    let far = server.address.trim_matches(['[', ']']).to_owned();
    let near = far.replace("::2", "::1");
    let aead = format!("aead rfc4106(gcm(aes)) 0x{} 128", "11".repeat(20));
    for (from, to, at_relay, at_server) in [(&near, &far, "out", "in"), (&far, &near, "in", "out")] {
        let state = format!("ip xfrm state add src {from} dst {to} proto esp spi 256 mode tunnel {aead}");
        let policy = |direction| {
            format!(
                "ip xfrm policy add src {from} dst {to} proto 17 dir {direction} tmpl src {from} dst {to} proto esp mode tunnel"
            )
        };
        run(&format!("{}; {}", state.replace('(', "\\(").replace(')', "\\)"), policy(at_relay)));
        server.run(&state);
        server.run(&policy(at_server));
    }
    std::thread::sleep(std::time::Duration::from_secs(2));
    let before = relay.kernel_bytes();
    client.download(&mut server, "10.8.0.1");
    assert_eq!(relay.kernel_bytes(), before);
}
