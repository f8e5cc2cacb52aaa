//! The month by which usage is counted.

use std::fmt;
use std::str::FromStr;

/// A calendar month, written as `2027-01`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Month {
    pub year: u16,
    /// From 1 to 12.
    pub number: u8,
}

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}-{:02}", self.year, self.number)
    }
}

impl FromStr for Month {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().split_once('-').map(|(year, number)| (year.parse(), number.parse())) {
            Some((Ok(year @ 0..=9999), Ok(number @ 1..=12))) => Ok(Self { year, number }),
            _ => Err("expected a year and a month, such as 2027-01"),
        }
    }
}
