//! `scan` and `sort`.

mod lines;
mod scan;
mod sort;

use crate::harness::Suite;

pub fn add(suite: &mut Suite) {
    scan::add(suite);
    sort::add(suite);
}
