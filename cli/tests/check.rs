//! `opdock check` passes our own adapters, and its reports say what happened.

mod support;

use quick_xml::events::Event;
use std::path::Path;
use std::process::Command;
use support::{TOOL, case, cases, faulty, opdock, root, run};

#[test]
fn cpu_passes_with_nothing_on_another_route() {
    let report = run(&mut opdock(&["check", "cpu", "--json", "--require-native", "*"]), 0).json();
    let listed = run(&mut opdock(&["check", "--list"]), 0).stdout;
    assert_eq!(report["cases"].as_array().unwrap().len(), 1 + listed.lines().count());
    assert_eq!(case(&report, "transport/detects_mismatch")["result"], "native");
}

#[test]
fn sim_passes_and_each_route_is_told_apart() {
    let report = run(&mut opdock(&["check", "sim:1", "--json", "--seed", "7"]), 0).json();
    assert_eq!(report["subject"]["device"], "sim:1");
    for (name, result, message) in [
        ("event/wait", "native", None),
        ("batch_norm_stats/f32/sliced", "native", None),
        ("batch_norm_moments/f32/sliced", "composite", None),
        ("batch_norm_stats/f16/sliced", "fallback", Some("batch_norm_stats: the kernel declined")),
        ("batch_norm_moments/f16/sliced", "fallback", Some("batch_norm_stats: the kernel declined")),
        ("embedding_bags_apply/f32/sliced", "fallback", Some("embedding_bags_apply: the device has no kernel for it")),
        ("all_reduce/f32/sum", "fallback", Some("all_reduce: the device has no transport")),
        ("transport/times_out", "skipped", Some("the device has no transport")),
    ] {
        let case = case(&report, name);
        assert_eq!((case["result"].as_str(), case["message"].as_str()), (Some(result), message), "{name}");
    }
}

#[test]
fn three_functions_on_handles_pass_by_fallback() {
    let report = run(&mut opdock(&["check", &faulty("has_three_functions"), "--json", "--ranks", "2"]), 0).json();
    for case in cases(&report, "native") {
        let name = case["name"].as_str().unwrap();
        assert!(["adapter/", "memory/", "copy/"].iter().any(|topic| name.starts_with(topic)), "{name}");
    }
    assert_eq!(case(&report, "training/ranks")["result"], "fallback");
}

#[test]
fn cuda_passes_on_its_stand_in_driver() {
    let (build, messages) = (Path::new(TOOL).parent().unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::new(root().join("tests/cuda/stand_in/run"));
    command.env("OPDOCK_BUILD", build).env("LD_LIBRARY_PATH", build.join("cuda-stand-in/nccl"));
    command.env("STAND_IN_NCCL_FOLDER", messages.path());
    // NCCL has no bitwise reductions, so those are staged through the host.
    run(command.args([TOOL, "check", "cuda", "--json", "--ranks", "2", "--require-native", "-*/and,-*/or,-*/xor"]), 0);
}

#[test]
fn a_forced_fallback_or_a_declined_collective_is_not_native() {
    let patterns = "batch_norm_stats/f32/2d,all_reduce/f32/sum,all_reduce/f32/max";
    let mut command = opdock(&["check", &faulty("none"), "--json", "--case", patterns, "--require-native", "*"]);
    let report = run(command.env("OPDOCK_FORCE_FALLBACK", "batch_norm_*"), 1).json();
    assert_eq!(case(&report, "all_reduce/f32/sum")["result"], "native");
    assert_eq!(case(&report, "all_reduce/f32/max")["message"], "all_reduce: the transport declined");
    assert_eq!(case(&report, "batch_norm_stats/f32/2d")["message"], "batch_norm_stats: fallback is forced");
    assert!(cases(&report, "failed").iter().all(|case| case["requirement"]["id"] == "R34"));
}

#[test]
fn the_printed_command_repeats_the_failure() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = folder.path().join("it's my $ADAPTER.so");
    std::fs::copy(faulty("adds_eps_after_the_root"), &adapter).unwrap();
    let patterns = "batch_norm_stats/f32/?d";
    let first = run(&mut opdock(&["check", adapter.to_str().unwrap(), "--seed", "5", "--case", patterns]), 1).stdout;
    let failure = first.split("\n\n").filter(|block| block.starts_with("FAILED")).last().unwrap();
    let command = failure.split_once("Repeat: ").unwrap().1;
    let second = run(Command::new("sh").args(["-c", command]), 1).stdout;
    assert!(failure.contains("R15. ") && second.starts_with(failure), "{first}\n{second}");
    assert!(second.ends_with("1 native, 0 composite, 0 fallback, 0 skipped, 1 failed\n"), "{second}");
}

/// Each element's name and attributes, in order.
fn junit(arguments: &[&str]) -> Vec<(String, std::collections::HashMap<String, String>)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    run(opdock(arguments).arg("--junit").arg(file.path()), 1);
    let text = std::fs::read_to_string(file).unwrap();
    assert!(!text.contains('\x1b'));
    let (mut reader, mut elements) = (quick_xml::Reader::from_str(&text), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Start(element) | Event::Empty(element) => {
                let attributes = element.attributes().map(Result::unwrap);
                let attributes = attributes
                    .map(|it| (it.key.as_ref().into(), quick_xml::escape::unescape(&it.value).unwrap().into()));
                elements.push((element.name().as_ref().into(), attributes.collect()));
            }
            Event::Eof => return elements,
            _ => {}
        }
    }
}

#[test]
fn junit_has_failures_and_counts_fallback_as_skipped() {
    let patterns = "batch_norm_elemt/f32/no_options,batch_norm_elemt/f32/some_options,batch_norm_elemt/f16/2d";
    let elements = junit(&["check", &faulty("needs_a_weight"), "--case", patterns]);
    assert_eq!(["tests", "failures", "skipped"].map(|name| &elements[0].1[name]), ["4", "2", "1"]);
    let failure = &elements.iter().find(|element| element.0 == "failure").unwrap().1;
    assert!(failure["type"] == "R2" && failure["message"].contains("SIGSEGV"), "{failure:?}");
    assert_eq!(elements.last().unwrap().1["message"], "fallback: batch_norm_elemt: the kernel declined");

    let elements = junit(&["check", &faulty("finds_no_device")]);
    assert!(elements.last().unwrap().1["message"].ends_with("the driver is <not> \"installed\" \u{fffd}& so on"));
}

#[test]
fn a_path_takes_the_place_of_the_installed_adapter_of_its_name() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("next.so");
    std::fs::copy(Path::new(TOOL).with_file_name("libopdock_sim.so"), &copy).unwrap();
    run(opdock(&["check", "next.so", "--case", "copy/whole,barrier"]).current_dir(&folder), 0);
    let info = run(opdock(&["info", "next.so", "--json"]).current_dir(&folder), 0).json();
    assert_eq!(info["adapters"][0]["path"], copy.canonicalize().unwrap().to_str().unwrap());
}

#[test]
fn bad_input_is_named() {
    for (arguments, cause) in [
        (&["nowhere"][..], "nowhere"),
        (&["./missing.so"], "No such file"),
        (&["./Cargo.toml"], "ELF"),
        (&["cpu", "--case", "memory,batchnorm*"], "no case matches --case 'batchnorm*'"),
        (&["cpu", "--require-native", "relu"], "no case matches --require-native 'relu'"),
        (&["cpu", "--junit", "no/such/folder.xml"], "no/such/folder.xml"),
    ] {
        let ended = run(opdock(&["check"]).args(arguments), 1);
        assert!((ended.stdout + &ended.stderr).contains(cause), "{arguments:?}");
    }
}
