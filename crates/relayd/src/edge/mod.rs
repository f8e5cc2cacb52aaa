//! The listeners that strangers reach, up to the point where a shard takes a client over.

pub(crate) mod front_door;
pub(crate) mod plain_http;
pub(crate) mod site;
