//! Generates the C headers, and fails when the committed ones differ. `make headers` rewrites them.
//!
//! cbindgen writes the declarations, and a template in `include/templates` sorts them into sections. There, a line such
//! as `@DECLARE status OK log_*` stands for the declarations of those names, in that order. Names are given without
//! `opdock_` or `OPDOCK_`, and `*` matches any text. A declaration goes to the first place that names it.

use crate::support::{listed_functions, releases, root};
use cbindgen::{Builder, Config, DocumentationStyle, Language, SortKey, Style};
use std::fs::read_to_string;
use wildmatch::WildMatch;

/// Each header, and the Rust modules that it declares.
const HEADERS: [(&str, [&str; 2]); 2] =
    [("opdock_adapter.h", ["adapters/sdk/src/abi", "adapters/sdk/src/ops"]), ("opdock.h", ["src/ffi/abi", "src/capi"])];

/// The SDK's typed views of C structs, and the structs' own names.
const C_NAMES: [(&str, &str); 7] = [
    ("Program", "opdock_program"),
    ("Tensor", "opdock_tensor"),
    ("Output", "opdock_tensor"),
    ("IntegerList", "opdock_list"),
    ("FloatList", "opdock_list"),
    ("TensorList", "opdock_list"),
    ("OutputList", "opdock_list"),
];

/// A constant, type or function, with its comment.
struct Declaration {
    name: String,
    is_function: bool,
    text: String,
}

impl Declaration {
    fn parse(text: &str) -> Self {
        let code = text.lines().find(|line| !line.starts_with("//")).unwrap();
        let words = code.split(|character: char| !character.is_alphanumeric() && character != '_');
        let mut names = words.filter(|word| word.to_lowercase().starts_with("opdock_"));
        // A function's name follows its result.
        let name = names.find(|&name| name != "opdock_status").unwrap_or("opdock_status");
        Self {
            name: name.into(),
            is_function: !code.starts_with('#') && !code.starts_with("typedef"),
            text: text.into(),
        }
    }

    fn matches(&self, pattern: &str) -> bool {
        WildMatch::new(pattern).matches(&self.name["opdock_".len()..])
    }
}

/// The C structs of a module's files, in the order of the source.
fn struct_names(module: &str) -> Vec<String> {
    let mut files: Vec<_> = root().join(module).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.is_file());
    files.sort();
    let text: String = files.iter().map(|file| read_to_string(file).unwrap()).collect();
    let names = text.lines().filter_map(|line| line.strip_prefix("pub struct ")?.split(['<', ' ']).next());
    names.filter(|name| name.starts_with("opdock_")).map(Into::into).collect()
}

fn declarations(modules: &[&str]) -> Vec<Declaration> {
    let mut config = Config {
        language: Language::C,
        no_includes: true,
        style: Style::Both,
        sort_by: SortKey::None,
        documentation_style: DocumentationStyle::C99,
        line_length: 120,
        tab_width: 4,
        ..Config::default()
    };
    config.export.rename = C_NAMES.map(|(rust, c)| (rust.into(), c.into())).into();
    // cbindgen drops a type that no function mentions, unless it is named here.
    config.export.include = modules.iter().flat_map(|module| struct_names(module)).collect();
    let mut builder = Builder::new().with_config(config);
    for module in modules {
        builder = builder.with_src(root().join(module).join("mod.rs"));
    }
    let mut text = Vec::new();
    builder.generate().unwrap().write(&mut text);
    String::from_utf8(text).unwrap().trim().split("\n\n").map(Declaration::parse).collect()
}

fn generate(header: &str, modules: &[&str]) -> String {
    let template = format!("include/templates/{header}.in");
    let mut unplaced = declarations(modules);
    let mut functions = Vec::new();
    let mut text = String::new();
    for line in read_to_string(root().join(&template)).unwrap().lines() {
        let Some(patterns) = line.strip_prefix("@DECLARE ") else {
            text += &format!("{line}\n");
            continue;
        };
        let mut placed = Vec::new();
        for pattern in patterns.split(' ') {
            let before = placed.len();
            placed.extend(unplaced.extract_if(.., |declaration| declaration.matches(pattern)));
            assert!(placed.len() > before, "{template}: `{pattern}` names no declaration that is still to be placed");
        }
        text += &placed.iter().map(|declaration| format!("{}\n", declaration.text)).collect::<Vec<_>>().join("\n");
        functions.extend(placed.into_iter().filter(|declaration| declaration.is_function));
    }
    let names: Vec<_> = unplaced.iter().map(|declaration| &declaration.name["opdock_".len()..]).collect();
    assert!(names.is_empty(), "add `{}` to the @DECLARE line of a section in {template}", names.join(" "));

    // A table made with the macro keeps its layout: released functions stay in place, and new ones follow.
    let released = Vec::from_iter(releases().iter().flat_map(|release| listed_functions(release)));
    functions.sort_by_key(|function| released.iter().position(|name| *name == function.name).unwrap_or(usize::MAX));
    let entries: Vec<_> = functions.iter().map(|function| format!("    X({})", function.name)).collect();
    text.replace("@FUNCTIONS", &entries.join(" \\\n"))
}

#[test]
fn committed_headers_are_current() {
    for (header, modules) in HEADERS {
        let path = root().join("include").join(header);
        let generated = generate(header, &modules);
        if read_to_string(&path).is_ok_and(|committed| committed == generated) {
            continue;
        }
        assert!(std::env::var_os("OPDOCK_UPDATE_HEADERS").is_some(), "include/{header} is stale; run `make headers`");
        std::fs::write(&path, generated).unwrap();
    }
}
