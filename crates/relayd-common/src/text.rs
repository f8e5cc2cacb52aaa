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
    decode(bytes).ok_or_else(|| failed("it is not UTF-8 text; save it as UTF-8".to_owned()))
}

fn decode(bytes: Vec<u8>) -> Option<String> {
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'))?;
    Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

/// Escapes whatever could start a new line or steer a terminal, and leaves quotes alone.
pub fn printable(text: &str) -> String {
    let escape =
        |c: char| if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn text_files() {
        relayd_fuzz::bytes(
            &[b"\xef\xbb\xbfa = 'b'\r\n\x1b", b"\xff\xfea\0\r\0\n\0", b"\xfe\xff\0a\xd8\x3d\xde\x00"],
            |bytes| {
                if let Some(text) = decode(bytes.to_vec()) {
                    assert!(!text.contains(['\r', '\0']) && !printable(&text).contains(char::is_control));
                }
            },
        );
    }
}
