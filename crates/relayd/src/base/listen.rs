//! TCP listeners. Accepted sockets inherit their options, which saves setting them for each client.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use relayd_common::Budget;
use relayd_derp::UNSENT_BYTES;
use relayd_runtime::bind_socket;
use relayd_wire::finding::Finding;
use socket2::{SockRef, Socket, Type};

use crate::config::Config;
use crate::{Error, ErrorKind};

/// The kernel's buffer in each direction, for the admin and plain-HTTP listeners.
const SOCKET_BYTES: usize = 32 << 10;
/// The kernel's accept queue, which `net.core.somaxconn` may shorten.
const LISTEN_BACKLOG: i32 = 16384;
/// The pause after a failed accept, which usually means that descriptors ran out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Unlike CUBIC, it does not take every lost packet for congestion.
pub(crate) const PREFERRED_CONGESTION: &str = "bbr";

pub(crate) struct Listeners {
    pub derp: Option<TcpListener>,
    pub admin: Option<TcpListener>,
    pub http: Option<TcpListener>,
}

/// Each TCP service by its name in messages, in the order of [`Listeners`].
pub(crate) fn tcp_ports(config: &Config) -> [(&'static str, Option<SocketAddr>); 3] {
    [
        ("DERP", config.derp.listen),
        ("the admin listener", config.admin.as_ref().map(|admin| admin.listen)),
        ("plain HTTP (the http option)", config.http),
    ]
}

pub(crate) fn listen_all(config: &Config, mut inherited: Vec<Arc<TcpListener>>) -> Result<Listeners, Error> {
    let wanted = tcp_ports(config);
    let given = wanted.map(|(_, address)| {
        let place =
            inherited.iter().position(|listener| address.is_some_and(|at| listens_at(listener, at)))?;
        Some(inherited.swap_remove(place))
    });
    if let Some(stray) = inherited.first() {
        let address = stray.local_addr().map_or("an unknown address".into(), |address| address.to_string());
        let problem = format!(
            "a socket that listens on {address} was passed in, but listen, http and admin are all set to other \
             addresses. Make the socket unit's ListenStream and the option agree."
        );
        return Err(Error::new(ErrorKind::Invalid, problem));
    }
    let mut listeners = [None, None, None];
    for (((service, address), given), listener) in wanted.into_iter().zip(given).zip(&mut listeners) {
        let Some(address) = address else { continue };
        let opened = given.map_or_else(|| listen(address), |given| adopt(&given));
        *listener = Some(opened.map_err(|error| bind_error(service, address, error))?);
    }
    let [derp, admin, http] = listeners;
    for listener in admin.iter().chain(&http) {
        keep_buffers_small(listener);
    }
    Ok(Listeners { derp, admin, http })
}

pub(crate) fn backlog(budget: &Budget) -> i32 {
    (4 * budget.pending_connections).min(LISTEN_BACKLOG as usize) as i32
}

/// Refuses connections until it is dropped. The socket stays, with its options, since it may be systemd's.
pub(crate) struct ClosedPort<'a> {
    listener: &'a TcpListener,
    address: io::Result<SocketAddr>,
    backlog: i32,
}

impl<'a> ClosedPort<'a> {
    pub fn new(listener: &'a TcpListener, backlog: i32) -> Self {
        let address = listener.local_addr();
        if let Err(cause) = SockRef::from(listener).shutdown(std::net::Shutdown::Read) {
            tracing::error!("cannot stop listening, so clients will keep coming: {cause}");
        }
        Self { listener, address, backlog }
    }
}

impl Drop for ClosedPort<'_> {
    fn drop(&mut self) {
        let socket = SockRef::from(self.listener);
        // Only a port that the system chose has been given up. For any other this fails.
        let _ = self.address.as_ref().map(|&address| socket.bind(&address.into()));
        if let Err(cause) = socket.listen(self.backlog) {
            tracing::error!("cannot listen again: {cause}; restart the relay");
        }
    }
}

/// The next connection. Running out of descriptors only makes it wait.
pub(crate) async fn accept(listener: &tokio::net::TcpListener) -> (tokio::net::TcpStream, SocketAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((socket, address)) => {
                return (socket, canonical(address));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(
                        "cannot accept connections: {error}. Raise the open-file limit (LimitNOFILE)."
                    );
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// An IPv4 address that a dual-stack socket reports as IPv6 becomes IPv4 again.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn listens_at(listener: &TcpListener, wanted: SocketAddr) -> bool {
    listener.local_addr().is_ok_and(|bound| {
        let both_everywhere = bound.ip().is_unspecified() && wanted.ip().is_unspecified();
        bound.port() == wanted.port() && (bound.ip() == wanted.ip() || both_everywhere)
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let prepare = |socket: &Socket| socket.set_reuse_address(true).and(socket.set_tcp_nodelay(true));
    let socket = bind_socket(address, Type::STREAM, prepare)?;
    socket.listen(LISTEN_BACKLOG).map(|()| socket.into())
}

fn adopt(listener: &TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    SockRef::from(listener).set_tcp_nodelay(true)?;
    listener.try_clone()
}

/// Makes DERP's connections start with small buffers. A kernel that cannot is reported, and left to itself.
pub(crate) fn bound_tcp_buffers(listener: &TcpListener, budget: &mut Budget) -> Option<Finding> {
    budget.tcp_bytes?;
    // Connections in the accept queue have buffers too.
    let _ = SockRef::from(listener).listen(backlog(budget));
    let error = relayd_runtime::start_at_floor(listener).err()?;
    budget.tcp_bytes = None;
    let problem = format!(
        "TCP buffers are outside the memory budget, because the kernel refuses SO_BUF_LOCK ({error}). Use Linux \
         5.14 or later, or lower net.ipv4.tcp_rmem and tcp_wmem."
    );
    tracing::warn!("{problem}");
    Some(Finding::new("TCP buffers", "left to the kernel", Some(problem)))
}

/// For listeners whose clients need no speed.
fn keep_buffers_small(listener: &TcpListener) {
    let socket = SockRef::from(listener);
    // The kernel doubles what is asked for.
    let _ = socket.set_recv_buffer_size(SOCKET_BYTES / 2).and(socket.set_send_buffer_size(SOCKET_BYTES / 2));
    // A buffer must hold several segments, or each waits for a delayed acknowledgement. Loopback's have 64 KiB.
    let _ = socket.set_tcp_mss(SOCKET_BYTES as u32 / 8).and(socket.set_tcp_nodelay(true));
}

pub(crate) fn tune_for_derp(listener: &TcpListener, congestion: Option<&str>) -> Result<Finding, Error> {
    let socket = SockRef::from(listener);
    if let Err(error) = socket.set_tcp_notsent_lowat(UNSENT_BYTES) {
        tracing::warn!("slow receivers will see more delay, because TCP_NOTSENT_LOWAT is refused: {error}");
    }
    let wanted = congestion.unwrap_or(PREFERRED_CONGESTION);
    let refusal = socket.set_tcp_congestion(wanted.as_bytes()).err().map(|error| explain(wanted, &error));
    let summary = format!("DERP uses {} congestion control", congestion_of(&socket));
    match &refusal {
        None => tracing::info!("{summary}"),
        Some(why) if congestion.is_none() => tracing::info!("{summary}, because {why}"),
        Some(why) => return Err(Error::new(ErrorKind::System, format!("cannot set tcp-congestion: {why}"))),
    }
    Ok(Finding::new("congestion", summary, refusal.map(|why| format!("Loss will slow streams down: {why}"))))
}

fn congestion_of(socket: &Socket) -> String {
    let name = socket.tcp_congestion().unwrap_or_else(|_| b"the system's".into());
    String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned()
}

fn explain(name: &str, error: &io::Error) -> String {
    let [available, allowed] = ["available", "allowed"].map(|which| {
        let list = fs::read_to_string(format!("/proc/sys/net/ipv4/tcp_{which}_congestion_control"));
        list.map_or("reno".to_owned(), |list| list.trim().to_owned())
    });
    let shown = name.escape_debug();
    let fix = if error.kind() == io::ErrorKind::PermissionDenied {
        format!(
            "permit it on the host with `sysctl -w net.ipv4.tcp_allowed_congestion_control='{allowed} {shown}'`"
        )
    } else {
        format!("load it on the host with `modprobe tcp_{shown}`")
    };
    format!(
        "the kernel refuses {name:?} ({}). Available: {available}. Allowed without privilege: {allowed}. \
         Choose one of those, or {fix}.",
        error.kind()
    )
}

pub(crate) fn bind_error(service: &str, address: SocketAddr, error: io::Error) -> Error {
    let port = address.port();
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!("Stop what holds it (`ss -tulpn sport = :{port}` names it), or choose another port.")
        }
        io::ErrorKind::PermissionDenied => "Ports below 1024 need a privilege: grant CAP_NET_BIND_SERVICE \
            (`setcap cap_net_bind_service=+ep` on the binary), or choose a higher port."
            .into(),
        io::ErrorKind::AddrNotAvailable => {
            format!("No interface here has that address. Behind NAT, listen on every interface with :{port}.")
        }
        _ => "Check the address.".into(),
    };
    Error::new(ErrorKind::Bind, format!("cannot listen on {address} for {service}: {error}. {fix}"))
        .because(error)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn accepted_sockets_inherit_the_options() {
        // Every kernel has Reno and allows it, and none has it as its default.
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        tune_for_derp(&listener, Some("reno")).unwrap();
        listener.set_nonblocking(false).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let accepted = Socket::from(listener.accept().unwrap().0);
        assert_eq!(congestion_of(&accepted), "reno");
        assert_eq!(accepted.tcp_notsent_lowat().unwrap(), UNSENT_BYTES);
    }

    #[test]
    fn a_refused_name_is_answered_with_the_choices() {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let error = tune_for_derp(&listener, Some("nonesuch")).unwrap_err().to_string();
        assert!(error.contains("Available: reno") && error.contains("modprobe tcp_nonesuch"), "{error}");
    }
}
