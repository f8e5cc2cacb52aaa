//! Internal to relayd: DERP server logic.
