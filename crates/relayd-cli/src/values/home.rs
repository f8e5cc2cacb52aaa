//! The value of `--home`, which follows `getHomeHandler` in cmd/derper.

use relayd::Home;

pub fn parse_home(text: &str) -> Result<Home, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "" | "page" => Ok(Home::Page),
        "blank" => Ok(Home::Blank),
        url if url.starts_with("http://") || url.starts_with("https://") => {
            Ok(Home::Redirect(text.trim().to_owned()))
        }
        _ => Err("expected page, blank, or an http:// or https:// URL"),
    }
}
