//! Work whose panic ends the process: a relay without it would look healthy and carry nothing.

use std::io::{self, Write};
use std::thread;

/// Aborts if it is dropped by a panic.
pub struct Vital;

impl Drop for Vital {
    fn drop(&mut self) {
        if thread::panicking() {
            let thread = thread::current();
            let name = thread.name().unwrap_or("a thread");
            let _ = writeln!(
                io::stderr(),
                "relayd: {name} died, so the process ends. This is a bug: please report it."
            );
            std::process::abort();
        }
    }
}

pub async fn vital(task: impl Future<Output = ()>) {
    let _guard = Vital;
    task.await;
}

/// Spawns such a task on this shard.
pub fn spawn_vital<F: Future<Output = ()> + 'static>(task: impl FnOnce() -> F + 'static) {
    // The future is made in place. One that was passed in would take its size twice.
    tokio::task::spawn_local(async move {
        let _guard = Vital;
        task().await;
    });
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;
    use crate::Driver;

    #[test]
    fn a_panic_on_a_shard_ends_the_process_with_a_message() {
        if std::env::var_os("BE_THE_SHARD").is_some() {
            let main = async {
                spawn_vital(|| async { panic!("a fault that this test provokes") });
                tokio::time::sleep(std::time::Duration::from_secs(60)).await;
            };
            let shard =
                thread::Builder::new().name("relayd-shard-0".into()).spawn(|| Driver::Epoll.run(main));
            return shard.unwrap().join().unwrap().unwrap();
        }
        let child = Command::new("sh")
            .args(["-c", r#"ulimit -c 0; exec "$0" --nocapture a_panic_on_a_shard"#])
            .arg(std::env::current_exe().unwrap())
            .env("BE_THE_SHARD", "1")
            .output()
            .unwrap();
        assert_eq!(child.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&child.stderr).contains("relayd-shard-0 died, so the process ends"));
    }
}
