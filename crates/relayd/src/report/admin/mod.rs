//! The admin listener: health, metrics, the status page, sessions and allocation, over HTTP/1.1.

mod guard;
mod page;
mod routes;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use relayd_common::limits::admin::REQUEST_TIME;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

pub(crate) use self::guard::Token;
use self::routes::Admin;
use super::problems::Monitor;
use super::reporter::{AdminRefusal as Refusal, Reporter};
use super::status::Observer;

/// A request's line and headers.
const HEAD_BYTES: usize = 16 << 10;
/// After this long a connection takes no further request, and has `REQUEST_TIME` to finish its last.
const CONNECTION_TIME: Duration = Duration::from_secs(60);

/// Serves until it is dropped, which also ends its connections.
pub(crate) async fn serve(
    token: Arc<Token>,
    reporter: Arc<Reporter>,
    monitor: Arc<Monitor>,
    listener: TcpListener,
) {
    let admin = Arc::new(Admin {
        token,
        reporter,
        monitor,
        observer: Observer::default(),
        listing: Default::default(),
    });
    tokio::join!(admin.observer.keep_sampling(&admin.reporter), accept(&admin, listener));
}

async fn accept(admin: &Arc<Admin>, listener: TcpListener) {
    let mut tasks = JoinSet::new();
    let mut by_age = VecDeque::<AbortHandle>::new();
    loop {
        let (stream, peer) = crate::base::listen::accept(&listener).await;
        while tasks.try_join_next().is_some() {}
        by_age.retain(|task| !task.is_finished());
        if by_age.len() >= admin.reporter.derp.shares.budget.admin_connections
            && let Some(oldest) = by_age.pop_front()
        {
            admin.reporter.admin_refusals.add(Refusal::Crowded, 1);
            oldest.abort();
            // Until then it still has its descriptor.
            tasks.join_next().await;
        }
        by_age.push_back(tasks.spawn(serve_connection(admin.clone(), stream, peer.ip().is_loopback())));
    }
}

async fn serve_connection(admin: Arc<Admin>, stream: TcpStream, is_local: bool) {
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(routes::charged(&admin, routes::answer(&admin, request, is_local).await))
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIME)
            .max_buf_size(HEAD_BYTES)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    // The bound on the whole connection is what ends a client that never reads its answer.
    let mut outcome = timeout(CONNECTION_TIME, connection.as_mut()).await;
    if outcome.is_err() {
        connection.as_mut().graceful_shutdown();
        outcome = timeout(REQUEST_TIME, connection).await;
    }
    match outcome {
        Ok(Err(error)) if error.is_parse() => admin.reporter.admin_refusals.add(Refusal::Malformed, 1),
        Ok(Err(error)) if error.is_timeout() => admin.reporter.admin_refusals.add(Refusal::Timeout, 1),
        Err(_) => admin.reporter.admin_refusals.add(Refusal::Timeout, 1),
        Ok(_) => {}
    }
}
