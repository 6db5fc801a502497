//! What can be wrong with the data of a call, in the same words on every device.

use crate::Error;
use crate::abi::OPDOCK_OUT_OF_RANGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// `offsets[position]` breaks their order. `previous` is the offset before it, and `end` the number of indices.
    Offset { position: usize, value: i64, previous: i64, end: i64 },
    /// `indices[position]` lies outside its table.
    Index { feature: usize, position: usize, value: i64, table: usize, rows: i64 },
    /// A row given to `embedding_bags_apply` lies outside its table.
    Row { piece: usize, position: usize, value: i64, table: usize, rows: i64 },
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        let message = match fault {
            Fault::Offset { position, value, previous, end } => {
                let expected = match position {
                    0 if value != 0 => "0".to_owned(),
                    1.. if value < previous => format!("at least the offset before it, {previous}"),
                    _ if value > end => format!("at most the number of indices, {end}"),
                    _ => format!("the last to be the number of indices, {end}"),
                };
                format!("argument 'offsets': position {position} holds {value}; expected {expected}")
            }
            Fault::Index { feature, position, value, table, rows } => format!(
                "argument 'indices': feature {feature}, position {position} holds {value}, \
                 but table {table} has {rows} rows"
            ),
            Fault::Row { piece, position, value, table, rows } => format!(
                "argument 'rows': piece {piece}, position {position} holds {value}, but table {table} has {rows} rows"
            ),
        };
        Self::new(OPDOCK_OUT_OF_RANGE, message)
    }
}
