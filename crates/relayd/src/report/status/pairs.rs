//! Who is talking to whom, and on which path.

use std::collections::BTreeMap;

use relayd_wire::status::Pair;

/// For each two names, the rate on each path.
#[derive(Default)]
pub(super) struct Pairs(BTreeMap<[String; 2], BTreeMap<&'static str, f64>>);

impl Pairs {
    pub fn add(&mut self, mut names: [String; 2], path: &'static str, bytes_per_second: f64) {
        names.sort();
        *self.0.entry(names).or_default().entry(path).or_default() += bytes_per_second;
    }

    /// The busiest first. Clients probe one path while they use another, so each has the path that carries most.
    pub fn finish(self) -> Vec<Pair> {
        let pair = |(names, paths): (_, BTreeMap<&str, f64>)| {
            let (path, _) = paths.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
            Some(Pair { names, path: (*path).to_owned(), bytes_per_second: paths.values().sum() })
        };
        let mut pairs: Vec<_> = self.0.into_iter().filter_map(pair).collect();
        pairs.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
        pairs
    }
}
