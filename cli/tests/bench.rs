//! `opdock bench`. Nothing here depends on how long a call takes.

mod support;

use support::{case, faulty, opdock, run};

fn bench(arguments: &[&str]) -> std::process::Command {
    let mut command = opdock(&["bench", "--size", "1", "--time", "0.001"]);
    command.args(arguments);
    command
}

#[test]
#[ignore = "slow"]
fn every_case_runs_and_its_figures_agree() {
    let report = run(&mut bench(&["cpu", "--json", "--ranks", "3"]), 0).json();
    for case in report["cases"].as_array().unwrap() {
        let [seconds, bytes, share] = ["seconds", "bytes", "share_of_copy"].map(|field| case[field].as_f64().unwrap());
        let expected = bytes / seconds / report["copy_bytes_per_second"].as_f64().unwrap();
        assert!(seconds > 0.0 && (share - expected).abs() <= 1e-9 * expected, "{case}");
        assert_ne!(case["result"], "fallback", "{case}");
    }
    let product = case(&report, "matmul/f32/square");
    let operations = product["flops"].as_f64().unwrap() * product["seconds"].as_f64().unwrap();
    assert_eq!((operations.round(), &product["result"]), (2.0 * 128.0 * 128.0 * 128.0, &"native".into()));
    // The input, the output, and four values for each channel.
    assert_eq!(case(&report, "batch_norm_elemt/f32/contiguous")["bytes"], 4 * 256 * (2 * 28 * 28 + 4));
    assert_eq!(case(&report, "all_gather/f32/small")["bytes"], 4 * 341 * (1 + 3));
}

#[test]
fn the_table_shows_the_route() {
    let table = run(&mut bench(&["sim", "--case", "batch_norm_stats/*/contiguous,all_reduce/f32/small"]), 0).stdout;
    let routes: Vec<_> = table.lines().skip(3).map(|line| line.split_whitespace().nth_back(4).unwrap()).collect();
    assert_eq!(routes, ["native", "composite", "fallback"], "{table}");
}

#[test]
fn a_failing_call_is_reported_and_the_rest_go_on() {
    let patterns = "batch_norm_stats/f32/contiguous,send_receive/f32/small,barrier";
    let report = run(&mut bench(&[&faulty("none"), "--json", "--case", patterns]), 1).json();
    assert_eq!(case(&report, "batch_norm_stats/f32/contiguous")["result"], "native");
    assert!(case(&report, "send_receive/f32/small")["message"].as_str().unwrap().contains("no messages"));
    assert_eq!(case(&report, "barrier/ranks")["result"], "native");
    assert!(run(&mut bench(&["cpu", "--case", "relu"]), 2).stderr.contains("no case matches --case 'relu'"));
}

#[test]
fn ranks_that_cannot_connect_lose_no_other_figure() {
    let patterns = "batch_norm_stats/f32/contiguous,all_reduce";
    for (fault, cause) in [("fails_to_connect", "no link"), ("loads_in_one_process", "rank 1 could not open")] {
        let report = run(&mut bench(&[&faulty(fault), "--json", "--case", patterns]), 1).json();
        assert_eq!(case(&report, "batch_norm_stats/f32/contiguous")["result"], "native");
        assert!(case(&report, "all_reduce/f32/large")["message"].as_str().unwrap().contains(cause), "{report}");
    }
}
