use relayd_wire::status::Status;

use crate::commands::admin::Admin;
use crate::options::Options;

/// The relay on this host, whose admin listener answers.
pub struct Local {
    pub admin: Admin,
    pub status: Status,
}

impl Local {
    pub async fn find(options: &Options) -> Result<Self, String> {
        let admin = Admin::of(options)?;
        Ok(Self { status: admin.get("/v1/status").await?, admin })
    }
}
