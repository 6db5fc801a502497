//! `scan` and `sort`: plain loops, with whole lines shared among the threads.

mod lines;
mod scan;
mod sort;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.kernel::<ops::Scan>("cpu", scan::run)?;
    registrar.kernel::<ops::Sort>("cpu", sort::run)
}
