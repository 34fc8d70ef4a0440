//! A JSON value that is parsed only as far as it is read, and no part of it twice.

use std::cell::OnceCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::{Text, outside_strings, tokens, unquoted};

/// The longest list that [`Json::as_list`] gives.
pub const MAX_ENTRIES: usize = 4096;

/// Offsets have 32 bits, since an object keeps four for each member. Lines and files are bounded far below that.
type Span = Range<u32>;

pub struct Json {
    whole: Arc<Document>,
    span: Span,
    parsed: OnceCell<Parsed>,
}

struct Document {
    /// Valid JSON.
    text: Arc<String>,
    /// Its arrays and objects, by their starts. Without them each level would read through all that lies below it.
    containers: Vec<Span>,
}

enum Parsed {
    Scalar(Value),
    /// `None` if it is too long.
    List(Option<Vec<Json>>),
    Object(Box<Object>),
}

/// Members in the order of their keys. Of two with the same key, the later one counts.
pub struct Object {
    whole: Arc<Document>,
    /// All keys, one after another and without their escapes.
    keys: String,
    members: Vec<Member>,
    read: Vec<OnceCell<Box<Json>>>,
}

struct Member {
    key: Span,
    value: Span,
}

impl Document {
    fn new(text: Arc<String>) -> Document {
        let (mut containers, mut open) = (Vec::<Span>::new(), Vec::new());
        for (at, byte) in outside_strings(text.as_bytes()) {
            if matches!(byte, b'[' | b'{') {
                open.push(containers.len());
                containers.push(at as u32..at as u32 + 1);
            } else if matches!(byte, b']' | b'}')
                && let Some(innermost) = open.pop()
            {
                containers[innermost].end = at as u32 + 1;
            }
        }
        Document { text, containers }
    }

    /// The first value or key from `offset` on, unless its container ends there.
    fn next_value(&self, offset: u32) -> Option<Span> {
        let (at, token) = tokens(&self.text[offset as usize..]).find(|(_, token)| !matches!(*token, "," | ":"))?;
        let start = offset + at as u32;
        match token {
            "]" | "}" => None,
            "[" | "{" => self.containers.get(self.containers.partition_point(|span| span.start < start)).cloned(),
            _ => Some(start..start + token.len() as u32),
        }
    }
}

impl Json {
    /// `whole` must be valid JSON.
    pub(super) fn new(whole: Arc<String>) -> Json {
        let start = whole.len() - whole.trim_ascii_start().len();
        let span = start as u32..(start + whole.trim_ascii().len()) as u32;
        Json::part(&Arc::new(Document::new(whole)), span)
    }

    fn part(whole: &Arc<Document>, span: Span) -> Json {
        Json { whole: whole.clone(), span, parsed: OnceCell::new() }
    }

    pub(super) fn source(&self) -> &str {
        slice(&self.whole.text, &self.span)
    }

    pub fn is_null(&self) -> bool {
        self.source() == "null"
    }

    /// Whether it is `[]` or `{}`.
    pub fn is_empty_container(&self) -> bool {
        match self.parsed() {
            Parsed::Scalar(_) => false,
            Parsed::List(items) => items.as_ref().is_some_and(Vec::is_empty),
            Parsed::Object(object) => object.members.is_empty(),
        }
    }

    /// A null, boolean, number or string.
    pub fn as_scalar(&self) -> Option<&Value> {
        if self.source().starts_with(['[', '{']) {
            return None;
        }
        if let Parsed::Scalar(value) = self.parsed() { Some(value) } else { None }
    }

    pub fn as_bool(&self) -> Option<bool> {
        self.as_scalar()?.as_bool()
    }

    pub fn as_u64(&self) -> Option<u64> {
        self.as_scalar()?.as_u64()
    }

    pub fn as_i64(&self) -> Option<i64> {
        self.as_scalar()?.as_i64()
    }

    pub fn as_f64(&self) -> Option<f64> {
        self.as_scalar()?.as_f64()
    }

    pub fn as_str(&self) -> Option<&str> {
        self.as_scalar()?.as_str()
    }

    /// A list of at most [`MAX_ENTRIES`].
    pub fn as_list(&self) -> Option<&[Json]> {
        if let Parsed::List(items) = self.parsed() { items.as_deref() } else { None }
    }

    pub fn as_object(&self) -> Option<&Object> {
        if let Parsed::Object(object) = self.parsed() { Some(object) } else { None }
    }

    /// The entries of a list; or of an object, keys and values in turn.
    pub(super) fn children(&self) -> impl Iterator<Item = Json> {
        self.child_spans().map(|span| Json::part(&self.whole, span))
    }

    fn child_spans(&self) -> impl Iterator<Item = Span> {
        let first = self.source().starts_with(['[', '{']).then(|| self.whole.next_value(self.span.start + 1));
        std::iter::successors(first.flatten(), |before| self.whole.next_value(before.end))
    }

    fn parsed(&self) -> &Parsed {
        self.parsed.get_or_init(|| match self.source().as_bytes().first() {
            Some(b'[') => {
                let mut items: Vec<_> = self.children().take(MAX_ENTRIES + 1).collect();
                items.shrink_to_fit();
                Parsed::List((items.len() <= MAX_ENTRIES).then_some(items))
            }
            Some(b'{') => Parsed::Object(Box::new(Object::of(self))),
            _ => Parsed::Scalar(serde_json::from_str(self.source()).unwrap_or_default()),
        })
    }
}

impl From<&Text> for Json {
    fn from(text: &Text) -> Json {
        Json::new(text.0.clone())
    }
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Json {
        Json::from(&Text::from(value))
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.source())
    }
}

impl Object {
    fn of(json: &Json) -> Object {
        let (mut keys, mut members, mut spans) = (String::new(), Vec::new(), json.child_spans());
        while let (Some(key), Some(value)) = (spans.next(), spans.next()) {
            let start = keys.len() as u32;
            keys.push_str(&unquoted(slice(&json.whole.text, &key)));
            members.push(Member { key: start..keys.len() as u32, value });
        }
        let key = |member: &Member| &keys.as_bytes()[member.key.start as usize..member.key.end as usize];
        members.sort_unstable_by(|a, b| key(a).cmp(key(b)).then(b.value.start.cmp(&a.value.start)));
        members.dedup_by(|a, b| key(a) == key(b));
        members.shrink_to_fit();
        let read = members.iter().map(|_| OnceCell::new()).collect();
        Object { whole: json.whole.clone(), keys, members, read }
    }

    pub fn get(&self, key: &str) -> Option<&Json> {
        let at = self.members.binary_search_by(|member| slice(&self.keys, &member.key).cmp(key)).ok()?;
        Some(self.read[at].get_or_init(|| Box::new(Json::part(&self.whole, self.members[at].value.clone()))))
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.members.iter().map(|member| slice(&self.keys, &member.key))
    }

    /// Unlike [`Object::get`], this keeps nothing of what is read.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Json)> {
        self.keys().zip(self.members.iter().map(|member| Json::part(&self.whole, member.value.clone())))
    }
}

fn slice<'a>(text: &'a str, span: &Span) -> &'a str {
    &text[span.start as usize..span.end as usize]
}
