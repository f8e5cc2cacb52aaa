//! A relay in a process of its own, so that its CPU time can be told from the load's.
//!
//! The child is this same program. It prints where it listens, answers each line of two disco keys with
//! their endpoint, and ends when its input does.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use relayd::{DiscoKey, Io, Tls};
use relayd_dial::Dialer;
use relayd_load::Rendezvous;
use relayd_runtime::host::pin_to_cpu;

use crate::{Result, allocate, describe, dialer, local_relay};

const FLAG: &str = "--child-relay";
/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

pub struct ChildRelay {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
    description: String,
}

impl ChildRelay {
    /// In a child, serves until the parent is done and returns true. `main` calls it first.
    pub fn serve_if_child() -> Result<bool> {
        let arguments: Vec<_> = std::env::args().skip(1).collect();
        let [flag, cpu, uring, tls] = &arguments[..] else { return Ok(false) };
        if flag != FLAG {
            return Ok(false);
        }
        // The relay's threads inherit this.
        pin_to_cpu(cpu.parse()?)?;
        let io = if uring.parse()? { Io::Uring } else { Io::Epoll };
        let relay =
            local_relay().io(io).tls(if tls.parse()? { Tls::SelfSigned } else { Tls::Off }).start()?;
        println!("{}", describe(&relay)?);
        for line in std::io::stdin().lines() {
            let line = line?;
            let (a, b) = line.split_once(' ').ok_or("expected two disco keys")?;
            let Rendezvous { address, server_disco, vni } = allocate(&relay, [a.parse()?, b.parse()?])?;
            println!("{address} {server_disco} {vni}");
        }
        Ok(true)
    }

    pub fn start(cpu: usize, io: Io, tls: bool) -> Result<Self> {
        let mut process = Command::new(std::env::current_exe()?)
            .args([FLAG.to_owned(), cpu.to_string(), (io == Io::Uring).to_string(), tls.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("the relay has no output")?).lines();
        let mut child = Self { process, answers, description: String::new() };
        child.description = child.answer()?;
        Ok(child)
    }

    pub fn dialer(&self) -> Result<Dialer> {
        dialer(&self.description)
    }

    pub fn allocate(&mut self, [a, b]: [DiscoKey; 2]) -> Result<Rendezvous> {
        writeln!(self.process.stdin.as_ref().ok_or("the relay has no input")?, "{a} {b}")?;
        match self.answer()?.split(' ').collect::<Vec<_>>()[..] {
            [address, key, vni] => {
                Ok(Rendezvous { address: address.parse()?, server_disco: key.parse()?, vni: vni.parse()? })
            }
            _ => Err("the relay's answer is not an endpoint".into()),
        }
    }

    /// User and kernel time of all its threads so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        // The name may hold spaces. Fields 14 and 15 are the twelfth and thirteenth after it.
        let (_, fields) = stat.rsplit_once(") ").ok_or("/proc/PID/stat has an unknown format")?;
        let ticks =
            fields.split(' ').skip(11).take(2).try_fold(0, |sum, field| field.parse().map(|n: u32| sum + n));
        Ok(TICK * ticks?)
    }

    fn answer(&mut self) -> Result<String> {
        Ok(self.answers.next().ok_or("the relay ended; its error is above")??)
    }
}

impl Drop for ChildRelay {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
