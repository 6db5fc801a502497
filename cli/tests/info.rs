//! `opdock info`.

mod support;

use serde_json::Value;
use support::{faulty, opdock, run};

fn named<'a>(list: &'a Value, name: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().filter(|item| item["name"] == name).collect()
}

#[test]
fn it_says_why_an_adapter_is_skipped_or_has_no_device() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libopdock_text.so"), "not a library").unwrap();
    let search_path = format!("{}:{}", folder.path().display(), faulty("finds_no_device"));
    let info = run(opdock(&["info", "--json"]).env("OPDOCK_ADAPTER_PATH", &search_path), 0).json();
    let [skipped, empty] = ["text", "faulty"].map(|name| named(&info["adapters"], name)[0]);
    assert!(skipped["loaded"] == false && skipped["note"].as_str().unwrap().contains("too short"), "{skipped}");
    assert!(empty["loaded"] == true && empty["note"].as_str().unwrap().contains("the driver is"), "{empty}");
    assert_eq!(named(&info["devices"], "sim:1")[0]["features"][1], "streams");

    let text = run(opdock(&["info"]).env("OPDOCK_ADAPTER_PATH", &search_path), 0).stdout;
    assert!(text.lines().any(|line| line.starts_with("text ") && line.contains("skipped")), "{text}");
    assert!(text.contains("\"installed\" \u{fffd}& so on\n"), "{text}");
}

#[test]
fn it_shows_which_primitives_a_device_has() {
    let shown = |variable, value| run(opdock(&["info", "sim"]).env(variable, value), 0).stdout;
    assert!(shown("OPDOCK_FORCE_FALLBACK", "").contains("  all five  "));
    assert!(shown("OPDOCK_FORCE_FALLBACK", "matmul").contains("  map, map_reduce, gather, scatter  "));
    for (setting, on_sim) in [("0", 0), ("off", 0), ("on", 5), ("", 5)] {
        let info = run(opdock(&["info", "--json"]).env("OPDOCK_SIM_PRIMITIVES", setting), 0).json();
        let count = |device| named(&info["devices"], device)[0]["primitives"].as_array().unwrap().len();
        assert_eq!(["cpu:0", "sim:0"].map(count), [5, on_sim]);
    }
    let refused = run(opdock(&["info", "sim"]).env("OPDOCK_SIM_PRIMITIVES", "false"), 2);
    assert!(refused.stderr.contains("OPDOCK_SIM_PRIMITIVES must be on or off"), "{}", refused.stderr);
}

#[test]
fn it_gives_each_operators_route_and_the_reason() {
    let mut command = opdock(&["info", "sim", "--json"]);
    command.env("OPDOCK_FORCE_FALLBACK", "batch_norm_elemt").env("OPDOCK_SIM_PRIMITIVES", "0");
    let info = run(&mut command, 0).json();
    for (op, expected) in [
        ("batch_norm_stats", ["native", "sim", "the device has a kernel for it"]),
        ("batch_norm_elemt", ["fallback", "cpu", "fallback is forced"]),
        ("batch_norm_merge_moments", ["fallback", "cpu", "the device has no kernel for it"]),
        ("sync_batch_norm_forward", ["composite", "opdock", "the device has no kernel for it"]),
    ] {
        let [found] = named(&info["operators"], op)[..] else { panic!("{info}") };
        assert_eq!(["route", "adapter", "reason"].map(|field| &found[field]), expected);
    }
    assert!(run(&mut opdock(&["info", "nowhere"]), 2).stderr.contains("nowhere"));
}
