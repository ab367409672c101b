//! Keeps names from suite files harmless wherever they are written.

/// Control characters would drive a terminal, and XML has no way to spell them.
pub fn printable(text: &str) -> String {
    text.replace(
        |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    )
}

/// A spreadsheet runs a cell that starts like a formula, even a quoted one, unless an apostrophe
/// leads it.
pub fn cell(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) {
        "'"
    } else {
        ""
    };
    format!("{guard}{}", printable(text))
}

/// Part of a file's name.
pub fn slug(text: &str) -> String {
    text.chars()
        .take(60)
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
        .collect()
}
