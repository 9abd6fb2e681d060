//! The functions, filters and tests that transformers gives a template.

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::data::{self, invalid};
use super::marks::Marks;
use super::printing::{to_json, to_str};
use super::strings;

// Filters that stand in for operators. A template cannot spell these names.
pub const CONCATENATE: &str = "~";
pub const ESCAPE_BESIDE_MARKUP: &str = "+";
pub const ITEMS_ATTRIBUTE: &str = ".items";
pub const SNAPSHOT: &str = "=";

type Filter = fn(&mut State, &Marks, &Value, &[Value]) -> Result<Value, Error>;

const FILTERS: [(&str, Filter); 10] = [
    ("tojson", |state, marks, value, options| Ok(to_json(state, marks, value, options)?.into())),
    ("string", as_string),
    ("indent", indent),
    ("join", join),
    (ITEMS_ATTRIBUTE, |_, _, value, _| {
        if data::is_request_object(value) {
            Ok(Value::from_object(ItemsMethod))
        } else {
            value.get_attr("items")
        }
    }),
    ("trim", |state, marks, value, arguments| {
        let text = as_string(state, marks, value, &[])?;
        strings::call_method(state, marks, &text, "strip", arguments)
    }),
    ("replace", |state, marks, value, arguments| {
        let text = as_string(state, marks, value, &[])?;
        strings::call_method(state, marks, &text, "replace", arguments)
    }),
    (CONCATENATE, |state, marks, left, right| {
        Ok([to_str(state, marks, left)?, to_str(state, marks, &right[0])?].concat().into())
    }),
    (ESCAPE_BESIDE_MARKUP, |_, marks, left, right| {
        Ok(vec![escape_beside(marks, left, &right[0]), escape_beside(marks, &right[0], left)].into())
    }),
    (SNAPSHOT, |state, _, value, _| data::snapshot(state, value, 0)),
];

type Comparison = fn(&State, &Marks, &Value, &Value) -> Result<bool, Error>;

const COMPARISONS: [(&[&str], Comparison); 3] = [
    (&["eq", "equalto", "=="], strings::equal),
    (&["ne", "!="], |state, marks, left, right| Ok(!strings::equal(state, marks, left, right)?)),
    (&["in"], strings::is_in),
];

pub fn new<'source>(marks: &Arc<Marks>) -> Environment<'source> {
    let mut environment = Environment::new();
    for (name, filter) in FILTERS {
        let marks = marks.clone();
        environment.add_filter(
            name,
            move |state: &mut State, value: &Value, rest: Rest<Value>, named: Kwargs| {
                let mut arguments = rest.0;
                if named.args().next().is_some() {
                    arguments.push(named.into());
                }
                filter(state, &marks, value, &arguments)
            },
        );
    }
    for (names, comparison) in COMPARISONS {
        for &name in names {
            let marks = marks.clone();
            environment.add_test(name, move |state: &State, left: &Value, right: &Value| {
                comparison(state, &marks, left, right)
            });
        }
    }
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Iterable | Map | String | Undefined)
    });
    environment.add_function("strftime_now", strftime_now);
    environment.remove_global("debug");

    let own = marks.clone();
    environment.add_function(
        "raise_exception",
        move |state: &State, message: &Value| -> Result<Value, Error> {
            let message = own.plain(&to_str(state, &own, message)?).into_owned();
            Err(invalid("raised by the template").with_source(Raised(message)))
        },
    );
    let own = marks.clone();
    environment
        .set_formatter(move |output, state, value| Ok(output.write_str(&to_str(state, &own, value)?)?));
    let own = marks.clone();
    environment.set_unknown_method_callback(move |state, value, name, arguments| {
        strings::call_method(state, &own, value, name, arguments)
    });
    environment
}

#[derive(Debug)]
struct Raised(String);

impl fmt::Display for Raised {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Raised {}

/// What the template passed to `raise_exception`, if that is why it failed.
pub fn raised_message(error: &Error) -> Option<String> {
    Some(std::error::Error::source(error)?.downcast_ref::<Raised>()?.to_string())
}

/// In Jinja, `schema.items` is the dictionary's method even if it has a key of that name.
#[derive(Debug)]
struct ItemsMethod;

impl Object for ItemsMethod {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// The built-in filter drops a final line break, which Jinja's keeps.
fn indent(state: &mut State, marks: &Marks, value: &Value, options: &[Value]) -> Result<Value, Error> {
    let text = Value::from(to_str(state, marks, value)? + "\n");
    Value::from_function(filters::indent).call(state, &[&[text], options].concat())
}

/// The built-in filter prints numbers and containers in its own way.
fn join(state: &mut State, marks: &Marks, value: &Value, options: &[Value]) -> Result<Value, Error> {
    let picks_attribute = options.len() > 1 || options.iter().any(Value::is_kwargs);
    let mut items = Vec::new();
    for item in value.try_iter()?.checked() {
        state.consume_fuel(1)?;
        items.push(if picks_attribute { item? } else { as_string(state, marks, &item?, &[])? });
    }
    Value::from_function(filters::join).call(state, &[&[items.into()], options].concat())
}

fn as_string(state: &mut State, marks: &Marks, value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(if value.kind() == ValueKind::String { value.clone() } else { to_str(state, marks, value)?.into() })
}

/// In Jinja, text that is added to the result of `| safe` is escaped for HTML, even with auto-escaping off.
fn escape_beside(marks: &Marks, value: &Value, neighbour: &Value) -> Value {
    let Some(text) = value.as_str().filter(|_| neighbour.is_safe() && !value.is_safe()) else {
        return value.clone();
    };
    let mut escaped = String::new();
    for character in text.chars() {
        match marks.plain_character(character) {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '"' => escaped += "&#34;",
            '\'' => escaped += "&#39;",
            _ => escaped.push(character),
        }
    }
    Value::from_safe_string(escaped)
}

/// Local time, through the same C function that Python calls.
fn strftime_now(format: &str) -> Result<String, Error> {
    let format = CString::new(format).map_err(|_| invalid("the time format holds a null character"))?;
    let mut text = vec![0_u8; 1024];
    // SAFETY: all zeros is a valid `tm`; every pointer is to a live value, and `strftime` is given the size of
    // its buffer.
    let length = unsafe {
        let mut local: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut local);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &local)
    };
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}
