//! The HTTP proxy that the environment names.

use crate::values::variables::variable;

pub fn from_environment(host: &str) -> Option<String> {
    let read = |name: &str| variable(&name.to_lowercase()).or_else(|| variable(name))?.into_string().ok();
    read("HTTPS_PROXY").filter(|_| !read("NO_PROXY").is_some_and(|list| is_listed(host, &list)))
}

/// An entry is `*`, an address, or a name that also stands for those below it.
fn is_listed(host: &str, list: &str) -> bool {
    let host = format!(".{}", host.to_lowercase());
    list.to_lowercase().split([',', ' ']).any(|entry| {
        let name = entry.trim_start_matches(['*', '.', '[']).trim_end_matches(']');
        entry == "*" || (!name.is_empty() && host.ends_with(&format!(".{name}")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_labels_match() {
        for list in ["*", "relay.example.com", "a, .Example.com", "*.example.com,"] {
            assert!(is_listed("relay.example.com", list), "{list}");
        }
        for list in [",", "ample.com", "relay.example", "a.relay.example.com"] {
            assert!(!is_listed("relay.example.com", list), "{list}");
        }
        assert!(is_listed("::1", "localhost,[::1]"));
    }
}
