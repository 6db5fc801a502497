//! `opdock check` passes our own adapters, and its reports say what happened.

mod support;

use quick_xml::events::Event;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use support::{case, cases, faulty, opdock, root, run, tool};

/// Leaves out the cases that take most of a run's time.
const QUICK: &str = "--case=-*/millions";

/// Leaves out the operators that came with the primitives, for a device that would only run them on the host.
const WITHOUT_PRIMITIVES: &str = "-map*,-matmul,-gather,-scatter,-convolution*,-*_pool*,-softmax*,-layer_norm*,\
    -rms_norm*,-group_norm*,-attention*,-scan,-sort,-fused_batch_norm_*";

#[test]
fn cpu_passes_with_nothing_on_another_route() {
    // Each race takes a fixed time. Attention's stands for the other layers, which are made of the same kernels.
    let races = "--case=-convolution*/threads,-*_pool*/threads,-softmax*/threads,-layer_norm*/threads,\
        -rms_norm*/threads,-group_norm*/threads";
    let report = run(opdock(&["check", "cpu", "--json", "--require-native", "*"]).args([QUICK, races]), 0).json();
    let listed = run(&mut opdock(&["check", "--list", QUICK, races]), 0).stdout;
    assert_eq!(report["cases"].as_array().unwrap().len(), listed.lines().count());
    assert_eq!(case(&report, "transport/detects_mismatch")["result"], "native");
}

#[test]
#[ignore = "slow"]
fn sim_passes_with_only_its_collectives_on_the_host() {
    let report = run(&mut opdock(&["check", "sim", "--json", "--seed", "7", "--timeout", "300"]), 0).json();
    for case in cases(&report, "fallback") {
        assert!(case["message"].as_str().unwrap().ends_with("the device has no transport"), "{case}");
    }
    for (name, result) in [
        ("map/random_programs", "native"),
        ("scatter/millions", "native"),
        ("batch_norm_stats/f16/sliced", "composite"),
        ("attention/f32/queued", "composite"),
        ("attention/f16/sliced", "skipped"),
    ] {
        assert_eq!(case(&report, name)["result"], result, "{name}");
    }
}

#[test]
#[ignore = "slow"]
fn the_cases_of_a_composite_run_when_they_are_named() {
    let report = run(&mut opdock(&["check", "sim", "--json", "--case", "*/f16/sliced"]), 0).json();
    assert_eq!(case(&report, "attention/f16/sliced")["result"], "composite");
}

#[test]
#[ignore = "slow"]
fn without_the_primitives_each_route_is_told_apart() {
    let patterns = "event,batch_norm_*,embedding_bags_apply,all_reduce/f32,transport,-*/millions";
    let mut check = opdock(&["check", "sim:1", "--json", "--case", patterns]);
    let report = run(check.env("OPDOCK_SIM_PRIMITIVES", "0"), 0).json();
    assert_eq!(report["device"]["name"], "sim:1");
    let declined = "batch_norm_stats: the device has a kernel, which declined: sim computes only in f32";
    for (name, result, message) in [
        ("event/wait", "native", None),
        ("batch_norm_stats/f32/sliced", "native", None),
        ("batch_norm_elemt/threads", "native", None),
        ("batch_norm_elemt/other_devices", "native", None),
        ("batch_norm_moments/f32/sliced", "composite", None),
        ("embedding_bags_apply/threads", "fallback", Some("embedding_bags_apply: the device has no kernel for it")),
        ("batch_norm_stats/f16/sliced", "fallback", Some(declined)),
        ("batch_norm_moments/f16/sliced", "fallback", Some(declined)),
        ("embedding_bags_apply/f32/sliced", "fallback", Some("embedding_bags_apply: the device has no kernel for it")),
        ("all_reduce/f32/sum", "fallback", Some("all_reduce: the device has no transport")),
        ("transport/times_out", "skipped", Some("the device has no transport")),
    ] {
        let case = case(&report, name);
        assert_eq!((case["result"].as_str(), case["message"].as_str()), (Some(result), message), "{name}");
    }
}

#[test]
#[ignore = "slow"]
fn cpu_and_sim_pass_with_millions_of_elements() {
    for device in ["cpu", "sim"] {
        let mut check = opdock(&["check", device, "--json", "--timeout", "300", "--case", "*/millions"]);
        // Its interpreter would take long over composites of this size.
        let report = run(check.env("OPDOCK_SIM_PRIMITIVES", "0"), 0).json();
        assert_eq!(case(&report, "batch_norm_elemt/millions/contiguous")["result"], "native");
        assert!(cases(&report, "skipped").is_empty(), "{report}");
    }
}

#[test]
fn a_size_that_would_pass_for_a_hang_is_skipped() {
    let name = "batch_norm_elemt/millions/contiguous";
    let report = run(&mut opdock(&["check", &faulty("is_an_emulator"), "--json", "--case", name]), 0).json();
    assert!(case(&report, name)["message"].as_str().unwrap().contains("needs a --timeout of"), "{report}");
}

#[test]
fn a_small_device_that_pools_its_memory_has_no_leak() {
    let patterns = "memory,copy,stream/order,batch_norm_elemt/millions";
    let report = run(&mut opdock(&["check", &faulty("has_a_small_pool"), "--json", "--case", patterns]), 0).json();
    assert_eq!(case(&report, "memory/leak")["result"], "native");
    assert_eq!(case(&report, "batch_norm_elemt/millions/contiguous")["result"], "skipped");
}

#[test]
#[ignore = "slow"]
fn three_functions_on_handles_pass_by_fallback() {
    let report = run(&mut opdock(&["check", &faulty("has_three_functions"), "--json", "--ranks", "2"]), 0).json();
    for case in cases(&report, "native") {
        let name = case["name"].as_str().unwrap();
        assert!(["adapter/", "memory/", "copy/"].iter().any(|topic| name.starts_with(topic)), "{name}");
    }
    assert_eq!(case(&report, "training/ranks")["result"], "fallback");
}

#[test]
#[ignore = "needs NVIDIA's headers"]
fn cuda_passes_on_its_stand_in_driver() {
    let (build, messages) = (Path::new(tool()).parent().unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::new(root().join("tests/cuda/stand_in/run"));
    command.env("OPDOCK_BUILD", build).env("LD_LIBRARY_PATH", build.join("cuda-stand-in/nccl"));
    command.env("STAND_IN_NCCL_FOLDER", messages.path());
    command.args([tool(), "check", "cuda", "--json", "--ranks", "2"]);
    command.args(["--require-native", "batch_norm_*,sync_batch_norm_*,embedding_*,training"]);
    // NCCL has no bitwise reductions, so those are staged through the host.
    let collectives = "all_*,barrier,broadcast,reduce,reduce_scatter,send_receive,transport,-*/and,-*/or,-*/xor";
    command.args(["--require-native", collectives]);
    // The stand-in runs a kernel one thread at a time, so millions of them would take minutes.
    run(command.args([QUICK, "--case", WITHOUT_PRIMITIVES]), 0);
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
fn the_printed_command_repeats_the_failure_whatever_the_path() {
    let (folder, adapter) = (tempfile::tempdir().unwrap(), faulty("adds_eps_after_the_root"));
    let pieces = ["-", " ", "'", "\"", "\\", "$HOME", "`x`", "\n", "*", "~", "#", "!", ";", "&", "<", "]]>", "é", ":"];
    let mut random = fastrand::Rng::with_seed(1);
    for start in pieces {
        let rest: String = (0..6).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let path = format!("{start}{rest}.so");
        std::fs::copy(&adapter, folder.path().join(&path)).unwrap();
        let mut check = opdock(&["check", "--seed", "5", "--case", "batch_norm_stats/f32/2d", "--junit", "out.xml"]);
        let first = run(check.args(["--", &path]).current_dir(&folder), 1).stdout;
        let failure = first.split_once("\n\nTOPIC").unwrap().0;
        let command = failure.split_once("Repeat: ").unwrap().1;
        let second = run(Command::new("sh").args(["-c", command]).current_dir(&folder), 1).stdout;
        assert!(failure.contains("R15. ") && second.starts_with(failure), "{first}\n{second}");
        // Python's parser refuses what is not well formed.
        let read = "import xml.etree.ElementTree as x; print(end=x.parse('out.xml').find('.//failure').text)";
        let text = run(Command::new("python3").args(["-Xutf8", "-c", read]).current_dir(&folder), 0).stdout;
        assert!(text.ends_with(command), "{text}");
    }
}

#[test]
fn every_subcommand_takes_a_path_that_is_not_utf8() {
    let top = tempfile::tempdir().unwrap();
    let folder = top.path().join(OsStr::from_bytes(b"caf\xe9"));
    let path = |name: &[u8]| folder.join(OsStr::from_bytes(name));
    let (adapter, junit, tool) = (path(b"\xff.so"), path(b"\xfe.xml"), path(b"\xfd"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::copy(faulty("adds_eps_after_the_root"), &adapter).unwrap();
    std::os::unix::fs::symlink(support::tool(), &tool).unwrap();
    let opdock = |arguments: &[&str]| {
        let mut command = Command::new(&tool);
        command.args(arguments).current_dir(&folder);
        command
    };

    let mut check = opdock(&["check", "--json", "--case", "batch_norm_stats/f32/2d,barrier", "--junit"]);
    let report = run(check.arg(&junit).arg(&adapter).env("OPDOCK_CAPTURE", "batch_norm_stats"), 1).json();
    assert_eq!(case(&report, "barrier/late_rank")["requirement"], serde_json::Value::Null);
    assert!(std::fs::read_to_string(&junit).unwrap().contains("R15"));
    let repeat = case(&report, "batch_norm_stats/f32/2d")["command"].as_str().unwrap();
    assert!(run(Command::new("sh").args(["-c", repeat]), 1).stdout.contains("R15. "));

    assert_eq!(run(opdock(&["info", "--json"]).arg(&adapter), 0).json()["devices"][0]["name"], "faulty:0");
    run(opdock(&["bench", "--size", "1", "--time", "0.001", "--case", "barrier"]).arg(&adapter), 0);
    let mut files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let capture = files.find(|file| file.extension().is_some_and(|it| it == "safetensors")).unwrap();
    assert!(run(opdock(&["replay", "--device"]).arg(&adapter).arg(capture), 1).stdout.contains("differs"));
    run(opdock(&["run", "-n", "1"]).arg(&tool).arg("info").arg(&adapter), 0);
    run(&mut opdock(&["new", "acme"]), 0);

    std::fs::copy(faulty("is_a_broken_sim"), &adapter).unwrap();
    assert!(run(opdock(&["check"]).arg(&adapter), 1).stdout.contains("the firmware is too old"));
}

#[test]
#[ignore = "slow"]
fn huge_tensors_pass_on_the_cpu() {
    // These write little, so the host never backs most of their memory.
    let patterns = "embedding_bags_*/f16/huge,batch_norm_stats/bf16/huge/contiguous";
    let report =
        run(&mut opdock(&["check", "cpu", "--json", "--huge", "--timeout", "600", "--case", patterns]), 0).json();
    assert_eq!(cases(&report, "native").len(), report["cases"].as_array().unwrap().len(), "{report}");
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
    let declined = "fallback: batch_norm_elemt: the device has a kernel, which declined: only f32";
    assert_eq!(elements.last().unwrap().1["message"], declined);

    let elements = junit(&["check", &faulty("finds_no_device")]);
    assert!(elements.last().unwrap().1["message"].ends_with("the driver is <not> \"installed\" \u{fffd}& so on"));
}

#[test]
fn a_path_takes_the_place_of_the_installed_adapter_of_its_name() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("next.so");
    std::fs::copy(Path::new(tool()).with_file_name("libopdock_sim.so"), &copy).unwrap();
    run(opdock(&["check", "next.so", "--case", "copy/whole,barrier"]).current_dir(&folder), 0);
    let info = run(opdock(&["info", "next.so", "--json"]).current_dir(&folder), 0).json();
    assert_eq!(info["adapters"][0]["path"], copy.canonicalize().unwrap().to_str().unwrap());

    // Its own fault is reported, and not that the installed one has taken the name since.
    let broken = run(&mut opdock(&["check", &faulty("is_a_broken_sim")]), 1).stdout;
    assert!(broken.contains("the firmware is too old"), "{broken}");
}

#[test]
fn bad_input_is_named() {
    for (arguments, code, cause) in [
        (&["nowhere"][..], 1, "nowhere"),
        (&["./missing.so"], 1, "No such file"),
        (&["./Cargo.toml"], 1, "ELF"),
        (&["cpu", "--case", "memory,batchnorm*"], 2, "no case matches --case 'batchnorm*'"),
        (&["cpu", "--case", "memory", "--case", "-memory"], 2, "--case excludes every case"),
        (&["cpu", "--case", ""], 2, "no case matches --case ''"),
        (&["cpu", "--require-native", "relu"], 2, "no case matches --require-native 'relu'"),
        (&["cpu", "--timeout", "nan"], 2, "more than 0"),
        (&["cpu", "--junit", "no/such/folder.xml"], 2, "cannot write no/such/folder.xml"),
        (&["cpu", "--case", "adapter", "--junit", "/dev/full"], 2, "cpu:0 passed"),
    ] {
        let ended = run(opdock(&["check"]).args(arguments), code);
        assert!((ended.stdout + &ended.stderr).contains(cause), "{arguments:?}");
    }
}
