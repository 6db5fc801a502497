//! One step of SGD or row-wise Adagrad on the rows of a chunk.

use super::chunks::{Buffers, Chunk, gather_rows};
use super::noise;
use opdock_sdk::compose::{Array, Combine, Pass, scatter};
use opdock_sdk::embedding::{Noise, Update};
use opdock_sdk::ops::{OPDOCK_INDEX_ANY_ORDER, OPDOCK_INDEX_SKIP};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, OutputList, Result};

pub struct Optimizer<'a> {
    call: &'a Call,
    update: Update<'a>,
    weights: &'a OutputList<'a>,
    states: Option<&'a OutputList<'a>>,
    // Buffers for a chunk.
    rows: Array<'a>,
    row_states: Array<'a>,
    row_rates: Array<'a>,
    row_noise: Array<'a>,
}

impl<'a> Optimizer<'a> {
    /// `weights` and `states` are those of `update`.
    pub fn new(
        call: &'a Call,
        update: Update<'a>,
        weights: &'a OutputList<'a>,
        states: Option<&'a OutputList<'a>>,
        buffers: &Buffers<'a>,
    ) -> Result<Self> {
        Ok(Self {
            call,
            update,
            weights,
            states,
            rows: buffers.for_rows(weights[0].dtype(), 0)?,
            row_states: buffers.for_column(DType::F32)?,
            row_rates: buffers.for_column(DType::F32)?,
            row_noise: buffers.for_column(DType::I64)?,
        })
    }

    /// Updates the rows that `targets` names, each at most once. It skips a target of -1.
    pub fn step(&self, table: usize, chunk: Chunk, gradients: &Array<'a>, targets: &Array<'a>) -> Result {
        let states = self.states.map(|states| Array::of_output(states[table]).unsqueeze(1));
        let rates = states.map(|states| self.adagrad_rates(chunk, &states, gradients, targets)).transpose()?;
        let noise = self.update.noise.map(|noise| self.noise(chunk, noise.at(table as u64), targets)).transpose()?;
        let weights = Array::of_output(self.weights[table]);
        let rows = chunk.rows_in(&self.rows);
        gather_rows(self.call, &rows, &weights, targets)?;

        let pass = Pass::new(self.call);
        let rate = rates.map_or_else(|| self.learning_rate(&pass), |rates| pass.load(&rates));
        let mut updated = pass.load(&rows) - rate * pass.load(gradients);
        if let Some(noise) = noise {
            updated = noise::round(updated, rows.dtype(), pass.load(&noise), pass.position(1, 2));
        }
        pass.store(&rows, updated);
        pass.map()?;
        self.write_rows(&weights, &rows, targets)
    }

    fn learning_rate<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        pass.real(Number::F32, self.update.learning_rate.into())
    }

    fn write_rows(&self, matrix: &Array, rows: &Array, targets: &Array) -> Result {
        scatter(self.call, &matrix.unsqueeze(1), rows, &[targets], None, OPDOCK_INDEX_SKIP | OPDOCK_INDEX_ANY_ORDER)
    }

    /// Updates the states, and gives a column of each row's learning rate.
    fn adagrad_rates(
        &self,
        chunk: Chunk,
        states: &Array<'a>,
        gradients: &Array<'a>,
        targets: &Array<'a>,
    ) -> Result<Array<'a>> {
        let [row_states, rates] = [&self.row_states, &self.row_rates].map(|buffer| chunk.column_in(buffer));
        let squares = &rates;
        let pass = Pass::new(self.call);
        let gradient = pass.load(gradients);
        pass.store(squares, gradient * gradient);
        pass.reduce(Combine::Sum, &[1])?;
        gather_rows(self.call, &row_states, states, targets)?;

        let pass = Pass::new(self.call);
        let state = pass.load(&row_states) + pass.load(squares) / pass.integer(Number::F32, chunk.width);
        pass.store(&row_states, state);
        pass.store(&rates, self.learning_rate(&pass) / (state.sqrt() + pass.real(Number::F32, self.update.eps.into())));
        pass.map()?;
        self.write_rows(states, &row_states, targets)?;
        Ok(rates)
    }

    fn noise(&self, chunk: Chunk, of_table: Noise, rows: &Array<'a>) -> Result<Array<'a>> {
        let of_rows = chunk.column_in(&self.row_noise);
        let pass = Pass::new(self.call);
        pass.store(&of_rows, noise::at(pass.integer(Number::I64, of_table.0 as i64), pass.load(rows)));
        pass.map()?;
        Ok(of_rows)
    }
}
