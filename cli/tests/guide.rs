//! `opdock new` and the guide, followed step by step outside the repository.

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use support::{case, cases, on_version_1_0, opdock, root, run, tool};

const GUIDE: &str = include_str!("../../docs/adapters.md");

/// The code blocks of the guide in one language, each with the line before it.
fn blocks(language: &str) -> Vec<(&'static str, &'static str)> {
    let fence = format!("\n```{language}\n");
    let block = |(at, _)| {
        let code = GUIDE[at + fence.len()..].split("```").next().unwrap();
        (GUIDE[..at].rsplit('\n').next().unwrap(), code)
    };
    GUIDE.match_indices(&fence).map(block).collect()
}

/// A user's shell, in an empty folder, with only a copy of the tool installed.
struct Shell(tempfile::TempDir);

impl Shell {
    fn new() -> Self {
        let shell = Self(tempfile::tempdir().unwrap());
        // By another process, so that no thread of this one can pass on a descriptor that is open for writing.
        run(Command::new("install").args(["-D", tool()]).arg(shell.path("bin/opdock")), 0);
        shell
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn run(&self, folder: &str, script: &str, code: i32) -> support::Ended {
        let path = format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.path(folder)).env("PATH", path).env_remove("MAKEFLAGS");
        run(command.env("CFLAGS", "-O2 -pedantic -Werror").env("CARGO_NET_OFFLINE", "true"), code)
    }
}

fn replace(file: &Path, old: &str, new: &str) {
    let source = fs::read_to_string(file).unwrap();
    assert!(source.contains(old), "{} has no {old}", file.display());
    fs::write(file, source.replacen(old, new, 1)).unwrap();
}

fn insert(file: &Path, snippet: &str, above: &str) {
    replace(file, above, &(fs::read_to_string(root().join("cli/tests/guide").join(snippet)).unwrap() + above));
}

#[test]
fn the_porting_tables_name_only_what_the_header_has() {
    let header = fs::read_to_string(root().join("include/opdock_adapter.h")).unwrap();
    let words: Vec<_> = header.split(|it: char| !it.is_alphanumeric() && it != '_').collect();
    let rows = GUIDE.split("## Coming from DIPU").nth(1).unwrap().lines().filter_map(|line| line.split('|').nth(2));
    let names: Vec<_> = rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(names.len() > 40);
    assert_eq!(names.into_iter().find(|name| !words.contains(name)), None);
}

const REGISTER_KERNELS: &str = "static opdock_status register_kernels";
const SAMPLE_IS_NATIVE: &str =
    "make >&2; opdock check ./libopdock_acme.so --case 'batch_norm_elemt/f32,-*dtypes' --require-native '*'";

#[test]
fn the_steps_in_c() {
    let (shell, steps) = (Shell::new(), blocks("sh"));
    let [(_, start), (_, check_memory), _, (_, check_kernel)] = steps[..] else { panic!("{steps:?}") };
    let report = shell.run("", start, 0).stdout;
    assert!(report.contains("acme:0 passed") && report.contains(" 0 composite, 0 fallback"), "{report}");
    assert_eq!(on_version_1_0(&[], &shell.path("acme/libopdock_acme.so")), "device acme\n");
    shell.run("acme", check_memory, 0);
    assert!(shell.run("acme", check_kernel, 0).stdout.contains(" 1 native, "));

    let source = shell.path("acme/adapter.c");
    replace(&source, "#include <stdlib.h>", "#include <math.h>\n#include <stdlib.h>");
    insert(&source, "stats.c", REGISTER_KERNELS);
    insert(&source, "register.c", "        {.op = \"matmul\"");
    insert(&source, "define.c", "    return register_kernels");
    assert!(shell.run("acme", check_kernel, 0).stdout.contains(" 0 composite, 0 fallback"));
    assert!(shell.run("", "OPDOCK_ADAPTER_PATH=$PWD/acme opdock info acme", 0).stdout.contains("acme::rms_norm"));

    replace(&source, " + tensor->byte_offset", "");
    let failure = blocks("text")[0].1;
    let report = shell.run("acme", &format!("make; {}", failure.split_once("Repeat: ").unwrap().1), 1).stdout;
    assert!(report.contains(failure), "{report}");
}

/// A new adapter whose `map` is in `snippet`, and is registered by what `row` makes of its line in the table.
fn with_map_from(snippet: &str, row: impl FnOnce(&str) -> String) -> (Shell, PathBuf) {
    let shell = Shell::new();
    shell.run("", "opdock new acme --primitives", 0);
    let source = shell.path("acme/adapter.c");
    insert(&source, snippet, REGISTER_KERNELS);
    let template = fs::read_to_string(&source).unwrap();
    let line = template.lines().find(|line| line.contains(".op = \"map\"")).unwrap();
    replace(&source, line, &row(line));
    (shell, source)
}

#[test]
fn a_chip_with_a_fixed_library() {
    let (shell, source) = with_map_from("steps.c", |_| include_str!("guide/steps_row.c").into());
    let check = blocks("sh")[2].1;
    shell.run("acme", check, 0);
    replace(&source, "a[index] + b[index]", "a[index] - b[index]");
    shell.run("acme", check, 1);
}

#[test]
fn a_chip_with_a_compiler() {
    let (shell, _) = with_map_from("compiled.c", |line| line.replace("reference_map", "map_compiled"));
    let cases = "map/f16/sliced,map/counters,map/bool/scalars,map/i64/scalars,map/f32/scalars";
    let check = format!("make LDLIBS=-ldl; opdock check ./libopdock_acme.so --case {cases} --require-native '*'");
    shell.run("acme", &check, 0);
}

#[test]
fn without_primitives_there_is_one_sample_kernel() {
    let shell = Shell::new();
    shell.run("", "opdock new acme", 0);
    assert!(fs::read_to_string(shell.path("acme/adapter.c")).unwrap().lines().count() < 100);
    shell.run("acme", SAMPLE_IS_NATIVE, 0);
    assert_eq!(on_version_1_0(&[], &shell.path("acme/libopdock_acme.so")), "device acme\nkernel batch_norm_elemt\n");
}

#[test]
#[ignore = "slow"]
fn the_steps_in_rust() {
    let shell = Shell::new();
    shell.run("", "opdock new acme --lang rust --primitives", 0);
    let source = shell.path("acme/src/lib.rs");
    assert!(!fs::read_to_string(shell.path("acme/src/primitives.rs")).unwrap().contains("unsafe"));
    assert!(!shell.run("acme", "make", 0).stderr.contains("warning"));
    assert_eq!(on_version_1_0(&[], &shell.path("acme/libopdock_acme.so")), "device acme\n");

    insert(&source, "stats.rs", "/// The device.");
    insert(&source, "register.rs", "    primitives::register");
    let build = shell.run("acme", "make", 0).stderr;
    assert!(!build.contains("warning"), "{build}");
    let chosen = "memory,copy,map,map_reduce,matmul,gather,scatter,batch_norm_stats,-*/millions";
    let report = shell.run("acme", &format!("opdock check ./libopdock_acme.so --json --case '{chosen}'"), 0).json();
    assert!(cases(&report, "native").len() > 500 && cases(&report, "fallback").is_empty());
    assert_eq!(case(&report, "batch_norm_stats/f16/contiguous")["result"], "native");

    // The adapter without primitives, in the same folder so that its dependencies are built once.
    shell.run("", "mkdir plain; cd plain; opdock new acme --lang rust; cat acme/src/lib.rs > ../acme/src/lib.rs", 0);
    assert!(!shell.run("acme", SAMPLE_IS_NATIVE, 0).stderr.contains("warning"));
}

#[test]
fn the_name_reaches_the_library_and_the_device() {
    let shell = Shell::new();
    let written = shell.run("", "opdock new 2nd_chip --json", 0).json();
    assert_eq!(written["library"], "libopdock_2nd_chip.so");
    assert!(
        written["files"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| shell.path("2nd_chip").join(it.as_str().unwrap()).is_file())
    );
    for page in shell.path("2nd_chip/docs").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap());
        let mut files = links.filter(|link| !link.is_empty() && !link.starts_with("https:"));
        assert_eq!(files.find(|link| !page.with_file_name(link).exists()), None, "in {page:?}");
    }
    let info = shell.run("2nd_chip", "make >&2; opdock info libopdock_2nd_chip.so --json", 0).json();
    assert_eq!((&info["adapters"][0]["name"], &info["devices"][0]["name"]), (&"2nd_chip".into(), &"2nd_chip:0".into()));
}

#[test]
fn a_bad_name_or_an_existing_folder_is_refused_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["", "Acme", "a/b", "../up", "a\"b", "cpu", &"x".repeat(33)] {
        assert!(run(opdock(&["new", name]).current_dir(&folder), 2).stderr.contains("name"));
    }
    for name in ["chip2", "chip_"] {
        assert!(run(opdock(&["new", name, "--torch"]).current_dir(&folder), 2).stderr.contains("with --torch"));
    }
    fs::create_dir(folder.path().join("mine")).unwrap();
    assert!(run(opdock(&["new", "mine"]).current_dir(&folder), 2).stderr.contains("File exists"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    assert_eq!(folder.path().join("mine").read_dir().unwrap().count(), 0);
}
