//! Text from outside: files as editors save them, and strangers' words.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Reads UTF-8, or UTF-16 with a byte-order mark. Every line of the result ends in `\n` alone.
///
/// The bound makes a wrong path, such as a device, fail quickly.
pub fn read(path: &Path, max_bytes: usize) -> Result<String, String> {
    let failed = |problem: String| format!("cannot read {}: {problem}", path.display());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| failed(format!("{cause}; check the path and its permissions")))?;
    if bytes.len() > max_bytes {
        return Err(failed(format!("it is larger than {max_bytes} bytes; check the path")));
    }
    decode(&bytes).ok_or_else(|| failed("it is not UTF-8 text; save it as UTF-8".to_owned()))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without a byte-order mark can pass for UTF-8 that is full of NULs.
    if is_malformed || text.contains('\0') {
        return None;
    }
    Some(text.trim_start_matches(is_invisible).replace("\r\n", "\n").replace('\r', "\n"))
}

/// For a file whose parser refuses what is not text.
pub fn decode_lossy(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// A byte-order mark or a zero-width space, which editors and web pages leave in what people paste.
pub fn is_invisible(c: char) -> bool {
    matches!(c, '\u{feff}' | '\u{200b}')
}

/// Escapes whatever could start a new line or steer a terminal, and leaves quotes alone.
pub fn printable(text: &str) -> String {
    let escape =
        |c: char| if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

pub fn duration(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

pub fn size(bytes: u64) -> String {
    scaled(bytes as f64, "B")
}

pub fn rate(bytes_per_second: f64) -> String {
    scaled(8.0 * bytes_per_second, "bit/s")
}

fn scaled(value: f64, unit: &str) -> String {
    match (value.max(1.0).log10() as usize / 3).min(5) {
        0 => format!("{value:.0} {unit}"),
        power => format!("{:.1} {}{unit}", value / 1000_f64.powi(power as i32), &"kMGTP"[power - 1..power]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_picks_the_encoding_and_damage_is_refused() {
        for (bytes, text) in [
            (&b"\xc3\xa9\r\nb\r"[..], Some("é\nb\n")),
            (b"\xef\xbb\xbfa", Some("a")),
            (b"\xff\xfea\0\r\0\n\0", Some("a\n")),
            (b"\xfe\xff\0a\xd8\x3d\xde\x00", Some("a\u{1f600}")),
            (b"\xe9", None),
            (b"a\0b\0", None),
            (b"\xff\xfea\0b", None),
            (b"\xfe\xff\xd8\x3d", None),
        ] {
            assert_eq!(decode(bytes).as_deref(), text, "{bytes:?}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn text_files() {
        relayd_fuzz::bytes(
            &[b"\xef\xbb\xbfa = 'b'\r\n\x1b", b"\xff\xfea\0\r\0\n\0", b"\xfe\xff\0a\xd8\x3d\xde\x00"],
            |bytes| {
                if let Some(text) = decode(bytes) {
                    assert!(!text.contains(['\r', '\0']) && !printable(&text).contains(char::is_control));
                }
            },
        );
    }
}
