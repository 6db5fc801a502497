//! Holds the library to every release under `tests/compatibility`. Those folders never change; a release adds one.

use crate::support::{built, compile, handles_adapter, link, listed_functions, make, releases, root, run, valgrind};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

fn headers(folder: &Path) -> String {
    ["opdock_adapter.h", "opdock.h"].map(|name| std::fs::read_to_string(folder.join(name)).unwrap()).concat()
}

/// Each constant, type and function by name, with no comments or spaces.
fn declarations(headers: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    let mut pending = String::new();
    for line in headers.lines().map(|line| line.split("//").next().unwrap().trim_end()) {
        let starts = ["typedef ", "opdock_status ", "uint32_t ", "const char *", "#define OPDOCK_"];
        if pending.is_empty() && !starts.iter().any(|start| line.starts_with(start)) {
            continue;
        }
        pending += &format!("{line} ");
        if pending.starts_with('#') || (line.ends_with(';') && pending.contains('{') == pending.contains('}')) {
            let words = || pending.split(|c: char| !c.is_alphanumeric() && c != '_');
            let name = words().find(|word| word.to_lowercase().starts_with("opdock_") && *word != "opdock_status");
            found.insert(name.unwrap_or("opdock_status").into(), pending.split_whitespace().collect());
            pending.clear();
        }
    }
    found.remove("OPDOCK_ABI_MINOR");
    found
}

/// The released declarations that are gone or changed. With no padding, a struct whose fields start the same way has
/// them at the same offsets.
fn breaks(released: &str, current: &str) -> Vec<String> {
    let current = declarations(current);
    let holds = |(name, old): &(String, String)| {
        let fields =
            old.split_once('}').map(|(fields, _)| fields).filter(|fields| fields.contains("{uint64_tstruct_size;"));
        current.get(name).is_some_and(|new| new == old || fields.is_some_and(|fields| new.starts_with(fields)))
    };
    declarations(released).into_iter().filter(|declaration| !holds(declaration)).map(|(name, _)| name).collect()
}

#[test]
fn no_released_declaration_has_changed() {
    for release in releases() {
        assert_eq!(breaks(&headers(&release), &headers(&root().join("include"))), [""; 0], "against {release:?}");
        assert!(listed_functions(&root().join("include")).starts_with(&listed_functions(&release)), "{release:?}");
    }
}

#[test]
fn a_break_is_told_from_growth() {
    let released = headers(&root().join("tests/compatibility/1.0"));
    let cases: [(&str, &str, &[&str]); 6] = [
        ("} opdock_context;", "    int64_t added;\n} opdock_context;", &[]),
        ("} opdock_tensor;", "    int64_t added;\n} opdock_tensor;", &["opdock_tensor"]),
        ("    opdock_kernel_fn run;", "    int64_t added;\n    opdock_kernel_fn run;", &["opdock_kernel_desc"]),
        ("#define OPDOCK_TIMEOUT 10", "#define OPDOCK_TIMEOUT 16", &["OPDOCK_TIMEOUT"]),
        ("opdock_status opdock_op_count(int64_t *out);", "", &["opdock_op_count"]),
        ("opdock_op_at(int64_t index", "opdock_op_at(int32_t index", &["opdock_op_at"]),
    ];
    for (old, new, broken) in cases {
        assert!(released.contains(old), "{old}");
        assert_eq!(breaks(&released, &released.replace(old, new)), broken);
    }
}

/// `tests/abi` ties the exported symbols to the current header, and the test above ties that to the released ones.
#[test]
fn a_released_client_and_adapter_still_work() {
    for release in releases() {
        let name = release.file_name().unwrap().display().to_string();
        // A quoted include finds the release's own header first.
        let source = |file: &str| release.join(file).display().to_string();
        let adapter = compile(&source("adapter.c"), &format!("adapter-{name}.so"), &["-shared", "-fPIC"]);
        let client = link(&source("client.c"), &format!("client-{name}"), &[]);
        run(valgrind(&client).arg(&adapter));
        run(Command::new(built("opdock")).args(["run", "-n", "2"]).arg(&client).arg(&adapter));
        run(Command::new(built("opdock")).arg("check").arg(&adapter));
    }
}

/// opdock.hpp is compiled into its users, so a released program is built against today's.
#[test]
fn a_released_cpp_program_still_builds_and_works() {
    let arguments = [built("libopdock.so"), handles_adapter("for_wrapper.so", &[])];
    for release in releases() {
        let program = compile(release.join("wrapper.cpp").to_str().unwrap(), "wrapper", &[]);
        run(Command::new(&program).args(&arguments));
        run(valgrind(&program).args(&arguments));
    }
}

/// Each macro that C text defines, with the number of its parameters.
fn macros(text: &str) -> BTreeSet<String> {
    let head = |line: &str| {
        let definition = line.strip_prefix("#define ")?;
        let (name, rest) = definition.split_at(definition.find(['(', ' '])?);
        let parameters = rest.strip_prefix('(').map_or(0, |rest| rest.split(')').next().unwrap().split(',').count());
        Some(format!("{name}/{parameters}"))
    };
    text.lines().filter_map(head).collect()
}

#[test]
fn a_released_dialect_still_compiles_and_the_preludes_macros_stay() {
    // Release 1.0 had no programs.
    for release in &releases()[1..] {
        let source = run(&mut Command::new(link(release.join("dialect.c").to_str().unwrap(), "dialect", &[])));
        let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        std::fs::write(&file, &source).unwrap();
        run(&mut Command::new(compile(file.path().to_str().unwrap(), "in_dialect", &[])));

        let prelude = source.split_once("// The macros").unwrap().1;
        let (defined, released) = (macros(prelude), std::fs::read_to_string(release.join("prelude.txt")).unwrap());
        assert_eq!(released.split_whitespace().find(|name| !defined.contains(*name)), None, "against {release:?}");
    }
}

#[test]
fn released_make_targets_stay() {
    let mut make = make(built("libopdock.so").parent().unwrap());
    let database = String::from_utf8(make.args(["--print-data-base", "--question", "clean"]).output().unwrap().stdout);
    let database = database.unwrap();
    let targets = Vec::from_iter(database.lines().find(|line| line.starts_with(".PHONY:")).unwrap().split(' '));
    // The list of 1.1 has the targets of 1.0 too.
    for release in &releases()[1..] {
        let released = std::fs::read_to_string(release.join("make_targets.txt")).unwrap();
        assert_eq!(released.split_whitespace().find(|name| !targets.contains(name)), None, "against {release:?}");
    }
}

/// Other tests say what each does. This one keeps them from following a new name.
#[test]
fn released_variables_are_still_read() {
    // The list of 1.1 has the variables of 1.0 too.
    for release in &releases()[1..] {
        for name in std::fs::read_to_string(release.join("variables.txt")).unwrap().split_whitespace() {
            let (text, places) = if name.starts_with("OPDOCK_") {
                (format!("\"{name}\""), "src adapters cli/src python/csrc python/opdock python/setup.py")
            } else {
                (format!("$({name})"), "Makefile make")
            };
            let mut grep = Command::new("grep");
            grep.current_dir(root()).args(["--quiet", "--recursive", "--fixed-strings", "-I", &text]);
            assert!(grep.args(places.split(' ')).status().unwrap().success(), "{name}, of {release:?}");
        }
    }
}

#[test]
fn released_operators_keep_their_schemas() {
    let listing = run(&mut Command::new(link("tests/loader/load.c", "list", &[])));
    for release in releases() {
        for schema in std::fs::read_to_string(release.join("schemas.txt")).unwrap().lines() {
            let start = format!("operator {}", schema.strip_suffix(')').unwrap());
            let grown = if schema.contains(';') { ',' } else { ';' };
            let kept = |line: &str| line.strip_prefix(&start).is_some_and(|rest| rest.starts_with([')', grown]));
            assert!(listing.lines().any(kept), "{schema}");
        }
    }
}

#[test]
fn the_least_accepted_sizes_are_those_first_released() {
    let boundary = std::fs::read_to_string(root().join("src/ffi/versioned.rs")).unwrap();
    let table = boundary.split_once("\nversioned! {").unwrap().1.split_once('}').unwrap().0;
    let first = root().join("tests/compatibility/1.0");
    let released = declarations(&headers(&first));
    let sizes =
        table.split(',').filter_map(|entry| entry.trim().split_once(" = ")).filter(|it| released.contains_key(it.0));
    let checks: Vec<_> =
        sizes.map(|(name, size)| format!("_Static_assert(sizeof({name}) == {size}, \"{name}\");")).collect();
    assert!(checks.len() > 10);
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, checks.join("\n")).unwrap();
    run(Command::new("cc").arg("-fsyntax-only").arg("-include").arg(first.join("opdock.h")).arg(file.path()));
}

/// Built against the next minor version as it might be: every struct that can grow has grown.
#[test]
fn a_newer_adapter_works_on_this_library() {
    let folder = tempfile::tempdir().unwrap();
    let (mut newer, mut can_grow) = (String::new(), false);
    for line in std::fs::read_to_string(root().join("include/opdock_adapter.h")).unwrap().lines() {
        can_grow |= line.trim() == "uint64_t struct_size;";
        if line.starts_with('}') && std::mem::take(&mut can_grow) {
            newer += "    uint64_t added_later;\n";
        }
        newer += &format!("{line}{}\n", if line.starts_with("#define OPDOCK_ABI_MINOR") { " + 1" } else { "" });
    }
    assert!(newer.contains("added_later;\n} opdock_device_desc;"));
    std::fs::write(folder.path().join("opdock_adapter.h"), newer).unwrap();
    let source = folder.path().join("adapter.c");
    std::fs::copy(root().join("tests/compatibility/1.0/adapter.c"), &source).unwrap();
    let adapter = compile(source.to_str().unwrap(), "newer.so", &["-shared", "-fPIC"]);
    run(valgrind(&link("tests/compatibility/1.0/client.c", "client-of-newer", &[])).arg(adapter));
}
