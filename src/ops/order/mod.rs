//! `scan` and `sort`.

mod validate;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::Scan>(validate::scan)?;
    registrar.define::<ops::Sort>(validate::sort)
}
