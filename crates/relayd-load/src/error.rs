#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} is {value}: choose from {least} to {most}")]
    Workload { name: &'static str, value: u128, least: u128, most: u128 },
    #[error(transparent)]
    Dial(#[from] relayd_dial::Error),
    #[error("cannot bind through {address}: {cause}. Check that it is a peer relay and that UDP reaches it.")]
    Bind { address: std::net::SocketAddr, cause: std::io::Error },
    #[error("the clients took over {0:?} to connect. Use fewer pairs.")]
    SlowToConnect(std::time::Duration),
    #[error("the load stopped: {0}")]
    Io(#[from] std::io::Error),
}
