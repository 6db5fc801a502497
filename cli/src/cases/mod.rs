//! Every case of `opdock check` and `opdock bench`. They are the same for every device, so they can be listed without
//! loading an adapter.
//!
//! A new operator needs one file here, with its reference, its cases and its workload, and a line in `all`.

pub mod adapter;
mod batch_norm;
mod callers;
mod collectives;
mod copies;
mod copy_chain;
mod embedding;
mod events;
mod layers;
mod leaks;
mod memory;
mod order;
mod peer_copies;
mod primitives;
mod streams;
mod training;

use crate::harness::Suite;

/// The runtime comes first, since a fault there makes everything after it fail too.
pub fn all() -> Suite {
    let mut suite = Suite::default();
    adapter::add(&mut suite);
    memory::add(&mut suite);
    leaks::add(&mut suite);
    copies::add(&mut suite);
    streams::add(&mut suite);
    events::add(&mut suite);
    peer_copies::add(&mut suite);
    callers::add(&mut suite);
    collectives::add(&mut suite);
    primitives::add(&mut suite);
    order::add(&mut suite);
    batch_norm::add(&mut suite);
    embedding::add(&mut suite);
    layers::add(&mut suite);
    training::add(&mut suite);
    suite
}

#[cfg(test)]
mod tests {
    use super::all;
    use crate::client::Op;
    use crate::harness::topic;
    use std::collections::BTreeSet;

    fn assert_covers_every_operator(command: &str, names: Vec<String>) {
        assert_eq!(BTreeSet::from_iter(&names).len(), names.len(), "a name repeats");
        for op in Op::all().unwrap().iter().filter(|op| op.is_built_in()) {
            let is_covered = names.iter().any(|name| topic(name) == op.name);
            assert!(is_covered, "`opdock {command}` has no case for {}; add one in cli/src/cases", op.name);
        }
    }

    #[test]
    fn every_built_in_operator_is_checked() {
        assert_covers_every_operator("check", all().cases.into_iter().map(|case| case.name).collect());
    }

    #[test]
    fn every_built_in_operator_is_measured() {
        assert_covers_every_operator("bench", all().workloads.into_iter().map(|workload| workload.name).collect());
    }
}
