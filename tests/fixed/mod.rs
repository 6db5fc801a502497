//! Chips that have only the basic instructions. tests/operators/test_single_steps.py tests the splitting of programs.

use crate::support::{built, compile, root, run};
use std::path::PathBuf;
use std::process::Command;

/// The fixed-library adapter as the kind `basic`, which has f64 and takes whole programs.
fn basic_adapter() -> PathBuf {
    let files = root().join("adapters/reference").read_dir().unwrap();
    let files = Vec::from_iter(files.map(|entry| entry.unwrap().path().display().to_string()));
    let sources = Vec::from_iter(files.iter().map(String::as_str).filter(|path| path.ends_with(".c")));
    let flags =
        [&sources[..], &["-DNAME=\"basic\"", "-DHAS_F64", "-DWHOLE_PROGRAMS", "-O1", "-shared", "-fPIC"]].concat();
    compile("tests/fixed/adapter.c", "basic.so", &flags)
}

/// `make test-rewrites` draws far more arguments.
#[test]
fn rewritten_functions_are_within_a_few_ulps_of_libm() {
    let count = std::env::var("REWRITE_SAMPLES").unwrap_or("2000".into());
    let mut command = Command::new(compile("tests/fixed/rewrites.cpp", "rewrites", &[]));
    command.arg(built("libopdock.so")).arg(basic_adapter());
    print!("{}", run(command.args(["basic", &count])));
}
