//! Chat templates, rendered as transformers renders them, with a record of who wrote each control token.

mod data;
mod environment;
mod marks;
mod printing;
mod program;
mod strings;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use minijinja::{ErrorKind, Value};

use self::marks::{ControlTokens, Marker};
use self::program::Program;
use crate::boundary::{Result, file_text, on_deep_stack};
use crate::ffi::Prompt;
use crate::tokenizer::Tokenizer;

const MAX_SOURCE_BYTES: usize = 256 << 10;
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// A step is one instruction, or 64 bytes read or written. Long conversations get more, because some templates
/// copy the whole prompt once for each message.
fn step_limit(input_bytes: usize) -> u64 {
    const MILLION: u64 = 1_000_000;
    (10 * MILLION + input_bytes as u64 / 10_000 * MILLION).min(100 * MILLION)
}

pub struct Template {
    source: String,
    /// Variables such as `bos_token`, which count as the template's own text.
    named_tokens: BTreeMap<String, String>,
    controls: ControlTokens,
    /// Control tokens that the template puts together from parts, as in `'<|' + role + '|>'`.
    composed: ControlTokens,
}

pub fn load_template(source: &[u8], named_tokens: &[u8], tokenizer: &Tokenizer) -> Result<Box<Template>> {
    on_deep_stack(|| {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("it is larger than the limit of {} KiB", MAX_SOURCE_BYTES >> 10).into());
        }
        let source = program::prepare_source(file_text(source)?)?;
        Program::compile(&source)?;
        Ok(Box::new(Template {
            source,
            named_tokens: serde_json::from_slice(named_tokens)?,
            controls: tokenizer.control_tokens().collect(),
            composed: ControlTokens::default(),
        }))
    })
}

impl Template {
    /// Takes every control token in `prompt`, which must hold no caller's text, to be the template's own.
    pub fn trust(&mut self, prompt: &Prompt) {
        let listed: HashMap<_, _> = prompt.controls.iter().map(|span| (span.start, span.end)).collect();
        let mut done = 0;
        for (at, _) in prompt.text.char_indices() {
            if at >= done
                && let Some((spelling, id)) = self.controls.starting(&prompt.text[at..])
            {
                done = at + spelling.len();
                if !listed.contains_key(&at) {
                    self.composed.insert(spelling, id);
                }
            }
        }
    }

    /// `variables` is a JSON object. Unless `cut_at` is empty, the prompt ends before its last occurrence.
    pub fn render(&self, variables: &[u8], cut_at: &str) -> Result<Prompt> {
        on_deep_stack(|| {
            let steps = step_limit(variables.len());
            let variables: serde_json::Map<_, _> = serde_json::from_slice(variables)?;
            let mut marker = Marker::new(&self.controls, &self.composed);
            marker.avoid(&self.source);
            let mut context = BTreeMap::new();
            for (name, value) in variables {
                context.insert(name, data::from_json(value, &mut marker));
            }
            for (name, token) in &self.named_tokens {
                if !context.contains_key(name) {
                    context.insert(name.clone(), Value::from(&*marker.mark(token)?));
                }
            }
            // Compiling takes well under a millisecond, and lets each request have marks that its text lacks.
            let mut program = Program::compile(&self.source)?;
            program.adapt(&mut marker)?;

            let marks = Arc::new(marker.finish());
            let mut environment = environment::new(&marks);
            environment.set_fuel(Some(steps));
            let output = program
                .run(&environment, Value::from_pairs(context))
                .map_err(|error| explain(&error, steps))?;
            if output.len() > MAX_OUTPUT_BYTES {
                return Err(
                    format!("the prompt is larger than the limit of {} MiB", MAX_OUTPUT_BYTES >> 20).into()
                );
            }
            Ok(marks.resolve(cut(&output, cut_at)?, &self.composed))
        })
    }
}

fn explain(error: &minijinja::Error, steps: u64) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("rendering takes more than the limit of {steps} steps"),
        _ => environment::raised_message(error).unwrap_or_else(|| error.to_string()),
    }
}

/// The tag ends with a space. If the template trimmed that, it would have trimmed the message too.
fn cut<'a>(output: &'a str, tag: &str) -> Result<&'a str> {
    if tag.is_empty() {
        return Ok(output);
    }
    let at =
        output.rfind(tag.trim_end()).ok_or("it leaves out the final message, which is to be continued")?;
    let (kept, rest) = output.split_at(at);
    Ok(if rest.starts_with(tag) { kept } else { kept.trim_end_matches(strings::is_space) })
}
