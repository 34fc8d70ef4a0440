//! Lists the Python client's sources, for the binary to embed.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const PACKAGE: &str = "python/mfud";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PACKAGE}");
    let mut names = Vec::new();
    collect(Path::new(PACKAGE), &mut names)?;
    names.sort();
    let entry = |path: &String| {
        let name = path.trim_start_matches("python/");
        format!("({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?}))),\n")
    };
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    fs::write(out.join("client_files.rs"), format!("&[\n{}]\n", names.iter().map(entry).collect::<String>()))
}

/// Sources only: a working tree also holds bytecode and editors' files.
fn collect(folder: &Path, names: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, names)?;
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "py" || extension == "typed")
        {
            names.extend(path.to_str().map(String::from));
        }
    }
    Ok(())
}
