//! Holds the tool to the `tool.txt` of every release under `tests/compatibility`, whose top says how to read it.
//! Also loads today's adapters as release 1.0 would.

mod support;

use quick_xml::events::Event;
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use support::{faulty, on_version_1_0, root, run, tool};

/// `a{b,c}` gives `ab` and `ac`.
fn expand(text: &str) -> Vec<String> {
    let Some((start, rest)) = text.split_once('{') else { return vec![text.into()] };
    let (choices, end) = rest.split_once('}').unwrap();
    choices.split(',').flat_map(|choice| expand(&format!("{start}{}{end}", choice.trim()))).collect()
}

fn json_facts(path: &str, value: &Value, facts: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(fields) => {
            return fields.iter().for_each(|(key, field)| json_facts(&format!("{path}.{key}"), field, facts));
        }
        Value::Array(items) => return items.iter().for_each(|item| json_facts(&format!("{path}[]"), item, facts)),
        Value::Number(number) if number.is_f64() => "real",
        Value::Number(_) => "integer",
        Value::String(_) => "text",
        Value::Bool(_) | Value::Null => return facts.extend([format!("{path} = {value}")]),
    };
    facts.extend([format!("{path} is {kind}"), format!("{path} = {value}")]);
}

fn xml_facts(text: &str, facts: &mut BTreeSet<String>) {
    let (mut reader, mut path) = (quick_xml::Reader::from_str(text), Vec::<String>::new());
    reader.config_mut().expand_empty_elements = true;
    loop {
        match reader.read_event().unwrap() {
            Event::Start(element) => {
                path.push(element.name().as_ref().into());
                for attribute in element.attributes().map(Result::unwrap) {
                    let name = format!("{}@{}", path.join("/"), attribute.key.as_ref());
                    facts.extend([format!("{name} = {}", attribute.value), name]);
                }
            }
            Event::End(_) => drop(path.pop()),
            Event::Eof => return,
            _ => {}
        }
    }
}

/// The facts of a session that do not hold.
fn breaks(session: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(faulty("adds_eps_after_the_root"), folder.path().join("wrong.so")).unwrap();
    let path = format!("{}:{}", Path::new(tool()).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let (mut command, mut facts, mut broken) = (String::new(), BTreeSet::new(), Vec::new());
    for line in session.replace("\\\n", "").lines().filter(|line| !line.is_empty() && !line.starts_with("# ")) {
        let Some(script) = line.strip_prefix("$ ") else {
            let missing = expand(line).into_iter().filter(|fact| !facts.contains(fact));
            broken.extend(missing.map(|fact| format!("{command}: {fact}")));
            continue;
        };
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script]).current_dir(&folder).env("PATH", &path).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        (command, facts) = (script.into(), BTreeSet::from([format!("exit {}", output.status.code().unwrap())]));
        match serde_json::from_str(&text) {
            Ok(value) => json_facts("", &value, &mut facts),
            Err(_) if text.starts_with("<?xml") => xml_facts(&text, &mut facts),
            Err(_) => facts.extend(text.lines().map(String::from)),
        }
    }
    broken
}

#[test]
fn what_each_release_promised_still_holds() {
    let releases = root().join("tests/compatibility").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let sessions = Vec::from_iter(releases.filter(|path| path.is_dir()).map(|release| release.join("tool.txt")));
    assert!(!sessions.is_empty());
    for session in sessions {
        assert_eq!(breaks(&std::fs::read_to_string(&session).unwrap()), [""; 0], "against {session:?}");
    }
}

#[test]
fn a_break_is_told_from_growth() {
    let session = "$ opdock info cpu --json\nexit 0\n.{abi,gone} is text\n.abi is real\n$ opdock info --gone\nexit 0";
    let broken = ["cpu --json: .gone is text", "cpu --json: .abi is real", "--gone: exit 0"];
    assert_eq!(breaks(session), broken.map(|rest| format!("opdock info {rest}")));
}

fn adapter(name: &str) -> PathBuf {
    Path::new(tool()).with_file_name(format!("libopdock_{name}.so"))
}

#[test]
fn todays_adapters_load_on_version_1_0_without_their_new_parts_or_say_why_not() {
    let sim = on_version_1_0(&[], &adapter("sim"));
    assert!(sim.starts_with("device sim\ndevice sim\nkernel batch_norm_"), "{sim}");
    assert_eq!(on_version_1_0(&[], &adapter("fixed")), "device fixed\n");
    let refusal = "note no device: the library has ABI version 1.0, and 1.1 or later is needed\n";
    assert_eq!(on_version_1_0(&[], &adapter("opencl")), refusal);
}

#[test]
#[ignore = "needs NVIDIA's headers and MPI"]
fn todays_transports_load_on_version_1_0() {
    let cuda = on_version_1_0(&[&root().join("tests/cuda/stand_in/run")], &adapter("cuda"));
    assert!(cuda.contains("device cuda\n") && cuda.contains("transport nccl\n"), "{cuda}");

    let folder = tempfile::tempdir().unwrap();
    let deps = std::env::var_os("DEPS").map_or(root().join(".deps"), PathBuf::from);
    let mpi = folder.path().join("libopdock_mpi.so");
    let mut make = Command::new("make");
    make.current_dir(root()).env_remove("MAKEFLAGS").env("MPICH_CC", "cc").arg(&mpi);
    make.arg(format!("OUT={}", folder.path().display()));
    make.arg(format!("LDFLAGS=-Wl,-rpath,{}", deps.join("mpich/lib").display()));
    run(make.arg(format!("MPICC={}", deps.join("mpich/bin/mpicc").display())), 0);
    assert_eq!(on_version_1_0(&[], &mpi), "transport mpi\n");
}
