//! `opdock check` catches each fault of `tests/faulty`, and blames exactly the requirements that it breaks.

mod support;

use serde_json::Value;
use std::collections::BTreeSet;
use std::process::Command;
use support::{Chip, case, cases, faulty, faulty_with, opdock, run, tool};

const RUNTIME: &str = "adapter,memory,copy,stream,event";
const MEMORY: &str = "memory,-*leak";
const COPIES: &str = "copy,-*/millions";
const STATS: &str = "batch_norm_stats/f32,batch_norm_stats/f16/contiguous";
const ELEMT: &str = "batch_norm_elemt/f32";
const GATHER: &str = "batch_norm_gather_stats_with_counts";
const FUSED: &str = "fused_batch_norm_elemt/f32,-*/long_channels*";
const MASKED: &str = "fused_batch_norm_backward_reduce/f32,-*/long_channels*";
const APPLY: &str = "embedding_bags_apply/f32";
const TRANSPORT: &str = "all_reduce/f32,all_reduce/bf16,transport";

#[track_caller]
fn assert_caught(chip: Chip, fault: &str, patterns: &str, requirements: &[&str]) {
    let mut check = opdock(&["check", &faulty_with(chip, fault), "--json", "--case", patterns]);
    // So that a busy machine skips no large case.
    check.args(["--timeout", "300"]);
    if patterns.contains("huge") {
        check.arg("--huge");
    }
    assert_cites(&run(&mut check, 1).json(), requirements);
}

#[track_caller]
fn assert_cites(report: &Value, requirements: &[&str]) {
    let failures = cases(report, "failed");
    let cited: BTreeSet<_> = failures.iter().map(|case| case["requirement"]["id"].as_str().unwrap()).collect();
    let messages =
        failures.iter().map(|case| format!("{} {} {}\n", case["requirement"]["id"], case["name"], case["message"]));
    assert_eq!(cited, requirements.iter().copied().collect(), "\n{}", messages.collect::<String>());
}

macro_rules! faults {
    ($chip:expr; $($fault:ident in $patterns:expr => $($requirement:ident)+;)*) => {
        $(
            #[test]
            #[ignore = "slow, with all the other faults"]
            fn $fault() {
                assert_caught($chip, stringify!($fault), $patterns, &[$(stringify!($requirement)),+]);
            }
        )*
    };
}

faults! {
    Chip::Lazy;
    finds_no_device in RUNTIME => R1;
    crashes_on_load in RUNTIME => R2;
    crashes_at_exit in "adapter" => R2;
    needs_a_weight in ELEMT => R2;
    crashes_on_one_rank in TRANSPORT => R2;
    fails_on_five_dimensions in STATS => R4;
    has_a_context_on_one_thread in MEMORY => R5;
    aligns_to_64_at_most in MEMORY => R6;
    rounds_sizes_down in "memory/distinct" => R7;
    takes_sizes_as_32_bits in MEMORY => R8;
    copies_whole_words in COPIES => R9;
    ignores_a_copy_offset in COPIES => R9;
    times_in_milliseconds in "event/elapsed" => R10;
    downloads_out_of_turn in "copy/to_host,stream" => R11;
    reuses_freed_memory_at_once in "stream,event" => R12;
    reports_events_done_early in "stream,event" => R13;
    records_on_the_default_stream in "stream,event" => R13 R14;
    never_waits_for_events in "stream,event" => R14;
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
    multiplies_counts_in_32_bits in GATHER => R35;

    // Threads, and the current device of each.
    shares_kernel_arguments_between_threads in "batch_norm_elemt/threads" => R5;
    shares_a_bounce_buffer_between_threads in COPIES => R5;
    sets_no_context_in_free in MEMORY => R5;
    sets_no_context_in_kernels in "batch_norm_elemt/threads" => R5;
    has_a_default_stream_for_each_thread in MEMORY => R5;
    builds_its_program_for_one_device in "*/other_devices" => R36;
    launches_on_the_current_device in "*/other_devices" => R36;
    creates_streams_on_the_current_device in MEMORY => R36;
    ignores_a_peers_offset in COPIES => R54;
    copies_on_the_peers_stream in COPIES => R54;

    // Memory that does not come back, or comes back too soon.
    frees_pinned_memory_at_once in "stream" => R12;
    leaks_without_figures in "memory/leak" => R37;
    leaks_with_constant_figures in "memory/leak" => R37;
    leaks_where_the_host_cannot_see in "memory/leak" => R37;
    leaks_what_a_stream_frees in "memory/leak" => R37;
    leaks_pinned_memory in "memory/pinned_leak" => R37;

    // Limits of a launch.
    caps_the_grid_at_65535_blocks in "batch_norm_elemt/millions/contiguous" => R38;
    puts_the_batch_in_grid_y in "batch_norm_stats/many_rows" => R38;
    has_a_block_for_each_row in "embedding_bags_apply/millions" => R38;
    has_a_thread_for_each_column in "embedding_bags_apply/wide_rows" => R38;
    has_room_for_128_tables in "embedding_bags_apply/many_tables" => R38;
    reduces_16_mib_at_most in "all_reduce/millions" => R38;
    copies_with_a_capped_grid in "copy/millions" => R9;

    // Fast paths.
    loads_vectors_from_rows_of_any_pitch in ELEMT => R20;
    has_a_fast_path_that_ignores_a_stride in ELEMT => R20;
    tests_only_the_inputs_alignment in ELEMT => R22;
    loads_whole_blocks in ELEMT => R43;
    reads_rows_as_32_bits in APPLY => R29;

    // State that outlives a call.
    keeps_arguments_in_a_ring in "batch_norm_elemt/back_to_back" => R24;
    shares_a_workspace_between_streams in "batch_norm_elemt/back_to_back,batch_norm_elemt/two_streams" => R39;
    caches_a_plan_without_its_eps in "batch_norm_stats/f32,batch_norm_stats/other_scalars" => R40;
    blames_a_launch_for_a_failed_allocation in "batch_norm_elemt/after_out_of_memory" => R8;
    clears_the_error_flag_at_each_launch in "embedding_bags_apply/error_then_valid_call" => R42;

    // Fused batch norm.
    adds_the_residual_after_relu in "fused_batch_norm_elemt/f32/contiguous" => R15;
    passes_the_gradient_at_zero in FUSED => R15;
    drops_nan_in_relu in FUSED => R28;
    counts_bits_from_the_top in "fused_batch_norm_elemt/f32/contiguous" => R15;
    leaves_unused_bits_set in "fused_batch_norm_elemt/f32/contiguous" => R15;
    assumes_a_dense_mask in "fused_batch_norm_backward_reduce/f32/one_sliced" => R20;
    multiplies_by_the_mask in MASKED => R15;

    // Scratch memory.
    assumes_zeroed_scratch in "batch_norm_stats/f32/contiguous" => R41;
    rounds_its_scratch_down in "batch_norm_stats/f32/contiguous" => R41;
    frees_its_scratch_before_the_launch in "batch_norm_stats/f32/contiguous" => R41;
    keeps_its_scratch in "batch_norm_stats/f32/contiguous" => R41;

    // The order of streams.
    lets_one_stream_wait_for_an_event in "stream,event" => R14;
    never_makes_the_default_stream_wait in "stream,event" => R14;
    reorders_calls_on_two_streams in "all_reduce/f32/queued,transport" => R24;
    drops_queued_work_on_disconnect in "all_reduce/f32/queued,transport" => R24;
}

/// These kernels are written from the header alone. The whole layer runs them beside the other routes.
#[test]
#[ignore = "slow, with all the faults"]
fn plain_fused_kernels_pass() {
    let native = format!("{FUSED},{MASKED},-*dtypes");
    let patterns = format!("{native},fused_*/f32/ranks/contiguous");
    run(&mut opdock(&["check", &faulty("none"), "--case", &patterns, "--require-native", &native]), 0);
}

/// The faults of order again, on a device where each is a race.
mod racing {
    use super::*;

    faults! {
        Chip::Threaded;
        downloads_out_of_turn in "stream" => R11;
        reuses_freed_memory_at_once in "stream/free_order" => R12;
        frees_pinned_memory_at_once in "stream" => R12;
        reports_events_done_early in "event" => R13;
        never_waits_for_events in "event" => R14;
        launches_on_the_default_stream in "batch_norm_elemt/f32/queued" => R24;
        keeps_arguments_in_a_ring in "batch_norm_elemt/back_to_back" => R24;
        ignores_the_stream_after_a_handshake in "all_reduce/f32/queued" => R24;
        reorders_calls_on_two_streams in "transport/order_across_streams" => R24;
        drops_queued_work_on_disconnect in "transport/disconnect_with_work" => R24;
    }

    #[test]
    fn with_no_fault_it_passes() {
        let patterns = "stream,event,transport,training,all_reduce/f32/queued,batch_norm_elemt,-*/millions";
        run(&mut opdock(&["check", &faulty_with(Chip::Threaded, "none"), "--json", "--case", patterns]), 0);
    }
}

/// The mistakes that young backends make in the five primitives.
mod primitives {
    use super::*;

    faults! {
        Chip::WithPrimitives;
        floors_the_remainder in "map/i32/arithmetic" => R44;
        divides_integers_as_floats in "map/i32/arithmetic" => R44;
        compares_i64_as_f64 in "map/i64/comparisons" => R44;
        shifts_by_the_whole_count in "map/i32/bits" => R44;
        swaps_the_words_of_philox in "map/i64/bits" => R44;
        loses_nan_in_maximum in "map/f32/comparisons" => R44;
        negates_by_subtracting in "map/f32/arithmetic" => R44;
        rounds_ties_up in "map/f32/whole_numbers" => R44;
        subtracts_1_from_exp in "map/f32/exponentials" => R44;
        overflows_in_tanh in "map/f32/exponentials" => R44;
        takes_pow_by_way_of_log in "map/f32/exponentials" => R44;
        reduces_angles_in_f32 in "map/f32/trigonometry" => R44;
        wraps_instead_of_saturating in "map/f32/casts" => R44;
        does_not_round_a_cast_to_f16 in "map/f32/casts" => R44;
        truncates_to_bf16 in "map/bf16/load_and_store" => R44;
        fuses_a_multiplication in "map/f32/unfused" => R45;
        counts_in_32_bits in "map/counters" => R46;
        takes_a_stride_of_0_for_1 in "map/broadcast" => R20;
        launches_once_for_each_output in "map/f32/contiguous" => R23;
        loads_just_before_a_store in "map/f32/contiguous,map/swap" => R23;
        builds_scalars_into_its_code in "map/other_scalars" => R40;

        adds_bools_as_bytes in "map_reduce/bool/sum" => R15;
        reduces_whole_blocks_only in "map_reduce/lengths" => R15;
        keeps_one_running_sum in "map_reduce/f32/sum,map_reduce/f32/long_sums" => R47;
        starts_a_maximum_at_0 in "map_reduce/f32/max" => R48;
        reduces_with_fmax in "map_reduce/f32/max" => R48;
        finds_the_last_of_equals in "map_reduce/f32/positions" => R48;
        sums_in_order_of_arrival in "map_reduce/repeatable" => R49;

        multiplies_in_tf32 in "matmul/f32/transposes" => R15;
        skips_zeros_in_a_product in "matmul/f32/special_values" => R15;
        scales_the_bias_by_alpha in "matmul/f32/contiguous" => R15;
        drops_the_last_tile_of_the_depth in "matmul/f32/sizes" => R15;
        steps_through_a_shared_batch in "matmul/batches" => R15;
        scales_the_old_output_by_0 in "matmul/f32/beta_zero" => R17;
        takes_b_for_row_major in "matmul/f32/transposes" => R20;
        accumulates_in_the_output in "matmul/f32/sizes,matmul/*16/wide_accumulation" => R47;
        truncates_a_product in "matmul/bf16/rounding" => R47;

        takes_rows_for_dense in "gather/f32,scatter/f32" => R20;
        keeps_quiet_about_a_bad_index in "*/out_of_range" => R50;
        reports_an_index_that_it_should_skip in "gather/skipped,scatter/skipped" => R50;
        always_counts_from_the_end in "*/out_of_range" => R50;
        admits_an_index_equal_to_the_size in "gather/skipped,scatter/skipped" => R50;
        reads_the_low_half_of_an_index in "*/out_of_range" => R50;
        lets_the_first_write_win in "scatter/f32" => R51;
        adds_with_atomics in "scatter/f32" => R51;
        takes_any_order_for_distinct_places in "scatter/f32" => R15;
    }

    #[test]
    fn a_field_that_is_too_narrow_is_found_in_each() {
        for (fault, pattern, requirement) in [
            ("keeps_24_bits_of_an_offset", "*/far_offset", "R21"),
            ("keeps_24_bits_of_a_stride", "*/long_strides", "R20"),
        ] {
            let adapter = faulty_with(Chip::WithPrimitives, fault);
            let report = run(&mut opdock(&["check", &adapter, "--json", "--case", pattern]), 1).json();
            assert_cites(&report, &[requirement]);
            assert_eq!(cases(&report, "failed").len(), 5, "{report}");
        }
    }

    #[test]
    fn a_missing_basic_instruction_is_named() {
        let adapter = faulty_with(Chip::WithPrimitives, "has_no_cosine");
        assert!(run(&mut opdock(&["info", &adapter]), 0).stdout.contains("lacks the basic instructions cos\n"));
        let report = run(&mut opdock(&["check", &adapter, "--case", "map/f32/trigonometry"]), 0).stdout;
        assert!(report.contains("it lacks the instructions cos\n"), "{report}");
    }

    #[test]
    fn random_programs_find_a_wrong_instruction() {
        let adapter = faulty_with(Chip::WithPrimitives, "floors_the_remainder");
        let mut reports = (0..20).map(|seed| {
            let mut check = opdock(&["check", &adapter, "--case", "map/random_programs", "--seed", &seed.to_string()]);
            String::from_utf8(check.output().unwrap().stdout).unwrap()
        });
        assert!(reports.any(|report| report.contains("R44. ") && report.contains("remainder.i32")));
    }

    #[test]
    #[ignore = "slow"]
    fn with_no_fault_it_passes_and_declining_f64_is_none() {
        let patterns = "map/f32,map/i*,map/*/load_and_store,map/f64/arithmetic,map_reduce/f32,matmul/f32,scatter/f32";
        let adapter = faulty_with(Chip::WithPrimitives, "has_no_f64");
        let report = run(&mut opdock(&["check", &adapter, "--json", "--case", patterns]), 0).json();
        let [declined] = cases(&report, "fallback")[..] else { panic!("{report}") };
        let reason = "map: the device has a kernel, which declined: the chip has no f64";
        assert_eq!([&declined["name"], &declined["message"]], ["map/f64/arithmetic", reason]);
    }
}

#[test]
fn a_stream_whose_handle_is_null_is_pointed_out() {
    let report = run(&mut opdock(&["check", &faulty("counts_streams_from_0"), "--case", "stream/handle"]), 0).stdout;
    assert!(report.contains("stream_create gave NULL"), "{report}");
}

#[test]
fn a_missing_lock_is_found_on_one_core() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..rustix::thread::CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap();
    for (fault, case) in [
        ("shares_kernel_arguments_between_threads", "batch_norm_elemt/threads"),
        ("shares_a_bounce_buffer_between_threads", "copy/threads"),
    ] {
        let mut check = Command::new("taskset");
        check.args(["-c", &core.to_string(), tool(), "check", &faulty(fault), "--json", "--case", case]);
        assert_cites(&run(&mut check, 1).json(), &["R5"]);
    }
}

#[test]
#[ignore = "slow"]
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
#[ignore = "slow"]
fn declining_a_huge_call_is_no_fault_even_inside_a_composite() {
    let (adapter, patterns) = (faulty("declines_huge_tensors"), "*_stats/f32/huge/contiguous,*_moments/f32/huge/cont*");
    let report = run(&mut opdock(&["check", &adapter, "--json", "--huge", "--case", patterns]), 0).json();
    assert_eq!(cases(&report, "skipped").len(), 2, "{report}");
}

#[test]
#[ignore = "slow"]
fn with_no_fault_the_same_adapter_passes_the_same_cases() {
    let kernels = "batch_norm_stats,batch_norm_elemt,batch_norm_gather_stats_with_counts,embedding_bags_apply";
    let few_huge = "-*/huge,-*/millions/channels_last,embedding_bags_apply/f32/huge";
    let patterns = [RUNTIME, kernels, TRANSPORT, "all_reduce/millions,training", few_huge].join(",");
    let native = "batch_norm_stats/f32,batch_norm_elemt/f32/sliced,all_reduce/f32/sum,transport,*_elemt/threads";
    let mut check = opdock(&["check", &faulty("has_two_devices"), "--json", "--huge", "--case", &patterns]);
    let report = run(check.args(["--require-native", native]), 0).json();
    assert_eq!(case(&report, "batch_norm_elemt/other_devices")["result"], "native");
    assert_eq!(case(&report, "copy/from_peer")["result"], "native");
}
