//! Builds and runs the C and C++ harnesses against the real shared library.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub const SANITIZERS: [&str; 2] = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"];

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A product of `make`, such as `libopdock.so`. It is never stale.
pub fn built(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        // `make check` and `make test` name the folder that they have built.
        if let Some(folder) = std::env::var_os("OPDOCK_BUILD") {
            return folder.into();
        }
        let program = std::env::current_exe().unwrap();
        let folder = program.ancestors().nth(2).unwrap();
        // `cargo test` brings neither the shared libraries nor the C adapters up to date.
        run(&mut make(folder));
        folder.into()
    });
    let path = FOLDER.join(name);
    assert!(path.exists(), "{} is missing; `make test` builds it", path.display());
    path
}

/// `make`, set to build in `folder`, such as `target/release`.
pub fn make(folder: &Path) -> Command {
    let mut command = Command::new("make");
    command.current_dir(root()).env_remove("MAKEFLAGS");
    command.env("CARGO_TARGET_DIR", folder.parent().unwrap()).env("PROFILE", folder.file_name().unwrap());
    command
}

/// The folder of each release under `tests/compatibility`, the oldest first.
pub fn releases() -> Vec<PathBuf> {
    let entries = root().join("tests/compatibility").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut releases: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases.sort_by_key(|path| path.extension().unwrap().to_str().unwrap().parse::<u32>().unwrap());
    releases
}

/// The names in `OPDOCK_FUNCTIONS`, in the `opdock.h` of that folder.
pub fn listed_functions(folder: &Path) -> Vec<String> {
    let header = std::fs::read_to_string(folder.join("opdock.h")).unwrap();
    header.lines().filter_map(|line| Some(line.strip_prefix("    X(")?.split_once(')')?.0.into())).collect()
}

/// Something that `make test` has fetched, such as `openmpi`.
pub fn fetched(name: &str) -> PathBuf {
    let path = std::env::var_os("DEPS").map_or(root().join(".deps"), PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing; `make deps` fetches it", path.display());
    path
}

/// Runs a command that must succeed, and gives its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} ended with {}\n{stdout}\n{stderr}", output.status);
    stdout.into_owned()
}

/// A folder of the running test's own, which is kept so that what failed can be run again by hand.
pub fn scratch() -> PathBuf {
    let test = std::thread::current().name().unwrap_or_default().replace("::", "/");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_CRATE_NAME")).join(test);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// Compiles `source`, given from the project's root, as C99 or C++17 with no warnings.
#[track_caller]
pub fn compile(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    let folder = scratch();
    let (compiler, standard) = if source.ends_with(".c") { ("cc", "-std=c99") } else { ("c++", "-std=c++17") };
    let mut command = Command::new(compiler);
    command.current_dir(root()).args([standard, "-pedantic", "-Wall", "-Wextra", "-Werror", "-g", "-Iinclude"]);
    run(command.arg(source).arg("-o").arg(folder.join(name)).args(flags).args(["-pthread", "-ldl", "-lm"]));
    folder.join(name)
}

/// Compiles a program that links against libopdock.
#[track_caller]
pub fn link(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    let folder = built("libopdock.so").parent().unwrap().display().to_string();
    compile(source, name, &[flags, &[&format!("-L{folder}"), &format!("-Wl,-rpath,{folder}"), "-lopdock"]].concat())
}

/// Whether this run includes the tests marked `#[ignore]`, as `make test` does and `make check` does not.
fn is_full_run() -> bool {
    std::env::args().any(|argument| argument == "--include-ignored" || argument == "--ignored")
}

/// `program` under Valgrind, which fails on a bad access or on memory that is definitely lost. Only a full run has
/// Valgrind; any other starts the program directly.
pub fn valgrind(program: &Path) -> Command {
    if !is_full_run() {
        return Command::new(program);
    }
    let mut command = Command::new(fetched("valgrind/bin/valgrind"));
    command.args(["--quiet", "--error-exitcode=99", "--leak-check=full", "--show-leak-kinds=definite"]);
    command.args(["--errors-for-leak-kinds=definite", "--fair-sched=yes"]);
    // Valgrind cannot start on the system's dynamic linker, which has no symbols.
    let glibc = fetched("valgrind/x86_64-conda-linux-gnu/sysroot/lib64");
    command.arg(glibc.join("ld-linux-x86-64.so.2")).arg("--library-path").arg(glibc).arg(program);
    command
}

/// The adapter with only allocate, free and copy, built with these `-D` flags.
#[track_caller]
pub fn handles_adapter(name: &str, defines: &[&str]) -> PathBuf {
    compile("tests/support/handles.c", name, &[defines, &["-shared", "-fPIC"]].concat())
}
