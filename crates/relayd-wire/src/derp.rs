//! DERP frames.
