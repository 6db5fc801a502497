//! `opdock check` catches each fault of `tests/faulty`, and blames exactly the requirements that it breaks.

mod support;

use std::collections::BTreeSet;
use support::{cases, faulty, opdock, run};

const RUNTIME: &str = "adapter,memory,copy,stream,event";
const STATS: &str = "batch_norm_stats/f32,batch_norm_stats/f16/contiguous";
const ELEMT: &str = "batch_norm_elemt/f32";
const GATHER: &str = "batch_norm_gather_stats_with_counts";
const APPLY: &str = "embedding_bags_apply/f32";
const TRANSPORT: &str = "all_reduce/f32,all_reduce/bf16,transport";

#[track_caller]
fn assert_caught(fault: &str, patterns: &str, requirements: &[&str]) {
    let huge = patterns.contains("huge").then_some("--huge");
    let report = run(opdock(&["check", &faulty(fault), "--json", "--case", patterns]).args(huge), 1).json();
    let failures = cases(&report, "failed");
    let cited: BTreeSet<_> = failures.iter().map(|case| case["requirement"]["id"].as_str().unwrap()).collect();
    let messages =
        failures.iter().map(|case| format!("{} {} {}\n", case["requirement"]["id"], case["name"], case["message"]));
    assert_eq!(cited, requirements.iter().copied().collect(), "\n{}", messages.collect::<String>());
}

macro_rules! faults {
    ($($fault:ident in $patterns:expr => $($requirement:ident)+;)*) => {
        $(
            #[test]
            fn $fault() {
                assert_caught(stringify!($fault), $patterns, &[$(stringify!($requirement)),+]);
            }
        )*
    };
}

faults! {
    finds_no_device in RUNTIME => R1;
    crashes_on_load in RUNTIME => R2;
    crashes_at_exit in RUNTIME => R2;
    needs_a_weight in ELEMT => R2;
    crashes_on_one_rank in TRANSPORT => R2;
    fails_on_five_dimensions in STATS => R4;
    has_a_context_on_one_thread in RUNTIME => R5;
    aligns_to_64_at_most in RUNTIME => R6;
    rounds_sizes_down in "memory/distinct" => R7;
    takes_sizes_as_32_bits in RUNTIME => R8;
    copies_whole_words in RUNTIME => R9;
    ignores_a_copy_offset in RUNTIME => R9;
    times_in_milliseconds in "event/elapsed" => R10;
    downloads_out_of_turn in "memory,copy,stream" => R11;
    reuses_freed_memory_at_once in "copy,stream,event" => R12;
    reports_events_done_early in RUNTIME => R13;
    records_on_the_default_stream in RUNTIME => R13 R14;
    never_waits_for_events in RUNTIME => R14;
    adds_eps_after_the_root in "batch_norm_stats/f32/contiguous,batch_norm_stats/f32/sliced" => R15;
    stores_whole_vectors in ELEMT => R16;
    drops_the_tail in ELEMT => R17;
    blends_with_the_old_output in ELEMT => R17;
    scales_the_input_in_place in ELEMT => R18;
    clears_and_then_declines in STATS => R19;
    ignores_strides in ELEMT => R20;
    ignores_the_byte_offset in "batch_norm_elemt/f32,-*/flipped" => R21;
    needs_16_byte_alignment in ELEMT => R22;
    writes_the_output_in_two_steps in ELEMT => R23;
    launches_on_the_default_stream in ELEMT => R24;
    divides_by_a_count_of_zero in STATS => R25;
    sums_squares in "*_stats/f32/contiguous,*_stats/f32/large_mean,*_stats/f32/constant" => R26;
    keeps_a_biased_running_variance in GATHER => R27;
    clamps_nan_away in STATS => R28;
    checks_rows_against_the_largest_table in APPLY => R29;
    reports_a_bad_row_after_updating in APPLY => R29;
    updates_a_shared_table_twice in APPLY => R30;
    resends_the_first_chunk in TRANSPORT => R31;
    reduces_before_the_stream in TRANSPORT => R24;
    accumulates_in_bf16 in TRANSPORT => R32;
    sums_from_its_own_rank in TRANSPORT => R32;
    caches_the_first_weights in "training" => R33;
    takes_offsets_as_32_bits in "copy/whole,copy/huge" => R35;
    finds_rows_with_32_bits in "embedding_bags_apply/f32/huge" => R35;
    counts_elements_in_32_bits in "batch_norm_stats/f32/contiguous,batch_norm_stats/f32/huge/contiguous" => R35;
}

#[test]
fn a_hang_fails_its_case_and_three_end_the_topic() {
    let patterns = "batch_norm_stats/f32/?d*,batch_norm_elemt/f32/2d";
    let report =
        run(&mut opdock(&["check", &faulty("hangs"), "--json", "--timeout", "5", "--case", patterns]), 1).json();
    assert_eq!(["native", "failed", "skipped"].map(|result| cases(&report, result).len()), [2, 3, 2], "{report}");
    assert!(cases(&report, "failed").iter().all(|case| case["requirement"]["id"] == "R3"));
}

#[test]
fn ranks_that_cannot_connect_are_started_once() {
    let patterns = "*reduce/f32/sum,barrier,batch_norm_elemt/f32/2d";
    let report = run(&mut opdock(&["check", &faulty("fails_to_connect"), "--json", "--case", patterns]), 1).json();
    assert_eq!(["native", "failed", "skipped"].map(|result| cases(&report, result).len()), [2, 1, 2], "{report}");
}

#[test]
fn declining_a_huge_call_is_no_fault_even_inside_a_composite() {
    let (adapter, patterns) = (faulty("declines_huge_tensors"), "*_stats/f32/huge/contiguous,*_moments/f32/huge/cont*");
    let report = run(&mut opdock(&["check", &adapter, "--json", "--huge", "--case", patterns]), 0).json();
    assert_eq!(cases(&report, "skipped").len(), 2, "{report}");
}

#[test]
fn with_no_fault_the_same_adapter_passes_the_same_cases() {
    let patterns =
        [RUNTIME, STATS, ELEMT, GATHER, APPLY, TRANSPORT, "training", "-*/huge", "embedding_bags_apply/f32/huge"]
            .join(",");
    let native = "batch_norm_stats/f32,batch_norm_elemt/f32/sliced,all_reduce/f32/sum,transport";
    run(
        &mut opdock(&["check", &faulty("none"), "--json", "--huge", "--case", &patterns, "--require-native", native]),
        0,
    );
}
