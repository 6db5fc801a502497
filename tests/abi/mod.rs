//! What the library and its headers promise to compilers and to the dynamic linker.

use crate::support::{built, compile, link, root, run};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::process::Command;

fn header(name: &str) -> String {
    std::fs::read_to_string(root().join("include").join(name)).unwrap()
}

fn check_syntax(compiler: &str, flags: &[&str], file: impl AsRef<std::ffi::OsStr>) {
    let strict = ["-fsyntax-only", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wpadded", "-Iinclude"];
    run(Command::new(compiler).current_dir(root()).args(strict).args(flags).arg(file));
}

#[test]
fn headers_are_strict_c99_and_cpp11_with_no_padding() {
    for file in ["include/opdock.h", "include/opdock_adapter.h"] {
        check_syntax("cc", &["-std=c99", "-xc"], file);
        check_syntax("c++", &["-std=c++11", "-xc++"], file);
    }
}

#[test]
fn the_library_exports_exactly_the_functions_of_its_header() {
    let symbols =
        run(Command::new("nm").args(["--dynamic", "--defined-only", "--just-symbols"]).arg(built("libopdock.so")));
    let header = header("opdock.h");
    let declared = header.lines().filter_map(|line| line.strip_prefix("    X(")?.split(')').next());
    assert_eq!(symbols.lines().collect::<BTreeSet<_>>(), declared.collect());
    assert!(symbols.lines().all(|name| name.starts_with("opdock_") && name != "opdock_adapter_init"));
}

#[test]
fn the_library_needs_only_the_c_runtime() {
    let dynamic = run(Command::new("readelf").arg("--dynamic").arg(built("libopdock.so")));
    let names = |tag: &'static str| {
        dynamic.lines().filter(move |line| line.contains(tag)).filter_map(|line| line.split(['[', ']']).nth(1))
    };
    assert_eq!(names("(SONAME)").collect::<Vec<_>>(), ["libopdock.so.1"]);
    let is_runtime =
        |name: &str| ["libc.so", "libm.so", "libgcc_s.so", "ld-linux"].iter().any(|it| name.starts_with(it));
    assert!(names("(NEEDED)").count() > 0 && names("(NEEDED)").all(is_runtime), "{dynamic}");
    assert!(dynamic.contains("NODELETE") && dynamic.contains("SYMBOLIC"), "{dynamic}");
}

#[test]
fn each_args_struct_is_the_memory_that_its_schema_describes() {
    let listing = run(&mut Command::new(link("tests/loader/load.c", "list", &[])));
    let schemas = listing.lines().filter_map(|line| line.strip_prefix("operator ")?.strip_suffix(')')?.split_once('('));
    let mut source = String::from("#include <opdock.h>\n#include <stddef.h>\n");
    let mut checked = 0;
    for (op, arguments) in schemas.filter(|(name, _)| !name.contains("::")) {
        let arguments: Vec<_> = arguments.split([',', ';']).collect();
        let name = format!("opdock_{op}_args");
        writeln!(source, "_Static_assert(sizeof({name}) == {}, \"{name}\");", 8 + 8 * arguments.len()).unwrap();
        for (index, argument) in arguments.iter().enumerate() {
            let words = argument.split_whitespace().skip_while(|word| ["out", "inout", "new", "host"].contains(word));
            let [kind, field] = words.take(2).collect::<Vec<_>>()[..] else { panic!("{argument}") };
            let accepted = match kind.trim_end_matches('?') {
                _ if argument.trim().starts_with("new ") => "default".into(),
                "i64" => "int64_t".into(),
                "f64" => "double".into(),
                "string" => "const char *".into(),
                list if list.ends_with("[]") => "const opdock_list *".into(),
                other => format!("const opdock_{other} *"),
            };
            let fits = format!(
                "offsetof({name}, {field}) == {} && _Generic((({name} *)0)->{field}, {accepted}: 1)",
                8 + 8 * index
            );
            writeln!(source, "_Static_assert({fits}, \"{name}.{field}\");").unwrap();
        }
        checked += 1;
    }
    assert_eq!(checked, header("opdock_adapter.h").matches("_args;").count());
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, source).unwrap();
    check_syntax("cc", &["-std=c11"], file.path());
}

#[test]
fn two_modules_can_use_the_cpp_wrapper() {
    let plugin = compile("tests/abi/modules.cpp", "plugin.so", &["-DPLUGIN", "-shared", "-fPIC"]);
    let program = compile("tests/abi/modules.cpp", "modules", &[plugin.to_str().unwrap()]);
    run(Command::new(program).arg(built("libopdock.so")));
}

#[test]
fn the_cpp_wrapper_builds_and_runs_programs() {
    run(Command::new(compile("tests/abi/programs.cpp", "programs", &[])).arg(built("libopdock.so")));
}
