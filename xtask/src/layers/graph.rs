//! Finds cycles, and imports from later layers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// For each file, the files that it imports, each with one path that does so. Names are relative to `src`.
pub struct Graph(pub BTreeMap<String, BTreeMap<String, String>>);

impl Graph {
    /// The shortest cycle of each strongly connected component.
    pub fn cycles(&self) -> Vec<String> {
        let routes: BTreeMap<_, _> = self.0.keys().map(|file| (file.as_str(), self.routes(file))).collect();
        let reaches = |from: &str, to: &str| routes[from].contains_key(to);
        let component = |file| routes[file].keys().copied().filter(|other| reaches(other, file)).collect();
        let components: BTreeSet<Vec<&str>> = routes.keys().copied().map(component).collect();
        let describe = |files: &Vec<&str>| {
            let cycle = files.iter().map(|file| &routes[file][file]).min_by_key(|cycle| cycle.len())?;
            let steps: String =
                cycle.windows(2).map(|step| format!("\n    {}", self.describe(step[0], step[1]))).collect();
            Some(format!("a cycle among {}{steps}", files.join(", ")))
        };
        components.iter().filter_map(describe).collect()
    }

    /// Each import from a later layer, and each layer that has no file.
    pub fn layer_faults(&self, layers: &[&str]) -> Vec<String> {
        let rank = |file: &str| {
            let module = file.split(['/', '.']).next();
            layers.iter().position(|&layer| Some(layer) == module).unwrap_or(layers.len())
        };
        let mut faults = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            if !self.0.keys().any(|file| rank(file) == index) {
                faults.push(format!("the layer {layer} has no file"));
            }
        }
        for (from, imports) in &self.0 {
            faults
                .extend(imports.keys().filter(|to| rank(to) > rank(from)).map(|to| self.describe(from, to)));
        }
        faults
    }

    /// The shortest route to each file that `start` reaches, which includes itself only on a cycle.
    fn routes<'a>(&'a self, start: &'a str) -> BTreeMap<&'a str, Vec<&'a str>> {
        let mut routes = BTreeMap::new();
        let mut queue = VecDeque::from([vec![start]]);
        while let Some(route) = queue.pop_front() {
            for next in self.0[route[route.len() - 1]].keys().map(String::as_str) {
                routes.entry(next).or_insert_with(|| {
                    let longer = [&route[..], &[next]].concat();
                    queue.push_back(longer.clone());
                    longer
                });
            }
        }
        routes
    }

    fn describe(&self, from: &str, to: &str) -> String {
        format!("{from} imports {to} ({})", self.0[from][to])
    }
}
