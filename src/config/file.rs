//! The TOML config file.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::layers::{Layer, Setting, Values, flag_names, key_name};
use crate::peak::CustomDevice;
use crate::text::{Printable, closest, decode, shortened};

const MAX_BYTES: u64 = 1 << 20;
const PEAKS: &str = "peaks";

#[derive(Debug, Default)]
pub struct File {
    pub values: Values,
    pub peaks: Vec<CustomDevice>,
}

pub fn read(path: &Path) -> anyhow::Result<File> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "a config file may have at most 1 MiB");
        parse(&plain(&decode(&bytes)))
    };
    read().with_context(|| format!("config file {}", path.display()))
}

/// Undoes what editors and web pages do to text: other line endings, and spaces that do not break.
fn plain(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ")
}

fn parse(text: &str) -> anyhow::Result<File> {
    let mut file = File::default();
    for (key, value) in DeTable::parse(text).map_err(|error| explain(text, &error))?.into_inner() {
        let line = line_at(text, key.span().start);
        if key.get_ref() == PEAKS {
            file.peaks = Vec::deserialize(ValueDeserializer::from(value)).map_err(|error| explain(text, &error))?;
        } else {
            add(&mut file.values, key.get_ref(), &value, line).with_context(|| format!("line {line}"))?;
        }
    }
    Ok(file)
}

fn add(values: &mut Values, key: &str, value: &Spanned<DeValue>, line: usize) -> anyhow::Result<()> {
    let flag = key.replace('_', "-");
    if let Some((inner, _)) = value.get_ref().as_table().and_then(|section| section.iter().next()) {
        let inner = inner.get_ref();
        let meant = suggestion(&format!("{key}_{inner}")).or_else(|| suggestion(inner)).unwrap_or_default();
        bail!("keys stand at the top of the file, not in a section such as `[{}]`{meant}", shown(key));
    }
    ensure!(flag_names().contains(&flag), "unknown key `{}`{}", shown(key), hint_for_key(key));
    let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items);
    let texts: Option<Vec<_>> = items.iter().map(|item| text_of(&flag, item.get_ref())).collect();
    let texts = texts.with_context(|| format!("`{key}` must be text or a number"))?;
    ensure!(
        texts.iter().all(|text| !text.contains(char::REPLACEMENT_CHARACTER)),
        "`{key}` is not valid UTF-8: save the file as UTF-8"
    );
    // Empty text counts as unset, as it does in a variable: templates leave it.
    let texts: Vec<_> = texts.into_iter().filter(|text| !text.is_empty()).map(Into::into).collect();
    ensure!(!values.contains_key(&flag), "`{}` is set twice", key_name(&flag));
    values.extend((!texts.is_empty()).then_some((flag, Setting { texts, layer: Layer::File { line } })));
    Ok(())
}

/// A value as it would be typed after its flag.
fn text_of(flag: &str, value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        // Permissions are octal digits, whether they are written 0o660 or 660.
        DeValue::Integer(mode) if flag == "socket-mode" => matches!(mode.radix(), 8 | 10).then(|| mode.as_str().into()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string()),
        DeValue::Float(number) => number.as_str().parse::<f64>().ok().map(|number| number.to_string()),
        DeValue::Boolean(switch) => Some(switch.to_string()),
        _ => None,
    }
}

fn hint_for_key(key: &str) -> String {
    let name = key.to_uppercase().replace('-', "_");
    if name.starts_with("OTEL_") || name.starts_with("OTLP_") {
        "; OpenTelemetry is set up by the OTEL_* variables alone".into()
    } else if ["WANDB_API_KEY", "WANDB_BASE_URL"].contains(&name.as_str()) {
        format!("; set the variable {name} instead")
    } else {
        suggestion(name.trim_start_matches("MFUD_").trim_start_matches('_')).unwrap_or_default()
    }
}

fn suggestion(key: &str) -> Option<String> {
    let known = flag_names();
    let flag = closest(&key.to_lowercase().replace('_', "-"), known.iter().map(String::as_str).chain([PEAKS]))?;
    Some(format!("; did you mean `{}`?", key_name(flag)))
}

/// The parser's complaint without the line that it would quote, where someone may have pasted a secret.
fn explain(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let span = error.span().unwrap_or_default();
    let number = line_at(text, span.start);
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let (key, value) = line.split_once('=').map_or(("", ""), |(key, value)| (key.trim(), value.trim()));
    let is_setting = flag_names().contains(&key.replace('_', "-"));
    let hint = if line.contains('\0') {
        "; this looks like UTF-16 without a byte-order mark: save it as UTF-8"
    } else if line.contains(['“', '”', '‘', '’']) {
        "; use straight quotes"
    } else if is_setting && error.message().starts_with("unknown field") {
        "; a key of the daemon must stand above the first [[peaks]]"
    } else if is_setting && !value.starts_with(['"', '\'', '[']) {
        "; a value other than a plain number needs quotes, as in \"90s\" or \"0660\""
    } else {
        ""
    };
    anyhow!("line {number}: {}{hint}", shown(error.message()))
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

fn shown(text: &str) -> String {
    Printable(&shortened(text, 300)).to_string()
}
