//! A result to which one tile after another adds its part, and which is rounded once.

use super::scratch::is_wide;
use opdock_sdk::compose::{Array, Buffer, Combine, Dims, Pass, copy, fill, matmul};
use opdock_sdk::{Call, Result};

pub struct Accumulator<'a> {
    call: &'a Call,
    sums: Array<'a>,
    /// `None` if the sums are a view of the result.
    result: Option<Array<'a>>,
    is_started: bool,
}

impl<'a> Accumulator<'a> {
    /// The sums are the result's elements under `shape`. They are in the buffer, which has the widened type, if the
    /// result has a narrow type or no such view.
    pub fn new(call: &'a Call, result: &Array<'a>, shape: &[i64], buffer: &mut Buffer<'a>) -> Result<Self> {
        let (sums, result) = match result.view(shape) {
            Some(view) if is_wide(result) => (view, None),
            _ => (buffer.take(shape)?, Some(result.clone())),
        };
        Ok(Self { call, sums, result, is_started: false })
    }

    /// Goes on from what an earlier accumulator left in a result of the widened type.
    pub fn resumed(self) -> Self {
        assert!(self.result.is_none());
        Self { is_started: true, ..self }
    }

    pub fn sums(&self) -> &Array<'a> {
        &self.sums
    }

    /// Adds `alpha * a @ b` to `part`, which is a view of the sums.
    pub fn add_product(&mut self, part: &Array<'a>, alpha: f64, a: &Array<'a>, b: &Array<'a>) -> Result {
        let addend = if self.start(part)? { Some((1.0, part)) } else { None };
        matmul(self.call, part, alpha, a, b, addend)
    }

    /// Adds the terms to `part`, which is broadcast to their shape: those that meet there are summed in the buffer.
    pub fn add_terms(&mut self, part: &Array<'a>, terms: &Array<'a>, buffer: &mut Buffer<'a>) -> Result {
        let dims = Dims::from_iter((0..part.ndim()).filter(|&dim| part.size(dim) != terms.size(dim)));
        if dims.is_empty() {
            return self.add(part, terms);
        }
        let partial = buffer.take(part.shape())?;
        let pass = Pass::new(self.call);
        pass.store(&partial, pass.load(terms));
        pass.reduce(Combine::Sum, &dims)?;
        self.add(part, &partial)
    }

    pub fn add(&mut self, part: &Array<'a>, term: &Array<'a>) -> Result {
        if !self.start(part)? {
            return copy(self.call, part, term);
        }
        let pass = Pass::new(self.call);
        pass.store(part, pass.load(part) + pass.load(term));
        pass.map()
    }

    /// Whether `part` holds something to add to. A first term for all of the sums is simply stored.
    fn start(&mut self, part: &Array<'a>) -> Result<bool> {
        if std::mem::replace(&mut self.is_started, true) {
            return Ok(true);
        }
        if part.len() == self.sums.len() {
            return Ok(false);
        }
        fill(self.call, &self.sums, 0.0).map(|()| true)
    }

    pub fn finish(self) -> Result {
        match (&self.result, self.is_started) {
            (result, false) => fill(self.call, result.as_ref().unwrap_or(&self.sums), 0.0),
            (Some(result), true) => copy(self.call, result, &self.sums.view(result.shape()).expect("they are dense")),
            (None, true) => Ok(()),
        }
    }
}
