//! Runs the tool as a user would, and builds the faulty adapters.
#![allow(dead_code, reason = "each test binary uses a part")]

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{LazyLock, Mutex};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The tool, with the `sim` adapter beside it.
pub fn tool() -> &'static str {
    static TOOL: LazyLock<PathBuf> = LazyLock::new(|| {
        // `make check` and `make test` name the folder that they have built.
        if let Some(folder) = std::env::var_os("OPDOCK_BUILD") {
            return Path::new(&folder).join("opdock");
        }
        // Cargo has built the tool, but not the adapter.
        let tool = Path::new(env!("CARGO_BIN_EXE_opdock"));
        let folder = tool.parent().unwrap();
        let mut make = Command::new("make");
        make.arg("sim").current_dir(root()).env_remove("MAKEFLAGS");
        run(make.env("CARGO_TARGET_DIR", folder.parent().unwrap()).env("PROFILE", folder.file_name().unwrap()), 0);
        tool.into()
    });
    TOOL.to_str().unwrap()
}

pub fn opdock(arguments: &[&str]) -> Command {
    let mut command = Command::new(tool());
    command.args(arguments);
    command
}

pub struct Ended {
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|cause| panic!("{cause}\n{}\n{}", self.stdout, self.stderr))
    }
}

/// Runs a command that must end with `code`.
#[track_caller]
pub fn run(command: &mut Command, code: i32) -> Ended {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let shown = match serde_json::from_str::<Value>(&stdout) {
        Ok(report) if report["counts"].is_object() => format!("{:#?}", cases(&report, "failed")),
        _ => stdout.clone(),
    };
    assert_eq!(status.code(), Some(code), "{command:?}\n{shown}\n{stderr}");
    Ended { stdout, stderr }
}

/// The cases of a report of `opdock check` that have this result.
pub fn cases<'a>(report: &'a Value, result: &str) -> Vec<&'a Value> {
    report["cases"].as_array().unwrap().iter().filter(|case| case["result"] == result).collect()
}

#[track_caller]
pub fn case<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["cases"].as_array().unwrap().iter().find(|case| case["name"] == name).expect(name)
}

fn compiler() -> Command {
    let mut command = Command::new("cc");
    command.args(["-std=c99", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-O1", "-fPIC"]);
    command.args(["include", "adapters/sim"].map(|folder| format!("-I{}", root().join(folder).display())));
    command
}

/// What an adapter registers with a library of version 1.0, which `wrapper` runs if it is not empty.
pub fn on_version_1_0(wrapper: &[&Path], adapter: &Path) -> String {
    let (folder, release) = (tempfile::tempdir().unwrap(), root().join("tests/compatibility/1.0"));
    let library = folder.path().join("old_library");
    let mut compiler = Command::new("cc");
    compiler.arg("-I").arg(&release).arg(root().join("cli/tests/support/old_library.c"));
    run(compiler.args(["-ldl", "-o"]).arg(&library), 0);
    let mut command = Command::new("env");
    command.env("OPDOCK_BUILD", Path::new(tool()).parent().unwrap());
    run(command.args(wrapper).arg(library).arg(adapter).arg(release.join("schemas.txt")), 0).stdout
}

/// What a faulty adapter is built on.
#[derive(Clone, Copy, Debug)]
pub enum Chip {
    /// Its streams run work as late as the rules allow, so a missing wait shows every time.
    Lazy,
    /// Its streams have threads of their own, so a missing wait is a race.
    Threaded,
    /// As `Lazy`, with the five primitives.
    WithPrimitives,
}

/// The path of the adapter in `tests/faulty`, with that fault.
pub fn faulty(fault: &str) -> String {
    faulty_with(Chip::Lazy, fault)
}

pub fn faulty_with(chip: Chip, fault: &str) -> String {
    let own = |names: &[&str]| Vec::from_iter(names.iter().map(|name| format!("cli/tests/faulty/{name}.c").into()));
    let of_sim = |names: &[&str]| Vec::from_iter(names.iter().map(|name| format!("adapters/sim/{name}.c").into()));
    let mut sources: Vec<PathBuf> = of_sim(&["memory", "tensor"]);
    sources.extend(own(&["batch_norm", "embedding", "handles", "launch", "memory", "pool", "streams", "transport"]));
    sources.extend(own(&["fused_batch_norm"]));
    let mut link = compiler();
    match chip {
        Chip::Lazy => sources.extend(of_sim(&["stream"])),
        Chip::Threaded => sources.extend(own(&["threaded_streams"])),
        Chip::WithPrimitives => {
            sources.extend(of_sim(&["stream", "primitives"]));
            sources.extend(own(&["index", "map", "matmul", "primitives", "programs"]));
            let names = root().join("adapters/reference").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
            let files = names.map(|name| Path::new("adapters/reference").join(name));
            sources.extend(files.filter(|file| file.extension().is_some_and(|extension| extension == "c")));
            link.arg("-DWITH_PRIMITIVES");
        }
    }
    let test = std::thread::current().name().unwrap_or_default().replace("::", "-");
    let library = build_folder().join(format!("{fault}-{chip:?}-{test}.so"));
    link.arg(format!("-DFAULT=\"{fault}\"")).arg(root().join("cli/tests/faulty/adapter.c"));
    link.args(sources.iter().map(|source| object(source)));
    run(link.args(["-shared", "-Wl,-Bsymbolic", "-pthread", "-lm", "-o"]).arg(&library), 0);
    library.to_str().unwrap().into()
}

fn build_folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(concat!("faulty-", env!("CARGO_CRATE_NAME")))
}

/// Compiles a source, given from the project's root, unless this process has already done so.
fn object(source: &Path) -> PathBuf {
    static COMPILED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let object = build_folder().join(source.to_str().unwrap().replace('/', "-") + ".o");
    let mut compiled = COMPILED.lock().unwrap();
    if !compiled.contains(&object) {
        std::fs::create_dir_all(build_folder()).unwrap();
        run(compiler().arg("-c").arg(root().join(source)).arg("-o").arg(&object), 0);
        compiled.push(object.clone());
    }
    object
}
