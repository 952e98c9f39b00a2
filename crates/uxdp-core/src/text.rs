//! Showing names that came from an object.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::{self, Write};

/// Displays text with control characters escaped, so that it cannot drive a terminal.
pub struct Plain<T>(pub T);

impl<T: fmt::Display> fmt::Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for letter in self.0.to_string().chars() {
            match letter {
                '\n' | '\t' if f.alternate() => text.push(letter),
                '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                    write!(text, "{}", letter.escape_unicode())?
                }
                _ if letter.is_control() => write!(text, "{}", letter.escape_default())?,
                _ => text.push(letter),
            }
        }
        f.pad(&text)
    }
}

/// The names that a user could have meant, for an error message.
pub fn name_list(names: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| Plain(name).to_string()).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

/// Tells apart variables of one name, such as the statics of linked files: `hits`, `hits#2`, and so on.
#[derive(Default)]
pub struct Namesakes<'a>(HashMap<&'a str, u32>);

impl<'a> Namesakes<'a> {
    /// What to call the next variable with this name.
    pub fn next(&mut self, name: &'a str) -> Cow<'a, str> {
        match *self.0.entry(name).and_modify(|count| *count += 1).or_insert(1) {
            1 => name.into(),
            count => format!("{name}#{count}").into(),
        }
    }
}

/// A name without the `#` and number that tell it from its namesakes.
pub fn unnumbered(name: &str) -> &str {
    name.rsplit_once('#').filter(|(_, number)| number.parse::<u32>().is_ok()).map_or(name, |(stem, _)| stem)
}
