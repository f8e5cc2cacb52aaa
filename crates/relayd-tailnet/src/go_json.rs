//! Reads JSON as Go writes it.

use std::str::FromStr;

use serde::{Deserialize, Deserializer};

/// Go writes an empty list as null, and a nil entry too.
#[derive(Deserialize)]
pub struct List<T>(Option<Vec<Option<T>>>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> List<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_none()
    }

    pub fn contains(&self, wanted: &T) -> bool
    where
        T: PartialEq,
    {
        self.iter().any(|item| item == wanted)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().flatten()
    }

    pub fn items(self) -> impl Iterator<Item = T> {
        self.0.into_iter().flatten().flatten()
    }
}

pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Text that does not parse counts as absent, so that one odd node cannot spoil a netmap.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr>(from: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|text| text.parse().ok()))
}
