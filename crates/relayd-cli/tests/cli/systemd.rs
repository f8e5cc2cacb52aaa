//! The test plays systemd's part.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use crate::rig::{Home, LOCAL, fails, start};

/// Passes `listener` as descriptor 3.
fn activated(home: &Home, listener: &TcpListener, options: &str) -> Command {
    let script = "export LISTEN_FDS=1 LISTEN_PID=$$ WATCHDOG_PID=$$; exec 3<&0 </dev/null";
    let mut command = home.relayd_after(script, &format!("{LOCAL} --tls off {options}"));
    command.stdin(OwnedFd::from(listener.try_clone().unwrap()));
    command
}

#[test]
fn a_connection_made_between_two_runs_is_served_by_the_second() {
    let (home, listener) = (Home::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    for _ in 0..2 {
        let (mut early, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        early.write_all(b"GET /derp/probe HTTP/1.0\r\n\r\n").unwrap();
        let (relay, _) = start(&mut activated(&home, &listener, &format!("--listen {address}")));
        early.read_to_string(&mut answer).unwrap();
        assert!(answer.contains(" 200 "), "{answer}");
        relay.signal("TERM");
        assert_eq!(relay.finish().0, Some(0));
    }
    fails(&mut activated(&home, &listener, ""), 2, &[&address.to_string(), "ListenStream"]);
}

#[test]
fn it_reports_readiness_feeds_the_watchdog_and_says_when_it_stops() {
    let home = Home::new();
    let manager = UnixDatagram::bind(home.path("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut command = home.relayd_after("export WATCHDOG_PID=$$", LOCAL);
    let (relay, _) = start(command.env("NOTIFY_SOCKET", home.path("notify")).env("WATCHDOG_USEC", "300000"));
    let mut messages = std::iter::repeat_with(|| {
        let mut buffer = [0; 256];
        let length = manager.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).trim().to_owned()
    });
    assert_eq!(messages.by_ref().take(3).collect::<Vec<_>>(), ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    relay.signal("TERM");
    assert_eq!(messages.find(|message| message != "WATCHDOG=1").unwrap(), "STOPPING=1");
}
