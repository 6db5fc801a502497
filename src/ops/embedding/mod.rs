//! The embedding operators: what makes a call valid, their composites, and a fallback that moves only the rows in use.

mod composite;
mod fallback;
mod host_rows;
mod renumber;
mod validate;

pub use fallback::FALLBACKS;

pub fn register(registrar: &mut opdock_sdk::Registrar) -> opdock_sdk::Result {
    validate::register(registrar)?;
    composite::register(registrar)
}
