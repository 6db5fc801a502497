//! `scan` and `sort`: their validators, and their composites of the five primitives.

mod bitonic;
mod scan;
mod sort;
mod validate;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::Scan>(validate::scan)?;
    registrar.define::<ops::Sort>(validate::sort)?;
    registrar.composite_of_primitives::<ops::Scan>(scan::run)?;
    registrar.composite_of_primitives::<ops::Sort>(sort::run)
}
