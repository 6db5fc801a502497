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

impl Fault {
    /// Finds the first offset that keeps them from running from 0 to `end` without decreasing.
    pub fn check_offsets(offsets: impl ExactSizeIterator<Item = i64>, end: i64) -> Result<(), Self> {
        let (count, mut previous) = (offsets.len(), 0);
        for (position, value) in offsets.enumerate() {
            let least = if position + 1 == count { end } else { previous };
            if value < least || value > if position == 0 { 0 } else { end } {
                return Err(Self::Offset { position, value, previous, end });
            }
            previous = value;
        }
        Ok(())
    }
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
