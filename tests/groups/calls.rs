//! Calls on each kind of route, their failures, and groups made from groups.

use crate::job::*;
use crate::support;

#[test]
fn one_rank_needs_no_transport() {
    assert_eq!(Job::new("a", "values part=9").run(), reports("a", "none"));
    assert_eq!(Job::new("a", "values part=9 device=sim").run(), reports("a", "none and staging"));
}

#[test]
fn a_device_with_no_transport_is_staged() {
    assert_eq!(Job::new("aaa", "values device=sim").run(), reports("aaa", "shm and staging"));
}

#[test]
fn a_device_transport_runs_what_it_can_and_the_rest_is_staged() {
    let job = Job::new("aa", "values part=9 device=sim device_transport=1 basic=1");
    assert_eq!(job.run(), reports("aa", "shm and relay"));
}

#[test]
fn strided_tensors_work_on_every_route() {
    assert_eq!(Job::new("aaa", "strided").run(), reports("aaa", "shm"));
    assert_eq!(Job::new("aa", "strided device=sim").run(), reports("aa", "shm and staging"));
    assert_eq!(Job::new("aa", "strided device=sim device_transport=1").run(), reports("aa", "shm and relay"));
}

#[test]
fn strided_tensors_need_neither_map_nor_fallback() {
    let on_host = Job::new("aa", "strided device=sim").with("OPDOCK_FORCE_FALLBACK=map OPDOCK_LOG=off");
    assert_eq!(on_host.run(), reports("aa", "shm and staging"));
    let by_copies = Job::new("aa", "strided device=sim").with("OPDOCK_FORCE_FALLBACK=map OPDOCK_FORBID_FALLBACK=1");
    assert_eq!(by_copies.run(), reports("aa", "shm and staging"));
}

#[test]
fn an_adapters_collective_kernel_gets_only_contiguous_tensors() {
    assert_eq!(Job::new("a", "dense_kernel device=sim").run(), reports("a", "none and staging"));
}

#[test]
fn a_new_timeout_reaches_every_transport() {
    let routes =
        [("aa", 0, ""), ("aab", 0, "engine=1"), ("aab", 2, "engine=1"), ("aa", 0, "device=sim device_transport=1")];
    for (hosts, hasty, extra) in routes {
        let lines = Job::new(hosts, &format!("timeout victim=1 hasty={hasty} {extra}")).run();
        assert_all_say(&lines[hasty..=hasty], &["timed out after 0.25 s"]);
    }
}

#[test]
fn a_transport_that_cannot_change_its_timeout_leaves_all_as_they_were() {
    let lines = Job::new("aab", "timeout victim=1 engine=1 basic=1").run();
    assert_all_say(&lines, &["OPDOCK_UNSUPPORTED", "transport relay: its timeout cannot be changed"]);
}

#[test]
fn all_ranks_are_staged_if_one_declines_its_device_transport() {
    let job = Job::new("aaa", "join device=sim device_transport=1 declines=1").with("OPDOCK_LOG=off");
    assert_eq!(job.run(), reports("aaa", "shm and staging"));
}

#[test]
fn a_transport_that_fails_to_connect_fails_every_rank() {
    assert_all_say(&Job::new("aaa", "join device=sim device_transport=1 breaks=1").run(), &["the relay is broken"]);
    assert_all_say(&Job::new("abb", "join engine=1 breaks=2").run(), &["the relay is broken"]);
}

#[test]
fn an_engine_that_declines_among_the_leaders_fails_every_rank() {
    assert_all_say(&Job::new("aab", "join engine=1 declines_size=2").with_store().run(), &["the relay declines"]);
}

#[test]
fn a_device_can_be_chosen_by_local_rank() {
    assert_eq!(Job::new("aaa", "attach device_transport=1").run(), reports("aaa", "shm and relay"));
}

#[test]
fn hosts_with_uneven_and_interleaved_ranks() {
    assert_eq!(Job::new("abbcb", "values part=20001 engine=1").with_store().run(), reports("abbcb", "shm+relay"));
    assert_eq!(Job::new("ab", "values part=9 engine=1").run(), reports("ab", "relay"));
}

#[test]
fn a_device_is_staged_across_hosts_under_the_checking_round() {
    let job = Job::new("aab", "values part=9 engine=1 device=sim").with("OPDOCK_CHECK_COLLECTIVES=1");
    assert_eq!(job.run(), reports("aab", "shm+relay and staging"));
}

#[test]
fn a_device_transport_alone_can_connect_hosts() {
    let job = Job::new("aab", "values part=9 device=sim device_transport=1").with_store();
    assert_eq!(job.run(), reports("aab", "relay and relay"));
}

#[test]
fn several_hosts_with_no_engine_say_what_to_do() {
    let advice = ["OPDOCK_UNSUPPORTED", "mpi adapter", "a store and an engine"];
    let lines = Job::new("aab", "join").with_store().run();
    assert_all_say(&lines, &advice);
    assert_all_say(&lines, &["on 2 hosts (ranks 0 and 2 differ"]);
    for (variables, named) in [
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=3", "LOCAL_WORLD_SIZE=3 and WORLD_SIZE=4"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NUM_NODES=2"),
        ("RANK=1 WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NUM_NODES=2"),
        ("PMI_RANK=1 PMI_SIZE=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NUM_NODES=2"),
    ] {
        assert_all_say(&[start_rank(variables, "join").finish()], &[named, advice[0], advice[1]]);
    }
}

#[test]
fn a_refused_call_is_an_error_on_every_rank() {
    for (hosts, extra) in [("aaa", ""), ("aaa", "device=sim"), ("aabb", "engine=1")] {
        let mut lines = Job::new(hosts, &format!("fault how=refused victim=1 {extra}")).run();
        assert_all_say(&[lines.remove(1)], &["OPDOCK_INVALID_ARGUMENT: all_reduce: argument 'reduction': 99"]);
        assert_all_say(&lines, &["OPDOCK_PEER_FAILED", "'reduction': 99"]);
    }
    assert_all_say(&Job::new("aa", "fault how=split victim=0").run(), &["split: out is NULL"]);
}

#[test]
fn the_checking_round_shows_both_calls_when_one_rank_asks_for_it() {
    for (how, cause) in [
        ("dtype", "rank 0 called all_reduce(3 x f32, sum), but rank 2 called all_reduce(3 x i32, sum)"),
        ("counts", "rank 2 sends 0 elements to rank 0, which expects 1"),
    ] {
        let job = Job::new("aab", &format!("fault how={how} victim=2 engine=1"));
        assert_all_say(
            &finish([job.start(0), job.start_with(1, "OPDOCK_CHECK_COLLECTIVES=True"), job.start(2)]),
            &[cause],
        );
    }
}

#[test]
fn staging_keeps_a_mismatch_visible() {
    assert_all_say(&Job::new("aa", "fault how=dtype victim=1 device=sim").run(), &["OPDOCK_MISMATCH", "f32", "i32"]);
}

#[test]
fn another_thread_can_abort_but_not_call() {
    assert_all_say(&Job::new("aa", "threads aborts=1").run()[1..], &["OPDOCK_PEER_FAILED", "rank 0", "enough"]);
    assert_all_say(&Job::new("aa", "threads").run(), &["serves one call at a time"]);
}

#[test]
fn destroy_refuses_a_call_in_progress_and_waits_for_an_abort() {
    let lines = Job::new("ab", "watchdog engine=1 slow_abort=1").run();
    assert_eq!(lines[0], "destroyed");
    assert_all_say(&lines[1..], &["OPDOCK_PEER_FAILED", "enough"]);
}

#[test]
fn every_large_allocation_can_fail() {
    let program = build_rank_with("scarce", "rank_scarce", &[]);
    for (hosts, extra, least) in [("aa", "", 5), ("aab", "engine=1", 8), ("aa", "device=sim", 7)] {
        let lines = Job::new(hosts, &format!("scarce {extra}")).running(&program).run();
        assert!(lines[0].parse::<usize>().unwrap() >= least, "{hosts} {extra}: {lines:?} allocations were failed");
    }
}

#[test]
fn a_forked_child_cannot_use_or_harm_the_group() {
    assert_eq!(Job::new("aa", "fork").run(), reports("aa", "shm"));
}

#[test]
fn bad_descriptions_and_calls_are_refused_by_name() {
    assert_eq!(support::run(support::valgrind(&RANK).arg("refusals").env("OPDOCK_JOB_ID", unique())), "all refused\n");
}

#[test]
#[ignore = "needs Valgrind"]
fn hierarchy_staging_and_the_checking_round_are_clean_under_valgrind() {
    let job = unique();
    let start = |(rank, host): (usize, char)| {
        let mut command = support::valgrind(&RANK);
        command.args(["values", "part=30", "engine=1", "device=sim"]).env("OPDOCK_HOST_ID", host.to_string());
        command.env("OPDOCK_CHECK_COLLECTIVES", "1");
        Running::start(command.args([format!("rank={rank}"), "size=3".into(), format!("name={job}")]))
    };
    assert_eq!(finish("aab".char_indices().map(start).collect::<Vec<_>>()), reports("aab", "shm+relay and staging"));
}

#[test]
fn split_orders_by_key_and_finds_each_part_its_own_route() {
    // Ranks 4, 2 and 0 lie on two hosts, and ranks 5 and 1 on one.
    let (even, odd) = (reports("bba", "shm+relay"), reports("aa", "shm"));
    let lines = Job::new("aabbba", "split part=9 victim=3 engine=1").run();
    assert_eq!(lines, [&even[2], &odd[1], &even[1], "left out", &even[0], &odd[0]]);

    let (pair, single) = (reports("aa", "shm and relay"), reports("a", "none and relay"));
    let lines = Job::new("aaa", "split part=9 device=sim device_transport=1").run();
    assert_eq!(lines, [&*pair[1], &single[0], &pair[0]]);
}

#[test]
fn a_framework_can_make_a_group_of_its_engine_alone() {
    for (engine, transport) in [("engine=cpu", "relay"), ("engine=sim device=sim", "relay and relay")] {
        let arguments = format!("engine_only engine_only=1 part=9 size=2 name={} {engine}", unique());
        let ranks = [0, 1].map(|rank| start_rank("", &format!("{arguments} rank={rank}")));
        assert_eq!(finish(ranks), reports("aa", transport));
    }
}
