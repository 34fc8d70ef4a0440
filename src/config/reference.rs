//! Keeps the tables of docs/configuration.md equal to the flags. `MFUD_TEST_UPDATE=1 cargo test reference` writes them.

use clap::Arg;

use super::layers::{command, key_name, variable_name};
use super::reload::LIVE;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
const MARK: &str = "<!-- The rest is written from the flags by `MFUD_TEST_UPDATE=1 cargo test reference`. -->\n";

fn tables() -> String {
    let command = command();
    let mut text = String::new();
    let mut section = None;
    for arg in command.get_arguments().filter(|arg| !arg.is_hide_set()) {
        let heading = arg.get_help_heading().unwrap_or("The daemon");
        if section.replace(heading) != Some(heading) {
            text += &format!("\n### {heading}\n\n| Flag | Variable | Key | Default | Reloads | Meaning |\n");
            text += "|---|---|---|---|---|---|\n";
        }
        text += &row(arg);
    }
    text
}

fn row(arg: &Arg) -> String {
    let flag = arg.get_long().unwrap();
    let value = arg.get_value_names().filter(|_| arg.get_action().takes_values()).map(|names| format!(" {}", names[0]));
    let help = arg.get_help().unwrap().to_string().replace('|', "\\|");
    let (help, default) = match help.split_once(" [default: ") {
        Some((help, default)) => (help, default.trim_end_matches(']').to_owned()),
        None => (&*help, arg.get_default_values().iter().map(|value| format!("`{}`", value.display())).collect()),
    };
    let reloads = if LIVE.iter().any(|(live, _)| *live == flag) { "yes" } else { "" };
    let (value, variable, key) = (value.unwrap_or_default(), variable_name(flag), key_name(flag));
    format!("| `--{flag}{value}` | `{variable}` | `{key}` | {default} | {reloads} | {help} |\n")
}

#[test]
fn the_reference_is_current() {
    let page = std::fs::read_to_string(PATH).unwrap();
    let current = format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, tables());
    if std::env::var_os("MFUD_TEST_UPDATE").is_some() {
        std::fs::write(PATH, current).unwrap();
    } else {
        assert!(page == current, "run `MFUD_TEST_UPDATE=1 cargo test reference`");
    }
}
