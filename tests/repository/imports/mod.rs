//! Imports point one way: the library's layers keep their order, and no crate has a circle of files or folders.

mod resolve;
mod source;

use crate::support::root;
use resolve::{Dependencies, dependencies};
use source::{Segments, read_crate};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

/// The top-level modules of `src`. Each may import only those before it.
const LAYERS: [&str; 12] =
    ["ffi", "runtime", "program", "schema", "registry", "group", "dispatch", "ops", "debug", "host", "loader", "capi"];

fn show(module: &[String]) -> String {
    [&["crate".into()], module].concat().join("::")
}

fn upward_imports(dependencies: &Dependencies, layers: &[&str]) -> Vec<String> {
    let height = |file: &Segments| match file.first() {
        Some(top) => layers.iter().position(|layer| layer == top).unwrap_or_else(|| panic!("{top} is no layer")),
        None => layers.len(),
    };
    let upward = dependencies.iter().filter(|((user, used), _)| height(user) < height(used));
    upward.map(|((user, used), name)| format!("{} uses {}::{name}", show(user), show(used))).collect()
}

/// The imports among the parts of one folder: its files and its folders, each taken whole. Each has an example.
type Graph = BTreeMap<Segments, BTreeMap<Segments, String>>;

/// For each folder whose parts import each other in a circle, the steps of a shortest one.
fn circles(dependencies: &Dependencies) -> BTreeMap<Segments, Vec<String>> {
    let mut graphs = BTreeMap::<Segments, Graph>::new();
    for ((user, used), name) in dependencies {
        let depth = user.iter().zip(used).take_while(|(left, right)| left == right).count();
        let part = |file: &Segments| file.iter().take(depth + 1).cloned().collect::<Segments>();
        let imports = graphs.entry(user[..depth].into()).or_default().entry(part(user)).or_default();
        imports.entry(part(used)).or_insert(format!("{} uses {}::{name}", show(user), show(used)));
    }
    let shortest = |graph: &Graph| graph.keys().filter_map(|part| circle_through(graph, part)).min_by_key(Vec::len);
    graphs.into_iter().filter_map(|(folder, graph)| Some((folder, shortest(&graph)?))).collect()
}

fn circle_through(graph: &Graph, start: &Segments) -> Option<Vec<String>> {
    let mut reached = BTreeSet::new();
    let mut queue = VecDeque::from([(start, Vec::new())]);
    while let Some((part, steps)) = queue.pop_front() {
        for (next, example) in graph.get(part).into_iter().flatten() {
            let steps = [&steps[..], std::slice::from_ref(example)].concat();
            if next == start {
                return Some(steps);
            }
            if reached.insert(next) {
                queue.push_back((next, steps));
            }
        }
    }
    None
}

/// The `src` folder of each crate in the workspace.
fn source_folders() -> Vec<PathBuf> {
    let manifest = std::fs::read_to_string(root().join("Cargo.toml")).unwrap();
    let members = manifest.split_once("\nmembers = [").unwrap().1.split_once(']').unwrap().0;
    members.split('"').skip(1).step_by(2).chain([""]).map(|member| Path::new(member).join("src")).collect()
}

fn dependencies_in(folder: &Path) -> Dependencies {
    let library = folder.join("lib.rs");
    dependencies(&read_crate(&if library.exists() { library } else { folder.join("main.rs") }))
}

#[test]
fn the_librarys_layers_import_only_downwards() {
    let upward = upward_imports(&dependencies_in(&root().join("src")), &LAYERS);
    assert!(upward.is_empty(), "the layers are {}, but:\n{}", LAYERS.join(" <- "), upward.join("\n"));
}

#[test]
fn no_crate_has_a_circle() {
    let mut report = String::new();
    for source in source_folders() {
        let dependencies = dependencies_in(&root().join(&source));
        assert!(!dependencies.is_empty(), "found no import in {}", source.display());
        for (folder, steps) in circles(&dependencies) {
            let folder = source.join(folder.join("/"));
            report += &format!("a circle in {}:\n    {}\n", folder.display(), steps.join("\n    "));
        }
    }
    assert!(report.is_empty(), "\n{report}");
}

/// A crate in which `a::inner` uses `b`, which has this code too.
fn sample(code_of_b: &str) -> Dependencies {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("a")).unwrap();
    for (name, code) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::Thing as Renamed; pub use c::Leaf;"),
        ("a/mod.rs", "pub mod inner; pub mod other; pub use inner::*;"),
        (
            "a/inner.rs",
            "use crate::b::Base; pub struct Thing; make!(Made); #[macro_export] macro_rules! m { () => {} }",
        ),
        ("a/other.rs", "pub fn helper() {}"),
        ("b.rs", &format!("pub struct Base; {code_of_b}")),
        ("c.rs", "pub struct Leaf;"),
    ] {
        std::fs::write(folder.path().join(name), code).unwrap();
    }
    dependencies_in(folder.path())
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    for (code, used) in [
        ("use crate::a::inner::Thing;", "inner::Thing"),
        ("use crate::{c::Leaf, a::{Thing as Other}};", "inner::Thing"),
        ("use crate::Renamed;", "inner::Thing"),
        ("use crate::a::*; fn f(_: Thing) {}", "inner::Thing"),
        ("use crate::a::{self}; fn f() { a::Thing::new(); }", "inner::Thing"),
        ("fn f() { use super::a::Thing; }", "inner::Thing"),
        ("fn f() { println!(\"{}\", 0..super::a::Thing::END); }", "inner::Thing"),
        ("mod nested { type T = super::super::a::Thing; }", "inner::Thing"),
        ("use crate::a::Made;", "inner::Made"),
        ("fn f() { crate::m!(); }", "inner::m"),
        // No file is in a circle, but the folder is.
        ("use crate::a::other::helper;", "other::helper"),
    ] {
        let back = format!("crate::b uses crate::a::{used}");
        let dependencies = sample(code);
        let found: Vec<_> = circles(&dependencies).into_values().collect();
        assert_eq!(found, [["crate::a::inner uses crate::b::Base", &back]], "{code}");
        assert_eq!(upward_imports(&dependencies, &["c", "b", "a"]), [back], "{code}");
    }
}

#[test]
fn tests_comments_and_re_exports_make_no_circle() {
    for code in [
        "use crate::Leaf;",
        "#[cfg(test)] mod tests { use crate::a::Thing; }",
        "impl Base { #[cfg(test)] fn f() -> crate::a::Thing {} }",
        "/// See [`crate::a::Thing`].\nfn f() {}",
        "use crate::a::other::*; fn f(base: Base) { base.helper(); }",
    ] {
        assert_eq!(circles(&sample(code)), BTreeMap::new(), "{code}");
    }
}
