//! Follows the template's own control tokens through a rendering.
//!
//! In each literal of the template, the first character of a control token is swapped for a private-use
//! character that the request lacks: a mark. Lengths stay the same and comparisons see through marks, so the
//! template behaves as before. In its output, a control token counts only if it is marked. However a caller's
//! text is split, joined or rewritten, it cannot gain a mark.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::boundary::Result;
use crate::ffi::{ControlSpan, Prompt};

const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

#[derive(Default)]
pub struct ControlTokens {
    ids: HashMap<String, u32>,
    lengths: BTreeSet<usize>,
    first_characters: BTreeSet<char>,
}

impl ControlTokens {
    pub fn insert(&mut self, spelling: &str, id: u32) {
        self.ids.insert(spelling.to_owned(), id);
        self.lengths.insert(spelling.len());
        self.first_characters.extend(spelling.chars().next());
    }

    /// The longest token that `text` starts with.
    pub fn starting<'a>(&self, text: &'a str) -> Option<(&'a str, u32)> {
        if !self.first_characters.contains(&text.chars().next()?) {
            return None;
        }
        let mut prefixes = self.lengths.iter().rev().filter_map(|&length| text.get(..length));
        prefixes.find_map(|prefix| Some((prefix, *self.ids.get(prefix)?)))
    }

    fn any_begins_with(&self, text: &str) -> bool {
        self.ids.keys().any(|spelling| spelling.starts_with(text))
    }
}

impl<'a> FromIterator<(&'a str, u32)> for ControlTokens {
    fn from_iter<I: IntoIterator<Item = (&'a str, u32)>>(tokens: I) -> Self {
        let mut all = Self::default();
        tokens.into_iter().for_each(|(spelling, id)| all.insert(spelling, id));
        all
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Mark {
    original: char,
    /// None where a literal ends in the first part of a composed token.
    token: Option<(String, u32)>,
}

/// Hands out marks before a rendering.
pub struct Marker<'a> {
    controls: &'a ControlTokens,
    composed: &'a ControlTokens,
    taken: HashSet<char>,
    candidates: RangeInclusive<char>,
    assigned: HashMap<Mark, char>,
}

impl<'a> Marker<'a> {
    pub fn new(controls: &'a ControlTokens, composed: &'a ControlTokens) -> Self {
        Self { controls, composed, taken: HashSet::new(), candidates: PRIVATE_USE, assigned: HashMap::new() }
    }

    /// Must see all the text of a rendering before the first call to `mark`.
    pub fn avoid(&mut self, text: &str) {
        if !text.is_ascii() {
            self.taken.extend(text.chars().filter(|character| PRIVATE_USE.contains(character)));
        }
    }

    pub fn mark<'t>(&mut self, literal: &'t str) -> Result<Cow<'t, str>> {
        let mut marked = String::new();
        let (mut copied, mut token_end) = (0, 0);
        for (at, original) in literal.char_indices() {
            if at < token_end {
                continue;
            }
            let token =
                self.controls.starting(&literal[at..]).map(|(spelling, id)| (spelling.to_owned(), id));
            if token.is_some() || self.composed.any_begins_with(&literal[at..]) {
                token_end = at + token.as_ref().map_or(0, |(spelling, _)| spelling.len());
                marked += &literal[copied..at];
                marked.push(self.character_for(Mark { original, token })?);
                copied = at + original.len_utf8();
            }
        }
        Ok(if copied == 0 { Cow::Borrowed(literal) } else { Cow::Owned(marked + &literal[copied..]) })
    }

    pub fn finish(self) -> Marks {
        Marks(self.assigned.into_iter().map(|(mark, character)| (character, mark)).collect())
    }

    fn character_for(&mut self, mark: Mark) -> Result<char> {
        if let Some(&character) = self.assigned.get(&mark) {
            return Ok(character);
        }
        let free = self.candidates.find(|character| !self.taken.contains(character));
        let character = free.ok_or("the conversation holds nearly every private-use character of Unicode")?;
        self.assigned.insert(mark, character);
        Ok(character)
    }
}

/// The marks of one rendering.
pub struct Marks(HashMap<char, Mark>);

impl Marks {
    pub fn plain_character(&self, character: char) -> char {
        self.get(character).map_or(character, |mark| mark.original)
    }

    pub fn plain<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if text.is_ascii() || text.chars().all(|character| self.get(character).is_none()) {
            return Cow::Borrowed(text);
        }
        text.chars().map(|character| self.plain_character(character)).collect()
    }

    pub fn resolve(&self, output: &str, composed: &ControlTokens) -> Prompt {
        let text = self.plain(output).into_owned();
        let mut controls: Vec<ControlSpan> = Vec::new();
        for (character, (start, _)) in output.chars().zip(text.char_indices()) {
            let Some(mark) = self.get(character) else { continue };
            let found = match &mark.token {
                // The template may have changed the rest of the token since it was marked.
                Some((spelling, id)) => {
                    text[start..].starts_with(spelling).then_some((spelling.as_str(), *id))
                }
                None => composed.starting(&text[start..]),
            };
            if let Some((spelling, token)) = found
                && controls.last().is_none_or(|last| last.end <= start)
            {
                controls.push(ControlSpan { start, end: start + spelling.len(), token });
            }
        }
        Prompt { text, controls }
    }

    fn get(&self, character: char) -> Option<&Mark> {
        if character < *PRIVATE_USE.start() { None } else { self.0.get(&character) }
    }
}
