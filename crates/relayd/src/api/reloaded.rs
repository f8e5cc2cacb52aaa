/// What a reload did. Settings go by the names of their [`Builder`](crate::Builder) methods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reloaded {
    /// Those that have a new value now. Files are read again whether or not their setting is listed.
    pub changed: Vec<&'static str>,
    /// Those that keep their value until a restart.
    pub needs_restart: Vec<&'static str>,
}
