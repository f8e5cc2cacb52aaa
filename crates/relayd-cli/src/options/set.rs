use relayd::Builder;

/// Calls `setter` with each value: those of a repeated flag, or that of an optional one.
pub fn set<T>(
    builder: Builder,
    setter: fn(Builder, T) -> Builder,
    values: impl IntoIterator<Item = T>,
) -> Builder {
    values.into_iter().fold(builder, setter)
}
