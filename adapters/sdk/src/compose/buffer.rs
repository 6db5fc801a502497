//! Scratch memory that one tile after another uses.

use super::array::Array;
use super::dims::Dims;
use super::launch::copy;
use crate::call::Call;
use crate::dtype::DType;
use crate::error::Result;

/// Scratch memory that is reused. It allocates nothing until it is used, and again only for more than it has.
///
/// On an asynchronous device, scratch that each tile allocated for itself could all be held at once.
pub struct Buffer<'a> {
    call: &'a Call,
    dtype: DType,
    memory: Option<Array<'a>>,
}

impl<'a> Buffer<'a> {
    pub fn new(call: &'a Call, dtype: DType) -> Self {
        Self { call, dtype, memory: None }
    }

    /// A row-major array, which takes the place of the last one. Of the same shape, it has the same contents.
    pub fn take(&mut self, shape: &[i64]) -> Result<Array<'a>> {
        let len = shape.iter().fold(1, |len: i64, &size| len.saturating_mul(size));
        // Memory that is too small is freed before more is allocated.
        let memory = match self.memory.take().filter(|memory| memory.len() >= len) {
            Some(memory) => memory,
            None => Array::scratch(self.call, self.dtype, &[len])?,
        };
        Ok(self.memory.insert(memory).narrow(0, 0, len).view(shape).expect("a line has a view of any shape"))
    }

    /// As `take`, with the dimensions in this order in memory, from the outermost.
    pub fn take_in_order(&mut self, shape: &[i64], order: &[usize]) -> Result<Array<'a>> {
        Ok(self.take(&Dims::from_iter(order.iter().map(|&dim| shape[dim])))?.unpermute(order))
    }

    /// The array's elements in row-major order, with this shape and the buffer's dtype: a view if there is one, and
    /// otherwise a copy in the buffer.
    pub fn reshape(&mut self, array: &Array<'a>, shape: &[i64]) -> Result<Array<'a>> {
        self.reshape_in_order(array, shape, &Dims::from_iter(0..array.ndim()))
    }

    /// As `reshape`. A copy has the array's dimensions in this order in memory, which must allow the shape.
    pub fn reshape_in_order(&mut self, array: &Array<'a>, shape: &[i64], order: &[usize]) -> Result<Array<'a>> {
        if array.dtype() == self.dtype
            && let Some(view) = array.view(shape)
        {
            return Ok(view);
        }
        let dense = self.take_in_order(array.shape(), order)?;
        copy(self.call, &dense, array)?;
        Ok(dense.view(shape).expect("the order keeps the dimensions that merge together"))
    }
}
