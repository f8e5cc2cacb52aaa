//! The HTTP client of the verifiers, ACME, the control server and the admin commands: reqwest, with relayd's
//! bounds and errors.

mod client;
mod error;
mod proxies;

pub use client::{HttpClient, Options, Via, trust_for};
pub use error::HttpError;
pub use proxies::Proxies;
pub use reqwest::{Method, RequestBuilder, StatusCode, Url, header};
