//! The admin listener and the state directory.
