//! Values as Python prints them: `str` and `json.dumps`.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, State, Value};

use super::data::{charge, deeper, invalid, items, pairs};
use super::marks::Marks;

struct JsonStyle {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

struct Printer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    marks: &'a Marks,
    /// Python's `repr` otherwise.
    json: Option<&'a JsonStyle>,
    text: String,
}

pub fn to_str<'a>(state: &State, marks: &Marks, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => Ok(Printer { state, marks, json: None, text: String::new() }.print(value)?.into()),
    }
}

/// `options` are those of transformers' filter: `ensure_ascii`, `indent`, `separators` and `sort_keys`.
pub fn to_json(state: &State, marks: &Marks, value: &Value, options: &[Value]) -> Result<String, Error> {
    type Given = Option<Value>;
    let (ensure_ascii, indent, separators, sort_keys, named): (Given, Given, Given, Given, Kwargs) =
        from_args(options)?;
    let option = |positional: Given, name| named.get::<Given>(name).map(|value| value.or(positional));

    let indent =
        match option(indent, "indent")? {
            Some(indent) if indent.kind() == ValueKind::String => Some(indent.to_string()),
            Some(width) => Some(" ".repeat(
                u16::try_from(i64::try_from(width)?.max(0)).map_err(|_| invalid("bad indent"))?.into(),
            )),
            None => None,
        };
    let (item_separator, key_separator) = match option(separators, "separators")? {
        Some(separators) => from_args(&items(&separators)?)?,
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let style = JsonStyle {
        ensure_ascii: option(ensure_ascii, "ensure_ascii")?.is_some_and(|flag| flag.is_true()),
        sort_keys: option(sort_keys, "sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent,
        item_separator,
        key_separator,
    };
    named.assert_all_used()?;
    Printer { state, marks, json: Some(&style), text: String::new() }.print(value)
}

fn float_repr(number: f64) -> String {
    let scientific = format!("{number:e}");
    let parts =
        scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)));
    match parts {
        Some((digits, power)) if !(-4..16).contains(&power) => format!("{digits}e{power:+03}"),
        Some(_) if number.fract() == 0.0 => format!("{number}.0"),
        _ => number.to_string().to_lowercase(),
    }
}

/// Rust escapes the same characters as Python, and also combining marks that open a string.
fn is_printable(character: char) -> bool {
    String::from_iter(['a', character]).escape_debug().count() == 2
}

impl Printer<'_, '_, '_> {
    fn print(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.text)
    }

    fn put(&mut self, text: &str) -> Result<(), Error> {
        // Paying for each 64th byte as it is reached keeps short pieces from being free.
        charge(self.state, self.text.len() % 64 + text.len())?;
        self.text += text;
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match (value.kind(), self.json) {
            (ValueKind::Map, json) => {
                let mut fields = pairs(value);
                if json.is_some_and(|style| style.sort_keys) {
                    fields.sort_by(|left, right| left.0.cmp(&right.0));
                }
                self.container(["{", "}"], fields.into_iter().map(|(key, item)| (Some(key), Ok(item))), depth)
            }
            (ValueKind::Seq | ValueKind::Iterable, json) => {
                let brackets = match (value.is_tuple() && json.is_none(), value.len()) {
                    (true, Some(1)) => ["(", ",)"],
                    (true, _) => ["(", ")"],
                    (false, _) => ["[", "]"],
                };
                self.container(brackets, value.try_iter()?.checked().map(|item| (None, item)), depth)
            }
            (ValueKind::Number, _) if !value.is_integer() => self.put(&float_repr(value.clone().try_into()?)),
            (ValueKind::String, Some(style)) => self.json_string(value.as_str().unwrap_or_default(), style),
            (ValueKind::String, None) => self.string_repr(value),
            (ValueKind::None, Some(_)) => self.put("null"),
            (ValueKind::Bool, Some(_)) => self.put(if value.is_true() { "true" } else { "false" }),
            (ValueKind::Undefined, None) => self.put("Undefined"),
            (ValueKind::Number, _) | (_, None) => self.put(&value.to_string()),
            (kind, Some(_)) => Err(invalid(format!("a value that is {kind} cannot be written as JSON"))),
        }
    }

    fn container(
        &mut self,
        [open, close]: [&str; 2],
        entries: impl Iterator<Item = (Option<Value>, Result<Value, Error>)>,
        depth: usize,
    ) -> Result<(), Error> {
        let inner = deeper(depth)?;
        let mut empty = true;
        self.put(open)?;
        for (key, item) in entries {
            self.state.consume_fuel(1)?;
            if !empty {
                self.put(self.json.map_or(", ", |style| &style.item_separator))?;
            }
            empty = false;
            self.new_line(inner)?;
            if let Some(key) = key {
                self.key(&key, inner)?;
            }
            self.value(&item?, inner)?;
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.put(close)
    }

    fn key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        let quote = if self.json.is_some() && key.kind() != ValueKind::String { "\"" } else { "" };
        self.put(quote)?;
        self.value(key, depth)?;
        self.put(quote)?;
        self.put(self.json.map_or(": ", |style| &style.key_separator))
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.json.and_then(|style| style.indent.as_ref()) else { return Ok(()) };
        self.put("\n")?;
        (0..depth).try_for_each(|_| self.put(indent))
    }

    /// MiniJinja quotes as Python does, but escapes only control characters.
    fn string_repr(&mut self, value: &Value) -> Result<(), Error> {
        let mut escaped = String::new();
        for character in format!("{value:?}").chars() {
            match self.marks.plain_character(character) {
                plain if plain.is_ascii() || is_printable(plain) => escaped.push(character),
                plain @ ..='\u{ff}' => write!(escaped, "\\x{:02x}", plain as u32)?,
                plain @ ..='\u{ffff}' => write!(escaped, "\\u{:04x}", plain as u32)?,
                plain => write!(escaped, "\\U{:08x}", plain as u32)?,
            }
        }
        self.put(&escaped)
    }

    fn json_string(&mut self, text: &str, style: &JsonStyle) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(|error| invalid(error.to_string()))?;
        if !style.ensure_ascii {
            return self.put(&quoted);
        }
        let mut escaped = String::new();
        for character in quoted.chars() {
            let plain = self.marks.plain_character(character);
            if plain <= '~' {
                escaped.push(character);
                continue;
            }
            for unit in plain.encode_utf16(&mut [0; 2]) {
                write!(escaped, "\\u{unit:04x}")?;
            }
        }
        self.put(&escaped)
    }
}
