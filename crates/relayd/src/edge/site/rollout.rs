//! The TXT record that says what share of clients gets an unpublished bootstrap name. The C library has no
//! portable call for one, so the system's name servers are asked directly.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use relayd_common::limits::site::{TXT_ANSWER_BYTES, TXT_LOOKUP};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::net::UdpSocket;
use tokio::time::timeout;

const DNS_PORT: u16 = 53;

/// From 0 to 100. A record that is missing or holds no such number means 0.
pub(super) async fn percent(record: &str) -> io::Result<u8> {
    let mut failure = io::Error::other("/etc/resolv.conf lists no name server");
    for server in name_servers(&tokio::fs::read_to_string("/etc/resolv.conf").await?) {
        match timeout(TXT_LOOKUP, ask(SocketAddr::new(server, DNS_PORT), record)).await {
            Ok(Ok(percent)) => return Ok(percent),
            Ok(Err(cause)) => failure = cause,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(io::Error::other(format!("its TXT record {record}: {failure}")))
}

fn name_servers(resolv_conf: &str) -> Vec<IpAddr> {
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    resolv_conf.lines().filter_map(server).collect()
}

async fn ask(server: SocketAddr, record: &str) -> io::Result<u8> {
    let mut query = Packet::new_query(rand::random());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new(record).map_err(io::Error::other)?;
    query.questions.push(Question::new(name, TYPE::TXT.into(), CLASS::IN.into(), false));
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&query.build_bytes_vec().map_err(io::Error::other)?).await?;

    let mut bytes = vec![0; TXT_ANSWER_BYTES];
    let length = socket.recv(&mut bytes).await?;
    let reply = Packet::parse(&bytes[..length]).map_err(io::Error::other)?;
    let is_whole = reply.id() == query.id() && !reply.has_flags(PacketFlag::TRUNCATION);
    if !is_whole || !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("{server} gave no usable answer ({:?})", reply.rcode())));
    }
    let mut numbers = reply.answers.into_iter().filter_map(|answer| match answer.rdata {
        RData::TXT(text) => String::try_from(text).ok()?.parse().ok(),
        _ => None,
    });
    Ok(numbers.rfind(|&number| number <= 100).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks a name server that answers with this code and these texts, written out as in RFC 1035.
    async fn answered(code: u8, texts: &[&str]) -> Option<u8> {
        let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let serve = async {
            let mut reply = Vec::with_capacity(512);
            let (_, client) = server.recv_buf_from(&mut reply).await.unwrap();
            assert_eq!(&reply[2..], b"\x01\0\0\x01\0\0\0\0\0\0\x06_share\x04test\0\0\x10\0\x01");
            (reply[2], reply[3], reply[7]) = (0x81, 0x80 | code, texts.len() as u8);
            for text in texts {
                reply.extend([0xc0, 12, 0, 16, 0, 1, 0, 0, 0, 60, 0, text.len() as u8 + 1, text.len() as u8]);
                reply.extend(text.bytes());
            }
            server.send_to(&reply, client).await.unwrap();
        };
        tokio::join!(serve, ask(server.local_addr().unwrap(), "_share.test")).1.ok()
    }

    #[tokio::test]
    async fn the_last_number_up_to_100_counts() {
        assert_eq!(answered(0, &["10", "25", "101", "v=spf1"]).await, Some(25));
        assert_eq!(answered(0, &["half"]).await, Some(0));
        assert_eq!(answered(3, &[]).await, Some(0));
        assert_eq!(answered(2, &[]).await, None);
    }

    #[test]
    fn name_servers_come_from_resolv_conf() {
        let text = "# nameserver 192.0.2.9\nsearch a.test\nnameserver\t192.0.2.1 # first\nnameserver ::1\nnameserver";
        assert_eq!(name_servers(text), ["192.0.2.1", "::1"].map(|ip| ip.parse::<IpAddr>().unwrap()));
    }
}
