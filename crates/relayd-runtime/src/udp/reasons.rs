relayd_common::reasons! {
    /// Why a datagram was lost on its way in or out.
    pub enum IoDrop {
        /// Larger than the service accepts, or the kernel failed to hand it over.
        Unreadable = "unreadable",
        SendBufferFull = "send_buffer_full",
        /// The kernel refused it, such as when there is no route.
        SendFailed = "send_failed",
    }
}
