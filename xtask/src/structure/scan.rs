//! Finds paths and words among a file's tokens. A syntax tree would hide those inside macros.

use proc_macro2::TokenTree::{Group, Ident, Punct};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The names and literals of the code, without those of its doc comments.
pub fn words(code: TokenStream) -> Vec<String> {
    let words_of = |token| match token {
        // A doc comment arrives as `#[doc = "..."]`.
        Group(group) if group.delimiter() == Delimiter::Bracket && starts_with(&group, "doc") => {
            Vec::new()
        }
        Group(group) => words(group.stream()),
        word => vec![word.to_string()],
    };
    code.into_iter().flat_map(words_of).collect()
}

/// Every path in the code of `module`, from the crate's root. Other crates seem to lie inside
/// `module`.
pub fn paths(code: TokenStream, module: &[String]) -> Vec<Vec<String>> {
    paths_under(None, code, module)
}

/// `prefix` is the path before the braces, if the code is the inside of `a::{b, c}`.
fn paths_under(
    prefix: Option<&[String]>,
    code: TokenStream,
    module: &[String],
) -> Vec<Vec<String>> {
    let tokens: Vec<TokenTree> = code.into_iter().collect();
    let mut rest = &tokens[..];
    let mut found = Vec::new();
    // The path so far, while the last token was a `::`.
    let mut open: Option<Vec<String>> = None;
    loop {
        let so_far = open.take().or(prefix.map(<[_]>::to_vec));
        rest = match rest {
            [] => return found,
            [Ident(word), Ident(_), rest @ ..] if word == "as" && prefix.is_some() => rest,
            [Ident(word), Group(scope), rest @ ..] if word == "pub" && starts_with(scope, "in") => {
                rest
            }
            [Ident(word), Ident(name), body, rest @ ..] if word == "mod" => {
                // `mod x;` declares a file and imports nothing from it.
                if let Group(body) = body {
                    found.extend(paths(
                        body.stream(),
                        &follow(module.to_vec(), &name.to_string()),
                    ));
                }
                rest
            }
            [Ident(name), Punct(a), Punct(b), rest @ ..]
                if a.as_char() == ':' && b.as_char() == ':' =>
            {
                open = Some(follow(so_far.unwrap_or(module.to_vec()), &name.to_string()));
                rest
            }
            [Ident(name), rest @ ..] => {
                found.extend(so_far.map(|path| follow(path, &name.to_string())));
                rest
            }
            [Group(group), rest @ ..] => {
                found.extend(paths_under(so_far.as_deref(), group.stream(), module));
                rest
            }
            [Punct(comma), rest @ ..] if comma.as_char() == ',' => rest,
            // A `*` or generic arguments end a path.
            [_, rest @ ..] => {
                found.extend(so_far);
                rest
            }
        };
    }
}

fn follow(mut path: Vec<String>, name: &str) -> Vec<String> {
    match name {
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" => {}
        _ => path.push(name.to_owned()),
    }
    path
}

fn starts_with(group: &proc_macro2::Group, word: &str) -> bool {
    matches!(group.stream().into_iter().next(), Some(Ident(first)) if first == word)
}
