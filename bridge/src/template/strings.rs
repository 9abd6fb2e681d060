//! Python's string operations, in versions that see through marks and keep them.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback as python_method;

use super::data::{charge, invalid, items};
use super::marks::Marks;

/// Python also counts the four ASCII separators as space.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub fn equal(state: &State, marks: &Marks, left: &Value, right: &Value) -> Result<bool, Error> {
    let (Some(left), Some(right)) = (left.as_str(), right.as_str()) else {
        state.consume_fuel(left.len().min(right.len()).unwrap_or(0) as u64)?;
        return Ok(left == right);
    };
    charge(state, left.len().min(right.len()))?;
    let plain = |character| marks.plain_character(character);
    Ok(left.chars().map(plain).eq(right.chars().map(plain)))
}

pub fn is_in(state: &State, marks: &Marks, wanted: &Value, container: &Value) -> Result<bool, Error> {
    match (container.kind(), container.as_str(), wanted.as_str()) {
        (_, Some(text), Some(wanted)) => {
            charge(state, text.len())?;
            Ok(marks.plain(text).contains(&*marks.plain(wanted)))
        }
        (ValueKind::Map, ..) => {
            Ok(container.as_object().and_then(|map| map.get_value(&plain_value(marks, wanted))).is_some())
        }
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Undefined, ..) => {
            for item in container.try_iter()?.checked() {
                state.consume_fuel(1)?;
                if equal(state, marks, wanted, &item?)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        (kind, ..) => Err(invalid(format!("cannot look for {} in {kind}", wanted.kind()))),
    }
}

/// Any method of any value.
pub fn call_method(
    state: &mut State,
    marks: &Marks,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return python_method(state, value, name, arguments) };
    charge(state, text.len())?;
    match name {
        "strip" | "lstrip" | "rstrip" => {
            let (characters,): (Option<&str>,) = from_args(arguments)?;
            let characters = characters.map(|characters| marks.plain(characters));
            let unwanted = |character| match &characters {
                Some(characters) => characters.contains(marks.plain_character(character)),
                None => is_space(character),
            };
            let text = if name == "rstrip" { text } else { text.trim_start_matches(unwanted) };
            Ok(if name == "lstrip" { text } else { text.trim_end_matches(unwanted) }.into())
        }
        "split" | "rsplit" if arguments.first().is_some_and(|separator| separator.as_str().is_some()) => {
            let (separator, limit, named): (&str, Option<i64>, Kwargs) = from_args(arguments)?;
            let limit = named.get::<Option<i64>>("maxsplit")?.or(limit);
            Ok(split(state, marks, text, separator, limit, name == "rsplit")?.into_iter().collect())
        }
        "replace" if arguments.first().is_some_and(Value::is_true) => {
            let (old, new, limit): (&str, &str, Option<i64>) = from_args(arguments)?;
            let pieces = split(state, marks, text, old, limit, false)?;
            charge(state, pieces.len().saturating_mul(new.len()))?;
            Ok(pieces.join(new).into())
        }
        "removeprefix" | "removesuffix" => {
            let (affix,): (&str,) = from_args(arguments)?;
            let from_end = name == "removesuffix";
            Ok(match split(state, marks, text, affix, Some(1), from_end)?[..] {
                ["", rest] if !from_end => rest,
                [rest, ""] if from_end => rest,
                _ => text,
            }
            .into())
        }
        "startswith" | "endswith" | "find" | "rfind" | "count" => {
            let mut plain = Vec::new();
            for argument in arguments {
                plain.push(match argument.kind() {
                    ValueKind::Seq => items(argument)?.iter().map(|item| plain_value(marks, item)).collect(),
                    _ => plain_value(marks, argument),
                });
            }
            python_method(state, &plain_value(marks, value), name, &plain)
        }
        _ => python_method(state, value, name, arguments),
    }
}

fn plain_value(marks: &Marks, value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| marks.plain(text).into())
}

/// Cuts the plain text, then takes pieces of the same lengths from the marked one.
fn split<'a>(
    state: &State,
    marks: &Marks,
    text: &'a str,
    separator: &str,
    limit: Option<i64>,
    from_end: bool,
) -> Result<Vec<&'a str>, Error> {
    if separator.is_empty() {
        return Err(invalid("empty separator"));
    }
    let (plain, separator) = (marks.plain(text), marks.plain(separator));
    let count = limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit + 1);
    state.consume_fuel(plain.matches(&*separator).take(count).count() as u64)?;
    let mut pieces: Vec<_> = if from_end {
        plain.rsplitn(count, &*separator).collect()
    } else {
        plain.splitn(count, &*separator).collect()
    };
    if from_end {
        pieces.reverse();
    }

    let mut rest = text;
    let mut take_like = |model: &str| {
        let length = rest.chars().zip(model.chars()).map(|(character, _)| character.len_utf8()).sum();
        let taken;
        (taken, rest) = rest.split_at(length);
        taken
    };
    let take_piece = |piece| (take_like(piece), take_like(&separator)).0;
    Ok(pieces.into_iter().map(take_piece).collect())
}
