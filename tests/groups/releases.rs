//! A rank of this release beside one of an earlier release.

use crate::job::*;
use crate::support;

#[test]
#[ignore = "needs Python"]
fn a_rank_of_release_1_0_shares_a_group_in_either_place() {
    let jobs = [0, 1].map(|old| {
        let job = format!("OPDOCK_JOB_ID={} WORLD_SIZE=2 OPDOCK_HOST_ID=a", unique());
        let mut old_rank = clean("python3", &format!("{job} RANK={old}"));
        old_rank.arg(support::root().join("tests/groups/release_1_0.py"));
        (1 - old, [start_rank(&format!("{job} RANK={}", 1 - old), "long_calls"), Running::start(&mut old_rank)])
    });
    for (new, ranks) in jobs {
        assert_eq!(finish(ranks), [&reports("aa", "shm")[new], "all calls matched"]);
    }
}
