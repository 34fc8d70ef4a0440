//! The TOML config file.

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::layers::{Values, flag_names};
use crate::peak::CustomDevice;
use crate::text::{Printable, closest};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct File {
    pub values: Values,
    pub peaks: Vec<CustomDevice>,
}

pub fn read(path: &Path) -> anyhow::Result<File> {
    let read = || {
        let mut text = String::new();
        std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
        ensure!(text.len() as u64 <= MAX_BYTES, "a config file may have at most 1 MiB");
        parse(&text)
    };
    read().with_context(|| format!("config file {}", path.display()))
}

fn parse(text: &str) -> anyhow::Result<File> {
    let mut table: toml::Table = text.parse()?;
    let peaks = table.remove("peaks").map(toml::Value::try_into).transpose().context("`peaks`")?.unwrap_or_default();
    let known = flag_names();
    let mut values = Values::new();
    for (key, value) in table {
        let flag = key.replace('_', "-");
        if !known.contains(&flag) {
            let suggestion = closest(&flag, known.iter().map(String::as_str).chain(["peaks"]));
            let hint = suggestion.map(|flag| format!("; did you mean `{}`?", flag.replace('-', "_")));
            bail!("unknown key `{}`{}", Printable(&key), hint.unwrap_or_default());
        }
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        values.insert(
            flag,
            items
                .iter()
                .map(text_of)
                .collect::<Option<_>>()
                .with_context(|| format!("`{key}` must be text or a number"))?,
        );
    }
    Ok(File { values, peaks })
}

fn text_of(value: &toml::Value) -> Option<OsString> {
    match value {
        toml::Value::String(text) => Some(text.into()),
        toml::Value::Integer(number) => Some(number.to_string().into()),
        toml::Value::Float(number) => Some(number.to_string().into()),
        _ => None,
    }
}
