//! Runs the tool as a user would, and builds the faulty adapters.
#![allow(dead_code, reason = "each test binary uses a part")]

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

pub const TOOL: &str = env!("CARGO_BIN_EXE_opdock");

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn opdock(arguments: &[&str]) -> Command {
    let mut command = Command::new(TOOL);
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

/// The path of the adapter in `tests/faulty`, with that fault.
pub fn faulty(fault: &str) -> String {
    const SHARED: [&str; 7] = [
        "adapters/sim/memory.c",
        "adapters/sim/stream.c",
        "adapters/sim/tensor.c",
        "cli/tests/faulty/batch_norm.c",
        "cli/tests/faulty/embedding.c",
        "cli/tests/faulty/runtime.c",
        "cli/tests/faulty/transport.c",
    ];
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(concat!("faulty-", env!("CARGO_CRATE_NAME")));
        std::fs::create_dir_all(&folder).unwrap();
        run(compiler().current_dir(&folder).arg("-c").args(SHARED.map(|source| root().join(source))), 0);
        folder
    });
    let thread = std::thread::current();
    let library = FOLDER.join(format!("{fault}-{}.so", thread.name().unwrap_or_default()));
    let objects = SHARED.map(|source| FOLDER.join(Path::new(source).with_extension("o").file_name().unwrap()));
    let mut link = compiler();
    link.arg(format!("-DFAULT=\"{fault}\"")).arg(root().join("cli/tests/faulty/adapter.c")).args(objects);
    run(link.args(["-shared", "-Wl,-Bsymbolic", "-pthread", "-lm", "-o"]).arg(&library), 0);
    library.to_str().unwrap().into()
}
