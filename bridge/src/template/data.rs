//! The values that a template works on.

use std::sync::Arc;

use indexmap::IndexMap;
use minijinja::value::{Enumerator, Object, Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::marks::Marker;

/// Above the nesting that a request may have.
const MAX_DEPTH: usize = 256;

/// An object from the request, which the JSON parser has already limited in depth.
#[derive(Debug)]
struct RequestObject(IndexMap<Arc<str>, Value>);

impl Object for RequestObject {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get(key.as_str()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.keys().cloned().map(Value::from).collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.0.len())
    }
}

pub fn is_request_object(value: &Value) -> bool {
    value.downcast_object_ref::<RequestObject>().is_some()
}

pub fn from_json(json: serde_json::Value, marker: &mut Marker) -> Value {
    match json {
        serde_json::Value::Null => Value::from(()),
        serde_json::Value::Bool(flag) => flag.into(),
        serde_json::Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => signed.into(),
            (_, Some(unsigned)) => unsigned.into(),
            _ => number.as_f64().into(),
        },
        serde_json::Value::String(text) => {
            marker.avoid(&text);
            text.into()
        }
        serde_json::Value::Array(items) => items.into_iter().map(|item| from_json(item, marker)).collect(),
        serde_json::Value::Object(fields) => {
            let convert = |(key, value): (String, _)| {
                marker.avoid(&key);
                (key.into(), from_json(value, marker))
            };
            Value::from_object(RequestObject(fields.into_iter().map(convert).collect()))
        }
    }
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Pays for work on `bytes` bytes.
pub fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 64)
}

pub fn deeper(depth: usize) -> Result<usize, Error> {
    if depth == MAX_DEPTH {
        return Err(invalid(format!("a value is nested deeper than the limit of {MAX_DEPTH}")));
    }
    Ok(depth + 1)
}

pub fn items(sequence: &Value) -> Result<Vec<Value>, Error> {
    sequence.try_iter()?.checked().collect()
}

pub fn pairs(map: &Value) -> Vec<(Value, Value)> {
    map.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten().collect()
}

/// A finite copy, to store in a namespace. Only there can a loop nest a value without end or tie it into a
/// cycle, and either would overflow the stack when the value is compared or freed.
pub fn snapshot(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    let copy = |inner: &Value| snapshot(state, inner, deeper(depth)?);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let mut copies = Vec::new();
            for item in value.try_iter()?.checked() {
                state.consume_fuel(1)?;
                copies.push(copy(&item?)?);
            }
            Ok(if value.is_tuple() { Tuple::new(copies).into() } else { copies.into() })
        }
        ValueKind::Map if !is_request_object(value) => {
            let mut copies = Vec::new();
            for (key, item) in pairs(value) {
                state.consume_fuel(1)?;
                copies.push((copy(&key)?, copy(&item)?));
            }
            Ok(Value::from_pairs(copies))
        }
        _ => Ok(value.clone()),
    }
}
