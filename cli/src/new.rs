//! `opdock new`: writes the folder of a working adapter. The tool carries every file, so it needs no checkout.

use crate::output::{Outcome, Printer};
use include_dir::{Dir, include_dir};
use serde_json::json;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Writes a working adapter to start from, in the folder NAME
///
/// `make` there builds libopdock_NAME.so: a device called NAME with allocate, free, copy and one kernel, or with all
/// five primitives. The folder holds the header or the SDK that it builds with, and the guide.
#[derive(clap::Args)]
pub struct Arguments {
    /// Of the adapter and of its kind of device: up to 32 lower-case letters, digits and underscores
    #[arg(value_parser = parse_name)]
    name: String,

    /// The language of the adapter
    #[arg(long, default_value = "c")]
    lang: Language,

    /// Start with kernels for the five primitives, which put whole models on the device
    #[arg(long)]
    primitives: bool,

    /// Add the Python package torch_NAME, whose wheel gives `import torch` the device NAME:0
    #[arg(long)]
    torch: bool,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    C,
    Rust,
}

/// The name in the templates.
const PLACEHOLDER: &str = "acme";

static REFERENCE: Dir = include_dir!("$CARGO_MANIFEST_DIR/../adapters/reference");
static SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../adapters/sdk/src");

fn parse_name(name: &str) -> Result<String, String> {
    let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '_';
    match name {
        "cpu" | "opdock" | "sdk" => Err("opdock itself uses that name".into()),
        _ if (1..=32).contains(&name.len()) && name.chars().all(is_allowed) => Ok(name.into()),
        _ => Err("a name is 1 to 32 lower-case letters, digits and underscores".into()),
    }
}

/// Torch takes no digit in a device's name, and pip no underscore at the end of a package's.
fn suits_torch(name: &str) -> bool {
    !name.contains(|it: char| it.is_ascii_digit()) && name.trim_matches('_') == name
}

pub fn main(Arguments { name, lang, primitives, torch, json }: Arguments) -> Outcome {
    if torch && !suits_torch(&name) {
        return Err(format!("with --torch, a name has no digit and no underscore at either end, got {name}").into());
    }
    let folder = Path::new(&name);
    let mut files = files(&name, lang, primitives);
    if torch {
        add_torch_package(&mut files, &name);
    }
    fs::create_dir(folder).map_err(|cause| format!("cannot make the folder {name}: {cause}"))?;
    if let Err(cause) = files.iter().try_for_each(|(path, contents)| write(&folder.join(path), contents)) {
        let _ = fs::remove_dir_all(folder);
        return Err(format!("cannot write in the folder {name}: {cause}").into());
    }
    let library = format!("libopdock_{name}.so");
    let paths = Vec::from_iter(files.iter().map(|(path, _)| path));
    Printer::new(json)?.print(&json!({ "folder": name, "library": library, "files": paths }), || {
        let source = folder.join(paths[0]);
        let install = if torch { "  pip install .\n" } else { "" };
        let steps = format!("  cd {name}\n  make\n  opdock check ./{library}\n{install}");
        format!("Wrote {} and its build. Next:\n\n{steps}", source.display())
    })?;
    Ok(ExitCode::SUCCESS)
}

fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, contents)
}

/// A template's lines for one kind of adapter. A line that starts with `//#` says which kind the next ones are for.
fn variant(template: &str, has_primitives: bool) -> String {
    let mut is_wanted = true;
    let mut text = String::new();
    for line in template.split_inclusive('\n') {
        match line.trim() {
            "//# with primitives" => is_wanted = has_primitives,
            "//# without primitives" => is_wanted = !has_primitives,
            "//# always" => is_wanted = true,
            _ if is_wanted => text += line,
            _ => {}
        }
    }
    text
}

/// The adapter's source comes first.
fn files(name: &str, language: Language, has_primitives: bool) -> Vec<(PathBuf, Vec<u8>)> {
    let named = |path: &str, template: &str| {
        (path.into(), variant(template, has_primitives).replace(PLACEHOLDER, name).into_bytes())
    };
    let copied = |path: &str, contents: &str| (path.into(), contents.into());
    let mut files = match language {
        Language::C => vec![
            named("adapter.c", include_str!("../templates/c/adapter.c")),
            named("Makefile", include_str!("../templates/c/Makefile")),
            copied("include/opdock_adapter.h", include_str!("../../include/opdock_adapter.h")),
        ],
        Language::Rust => vec![
            named("src/lib.rs", include_str!("../templates/rust/lib.rs")),
            named("Makefile", include_str!("../templates/rust/Makefile")),
            named("Cargo.toml", include_str!("../templates/rust/adapter.toml")),
            copied("rustfmt.toml", include_str!("../../rustfmt.toml")),
            copied("opdock_sdk/Cargo.toml", include_str!("../templates/rust/sdk.toml")),
        ],
    };
    match language {
        Language::C if has_primitives => add_folder(&mut files, "", &REFERENCE),
        Language::Rust if has_primitives => files.extend([
            copied("src/primitives.rs", include_str!("../templates/rust/primitives.rs")),
            copied("src/interpreter.rs", include_str!("../templates/rust/interpreter.rs")),
            copied("src/value.rs", include_str!("../templates/rust/value.rs")),
        ]),
        Language::C | Language::Rust => {}
    }
    files.extend([
        named("README.md", include_str!("../templates/README.md")),
        named(".gitignore", include_str!("../templates/gitignore")),
        copied("docs/adapters.md", include_str!("../../docs/adapters.md")),
        copied("docs/primitives.md", include_str!("../../docs/primitives.md")),
        copied("docs/debugging.md", include_str!("../../docs/debugging.md")),
        copied("docs/tool.md", include_str!("../../docs/tool.md")),
        copied("docs/pytorch-vendors.md", include_str!("../../docs/pytorch-vendors.md")),
        copied("docs/requirements.md", include_str!("../../docs/requirements.md")),
    ]);
    if let Language::Rust = language {
        add_folder(&mut files, "opdock_sdk/src", &SDK);
    }
    files
}

fn add_torch_package(files: &mut Vec<(PathBuf, Vec<u8>)>, name: &str) {
    let templates = [
        ("pyproject.toml", include_str!("../templates/torch/pyproject.toml")),
        ("setup.py", include_str!("../templates/torch/setup.py")),
        ("MANIFEST.in", include_str!("../templates/torch/MANIFEST.in")),
        ("torch_acme/__init__.py", include_str!("../templates/torch/__init__.py")),
        ("torch_acme/operators.py", include_str!("../templates/torch/operators.py")),
        // These two go at the end of the adapter's own.
        ("README.md", include_str!("../templates/torch/README.md")),
        (".gitignore", include_str!("../templates/torch/gitignore")),
    ];
    for (path, template) in templates {
        let path = PathBuf::from(path.replace(PLACEHOLDER, name));
        let contents = template.replace(PLACEHOLDER, name).into_bytes();
        match files.iter_mut().find(|(other, _)| *other == path) {
            Some((_, start)) => start.extend(contents),
            None => files.push((path, contents)),
        }
    }
}

fn add_folder(files: &mut Vec<(PathBuf, Vec<u8>)>, to: &str, folder: &Dir) {
    for file in folder.files() {
        files.push((Path::new(to).join(file.path()), file.contents().into()));
    }
    for inner in folder.dirs() {
        add_folder(files, to, inner);
    }
}
