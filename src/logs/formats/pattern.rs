//! The patterns that a row of formats is made of, such as `iter {step}: * time {step_ms}ms`.
//!
//! `*` is any text, `{name}` a number, a space any number of spaces, and a quote either kind of quote.

use std::collections::BTreeMap;

use serde::Deserialize;
use strum::VariantNames;

use super::objects::members;
use super::quantity::Quantity;
use crate::text::closest;

const QUOTES: [char; 2] = ['\'', '"'];

/// What a number in a line means. docs/logs.md describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Field {
    Step,
    LastStep,
    StepSeconds,
    StepMs,
    StepsPerSecond,
    SequencesPerSecond,
    TokensPerSecond,
    TokensPerSecondPerDevice,
    Elapsed,
    CycleSeconds,
    PauseSeconds,
    Sequences,
    Tokens,
    TotalSequences,
    TotalTokens,
    SeqLen,
}

pub type Values = BTreeMap<Field, Quantity>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    /// What stands between the stars.
    parts: Vec<Vec<Piece>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    Spaces,
    Quote,
    /// `{}` has no field.
    Number(Option<Field>),
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Pattern, String> {
        let text = text.trim();
        if text.trim_matches(['*', ' ']).is_empty() {
            return Err("a pattern is empty".into());
        }
        if !text.is_ascii() {
            return Err("a pattern must be ASCII: write * in place of other characters".into());
        }
        Ok(Pattern { parts: text.split('*').map(pieces).collect::<Result<_, _>>()? })
    }
}

fn pieces(mut text: &str) -> Result<Vec<Piece>, String> {
    let mut pieces = Vec::new();
    while let Some(first) = text.chars().next() {
        // Any other brace, as in JSON, is text.
        let braced = text.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        if let Some((name, rest)) = braced.filter(|(name, _)| name.chars().all(is_in_word)) {
            pieces.push(Piece::Number(if name.is_empty() { None } else { Some(field(name)?) }));
            text = rest;
            continue;
        }
        match (first, pieces.last_mut()) {
            (' ' | '\t', _) => pieces.push(Piece::Spaces),
            ('\'' | '"', _) => pieces.push(Piece::Quote),
            (_, Some(Piece::Text(word))) => word.push(first),
            _ => pieces.push(Piece::Text(first.into())),
        }
        text = &text[1..];
    }
    Ok(pieces)
}

fn field(name: &str) -> Result<Field, String> {
    name.parse().map_err(|_| match closest(name, Field::VARIANTS.iter().copied()) {
        Some(meant) => format!("there is no field {{{name}}}; did you mean {{{meant}}}?"),
        None => format!("there is no field {{{name}}}; the fields are {}", Field::VARIANTS.join(", ")),
    })
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

impl Pattern {
    pub fn has(&self, field: Field) -> bool {
        self.parts.iter().flatten().any(|piece| *piece == Piece::Number(Some(field)))
    }

    /// The values of the first place in `line`, which is ASCII, where the pattern fits.
    pub fn find(&self, line: &str) -> Option<Values> {
        find(&self.parts, line)
    }

    /// The values in a JSON object. A star before a space parts members, each of which may stand anywhere in it.
    pub fn find_in_object(&self, object: &str) -> Option<Values> {
        let members = members(object);
        let mut values = Values::new();
        for parts in self.parts.chunk_by(|_, next| next.first() != Some(&Piece::Spaces)) {
            values.extend(members.iter().find_map(|member| find(parts, member))?);
        }
        Some(values)
    }
}

fn find(parts: &[Vec<Piece>], line: &str) -> Option<Values> {
    let (mut values, mut from) = (Values::new(), 0);
    for (index, part) in parts.iter().enumerate() {
        let part = &part[part.iter().take_while(|piece| **piece == Piece::Spaces).count()..];
        let is_absent = |piece: &Piece| matches!(piece, Piece::Text(text) if !line[from..].contains(text.as_str()));
        if part.iter().any(is_absent) {
            return None;
        }
        let mut starts = (from..=line.len()).filter(|&at| may_begin(part, line, at, index == 0));
        from = line.len() - starts.find_map(|at| fit(part, &line[at..], &mut values))?.len();
    }
    Some(values)
}

/// A pattern does not begin inside a name, so `step` is not found in `global_step` or `time/step`. Nor does a number
/// begin inside another.
fn may_begin(part: &[Piece], line: &str, at: usize, is_first: bool) -> bool {
    let (before, after) = line.split_at(at);
    match part.first() {
        Some(Piece::Text(text)) => {
            let continues_name = || text.starts_with(is_in_word) && before.ends_with(|c| is_in_word(c) || c == '/');
            after.starts_with(text.as_str()) && !(is_first && continues_name())
        }
        Some(Piece::Number(_)) => {
            let digits = before.strip_suffix(['.', ',']).unwrap_or(before);
            after.starts_with(|c: char| c.is_ascii_digit()) && !digits.ends_with(|c: char| c.is_ascii_digit())
        }
        _ => true,
    }
}

/// What is left of `text` if it begins with `part`.
fn fit<'a>(part: &[Piece], mut text: &'a str, values: &mut Values) -> Option<&'a str> {
    for (index, piece) in part.iter().enumerate() {
        text = match piece {
            Piece::Text(word) => text.strip_prefix(word.as_str())?,
            Piece::Spaces => text.trim_start_matches(' '),
            Piece::Quote => text.strip_prefix(QUOTES)?,
            Piece::Number(field) => {
                let text = text.trim_start_matches(' ').trim_start_matches(QUOTES);
                let (quantity, rest) = match (field, &part[index + 1..]) {
                    (Some(Field::Elapsed), _) => Quantity::duration(text)?,
                    (_, [Piece::Text(comma), Piece::Number(_), ..]) if comma == "," => Quantity::plain(text)?,
                    _ => Quantity::grouped(text)?,
                };
                values.extend(field.map(|field| (field, quantity)));
                rest
            }
        };
    }
    Some(text)
}
