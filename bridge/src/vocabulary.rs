//! The bytes that each token stands for.

use std::collections::HashMap;

use tokenizers::decoders::{Decode, Decoder};
use tokenizers::pipeline::Model;
use tokenizers::vocab::AddedToken;

use crate::boundary::Result;

pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[starts[i]..starts[i + 1]]`.
    starts: Vec<usize>,
    /// How many leading spaces the decoder drops when the token opens a text.
    dropped: Vec<u8>,
}

impl Vocabulary {
    pub fn new(
        tokenizer: &tokenizers::Tokenizer,
        added: &HashMap<u32, AddedToken>,
        size: u32,
    ) -> Result<Self> {
        let byte_level = matches!(tokenizer.get_model(), Model::BPE(model) if model.is_byte_level());
        let alphabet = byte_level_alphabet();
        let mut vocabulary = Self { bytes: Vec::new(), starts: vec![0], dropped: vec![0; size as usize] };
        for id in 0..size {
            match tokenizer.id_to_token(id) {
                None => {}
                Some(_) if byte_level && added.contains_key(&id) => {
                    vocabulary.bytes.extend(added[&id].content.bytes());
                }
                Some(token) if byte_level => {
                    vocabulary.bytes.extend(token.chars().map(|letter| alphabet[letter as usize]));
                }
                Some(token) => vocabulary.push_decoded(id, token, tokenizer.get_decoder())?,
            }
            vocabulary.starts.push(vocabulary.bytes.len());
        }
        Ok(vocabulary)
    }

    pub fn size(&self) -> usize {
        self.dropped.len()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        let id = id as usize;
        self.starts.get(id..id + 2).map_or(&[], |range| &self.bytes[range[0]..range[1]])
    }

    pub fn opening_bytes(&self, id: u32) -> &[u8] {
        &self.bytes(id)[self.dropped.get(id as usize).map_or(0, |&count| count.into())..]
    }

    /// For each byte, the first token that stands for it alone.
    pub fn single_bytes(&self) -> HashMap<u8, u32> {
        let ids = (0..self.size() as u32).rev();
        ids.filter(|&id| self.bytes(id).len() == 1).map(|id| (self.bytes(id)[0], id)).collect()
    }

    /// Decoders treat a text's first token differently, so each token is decoded both alone and as the second.
    fn push_decoded(&mut self, id: u32, token: String, decoder: Option<&Decoder>) -> Result<()> {
        let decode = |tokens: Vec<String>| match decoder {
            Some(decoder) => decoder.decode(tokens),
            None => Ok(tokens.join(" ")),
        };
        let after_letter = decode(vec!["a".to_owned(), token.clone()])?;
        let text = after_letter.strip_prefix('a').unwrap_or(&after_letter);
        match fallback_byte(&token) {
            Some(byte) if text == "\u{fffd}" => self.bytes.push(byte),
            _ => self.bytes.extend(text.bytes()),
        }
        if text.starts_with(' ') {
            let dropped = leading_spaces(text).saturating_sub(leading_spaces(&decode(vec![token])?));
            self.dropped[id as usize] = dropped.try_into().unwrap_or(u8::MAX);
        }
        Ok(())
    }
}

fn leading_spaces(text: &str) -> usize {
    text.len() - text.trim_start_matches(' ').len()
}

fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// The byte for each code point of GPT-2's alphabet: a visible Latin-1 byte is written as itself, and the
/// others follow from U+0100 on.
fn byte_level_alphabet() -> Vec<u8> {
    let invisible = (0..=u8::MAX).filter(|byte| matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad));
    (0..=u8::MAX).chain(invisible).collect()
}
