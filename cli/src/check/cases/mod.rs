//! The suite. It is the same for every device, so it can be listed without loading an adapter.

mod batch_norm;
mod collectives;
mod embedding;
mod memory;
mod streams;
mod training;
mod transport;

use super::session::{Session, Stop};
use crate::client::Buffer;

/// It runs first, whatever is chosen.
pub const LOAD: &str = "adapter/load";
/// Its worker is then made to exit.
pub const EXIT: &str = "adapter/exit";

type Body = Box<dyn Fn(&mut Session) -> Result<(), Stop>>;

pub struct Case {
    /// Such as `batch_norm_stats/f32/sliced`. The first part is its topic: an operator, or a part of the runtime.
    pub name: String,
    /// It runs on several ranks together.
    pub needs_group: bool,
    pub body: Body,
}

#[derive(Default)]
struct Suite(Vec<Case>);

impl Suite {
    fn add(&mut self, name: impl Into<String>, body: impl Fn(&mut Session) -> Result<(), Stop> + 'static) {
        self.0.push(Case { name: name.into(), needs_group: false, body: Box::new(body) });
    }

    fn add_on_ranks(&mut self, name: impl Into<String>, body: impl Fn(&mut Session) -> Result<(), Stop> + 'static) {
        self.0.push(Case { name: name.into(), needs_group: true, body: Box::new(body) });
    }
}

/// The runtime comes first, since a fault there makes everything after it fail too.
pub fn all() -> Vec<Case> {
    let mut suite = Suite::default();
    suite.add(LOAD, |_| Ok(()));
    suite.add(EXIT, |session| {
        let contexts = [session.context.with_new_stream()?, session.context.clone()];
        Ok(contexts.iter().try_for_each(|context| Buffer::holding(context, &[0; 1000]).map(drop))?)
    });
    for add in
        [memory::add, streams::add, collectives::add, transport::add, batch_norm::add, embedding::add, training::add]
    {
        add(&mut suite);
    }
    suite.0
}

/// It runs only with `--huge`.
pub fn is_huge(name: &str) -> bool {
    name.split('/').any(|part| part == "huge")
}

pub fn topic(name: &str) -> &str {
    name.split('/').next().unwrap_or(name)
}

#[test]
fn every_built_in_operator_has_cases_and_no_name_repeats() {
    let names: std::collections::BTreeSet<_> = all().into_iter().map(|case| case.name).collect();
    assert_eq!(names.len(), all().len());
    for op in crate::client::Op::all().unwrap().iter().filter(|op| op.is_built_in()) {
        assert!(names.iter().any(|name| topic(name) == op.name), "`opdock check` has no case for {}", op.name);
    }
}
