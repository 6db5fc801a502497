//! A call's indices and offsets, checked and brought into one form whatever their dtype, strides and operator.

use super::buffer::{Buffer, Shared};
use super::rows::{Row, Table};
use super::team::Team;
use crate::simd::{self, Kernel, Simd};
use opdock_sdk::embedding::{Batch, Fault, IndexType, Piece, Pooling};
use opdock_sdk::{Call, Result, Tensor, try_collect, try_reserve};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// In place of an index outside its table.
pub const SKIPPED: u32 = u32::MAX;
const INDICES_PER_TASK: usize = 1 << 15;

/// Bags of one table whose results, or gradients, lie at even distances.
pub struct Span {
    pub table: usize,
    pub bags: Range<usize>,
    first: Row,
    /// In elements.
    pub stride: isize,
}

impl Span {
    #[inline(always)]
    pub fn row_of(&self, bag: usize) -> Row {
        self.first.offset(((bag - self.bags.start) as isize).wrapping_mul(self.stride))
    }

    #[inline(always)]
    pub fn prefetch(&self, bags: Range<usize>, width: usize) {
        for bag in bags {
            self.row_of(bag).prefetch(width);
        }
    }
}

pub struct Lookups<'a> {
    pub tables: Vec<Table>,
    /// In the bags' order.
    pub spans: Vec<Span>,
    rows: Buffer<'a, u32>,
    /// `None` if each index is a bag of its own.
    offsets: Option<Buffer<'a, u32>>,
    per_sample_weights: Option<&'a Tensor>,
    pub is_mean: bool,
    /// How many indices lie outside their tables.
    skipped: usize,
}

/// The indices of one span: `positions` of the call's, which are those of `tensor` from `first` on.
struct Source<'a> {
    tensor: &'a Tensor,
    first: usize,
    positions: Range<usize>,
    table: usize,
}

fn with_room<'a>(count: usize) -> Result<(Vec<Source<'a>>, Vec<Span>)> {
    let (mut sources, mut spans) = (Vec::new(), Vec::new());
    try_reserve(&mut sources, count)?;
    try_reserve(&mut spans, count)?;
    Ok((sources, spans))
}

impl<'a> Lookups<'a> {
    /// `output` is the result or its gradient.
    pub fn of_batch(call: &'a Call, batch: &Batch<'a>, output: &Tensor) -> Result<Self> {
        let offsets = read_offsets(call, batch)?;
        // SAFETY: `read_offsets` has written them all.
        let offset = |bag: usize| unsafe { offsets.values.get() }[bag] as usize;
        let pooled = batch.pooling != Pooling::None;
        let blocks = batch.blocks(output)?;
        let (mut sources, mut spans) = with_room(blocks.len())?;
        for block in &blocks {
            let (table, stride) = (block.table, block.stride);
            let positions = offset(block.first_bag)..offset(block.first_bag + block.bags);
            let (bags, start) = match pooled {
                true => (block.first_bag..block.first_bag + block.bags, block.start),
                false => (positions.clone(), (positions.start as isize).wrapping_mul(stride)),
            };
            spans.push(Span { table, bags, first: Row::first_of(output).offset(start), stride });
            sources.push(Source { tensor: batch.indices, first: positions.start, positions, table });
        }
        let mut lookups = Self::new(call, batch.weights, spans, &sources)?;
        if batch.skipped.is_none() {
            lookups.refuse_skipped(&sources, |source, position, value, table, rows| Fault::Index {
                feature: blocks[source].feature,
                position,
                value,
                table,
                rows,
            })?;
        }
        lookups.offsets = pooled.then_some(offsets);
        lookups.per_sample_weights = batch.per_sample_weights;
        lookups.is_mean = batch.pooling == Pooling::Mean;
        Ok(lookups)
    }

    pub fn of_pieces(
        call: &'a Call,
        weights: &[&Tensor],
        pieces: impl ExactSizeIterator<Item = Piece<'a>>,
    ) -> Result<Self> {
        let (mut sources, mut spans) = with_room(pieces.len())?;
        let mut end = 0;
        for Piece { table, rows, gradients } in pieces {
            let positions = end..end + rows.len();
            end = positions.end;
            let (first, stride) = (Row::first_of(gradients), gradients.strides()[0] as isize);
            spans.push(Span { table, bags: positions.clone(), first, stride });
            sources.push(Source { tensor: rows, first: 0, positions, table });
        }
        let lookups = Self::new(call, weights, spans, &sources)?;
        lookups.refuse_skipped(&sources, |piece, position, value, table, rows| Fault::Row {
            piece,
            position,
            value,
            table,
            rows,
        })?;
        Ok(lookups)
    }

    fn new(call: &'a Call, weights: &[&Tensor], spans: Vec<Span>, sources: &[Source]) -> Result<Self> {
        let tables = try_collect(weights.iter().map(|tensor| Table::new(tensor)))?;
        let count = sources.last().map_or(0, |source| source.positions.end);
        let skipped = AtomicUsize::new(0);
        let rows = Buffer::<u32>::new(call, count)?;
        Team::of(call, count).run(count.div_ceil(INDICES_PER_TASK), &|_, task| {
            let (start, end) = (task * INDICES_PER_TASK, (task + 1) * INDICES_PER_TASK);
            let later = &sources[sources.partition_point(|source| source.positions.end <= start)..];
            for Source { tensor, first, positions, table } in later.iter().take_while(|it| it.positions.start < end) {
                let part = positions.start.max(start)..positions.end.min(end);
                let first = first + part.start - positions.start;
                let narrow = Narrow { tensor, first, limit: tables[*table].rows, to: rows.values.part(part) };
                skipped.fetch_add(simd::run(narrow), Relaxed);
            }
        })?;
        let skipped = skipped.into_inner();
        Ok(Self { tables, spans, rows, offsets: None, per_sample_weights: None, is_mean: false, skipped })
    }

    /// Writes `batch.skipped`. It comes last, so that a call that fails has written nothing.
    pub fn report_skipped(&self, batch: &Batch) {
        if let Some(count) = batch.skipped {
            // SAFETY: this is the one element of an i64 output.
            unsafe { count.address::<i64>().write(self.skipped as i64) };
        }
    }

    /// `fault` takes the source, the position in its tensor, the value, the table and its rows.
    fn refuse_skipped(&self, sources: &[Source], fault: impl Fn(usize, usize, i64, usize, i64) -> Fault) -> Result {
        if self.skipped == 0 {
            return Ok(());
        }
        let position = self.rows().iter().position(|&row| row == SKIPPED).expect("one was counted");
        let index = sources.partition_point(|source| source.positions.end <= position);
        let source = &sources[index];
        let position = source.first + position - source.positions.start;
        let rows = self.tables[source.table].rows.into();
        Err(fault(index, position, integer(source.tensor, position), source.table, rows).into())
    }

    pub fn count(&self) -> usize {
        self.rows.values.len()
    }

    /// Whether every index counts, with a factor of 1.
    pub fn is_plain(&self) -> bool {
        self.skipped == 0 && self.per_sample_weights.is_none()
    }

    /// Each index, or `SKIPPED`.
    #[inline(always)]
    pub fn rows(&self) -> &[u32] {
        // SAFETY: `new` has written them all.
        unsafe { self.rows.values.get() }
    }

    pub fn bags(&self) -> usize {
        self.spans.last().map_or(0, |span| span.bags.end)
    }

    /// The positions of the indices of some bags.
    #[inline(always)]
    pub fn positions(&self, bags: Range<usize>) -> Range<usize> {
        let Some(offsets) = &self.offsets else { return bags };
        // SAFETY: `read_offsets` has written them all.
        let offsets = unsafe { offsets.values.get() };
        offsets[bags.start] as usize..offsets[bags.end] as usize
    }

    /// What the sum of the bag at `positions` is multiplied by.
    #[inline(always)]
    pub fn scale(&self, positions: Range<usize>) -> f32 {
        if !self.is_mean {
            return 1.0;
        }
        let count = match self.skipped {
            0 => positions.len(),
            _ => self.rows()[positions].iter().filter(|&&row| row != SKIPPED).count(),
        };
        1.0 / count.max(1) as f32
    }

    #[inline(always)]
    pub fn factors(&self) -> Factors {
        match self.per_sample_weights {
            Some(tensor) => Factors { first: tensor.address(), stride: tensor.strides()[0] as isize },
            None => Factors { first: &1.0, stride: 0 },
        }
    }
}

/// The per-sample weights, or ones.
#[derive(Clone, Copy)]
pub struct Factors {
    first: *const f32,
    stride: isize,
}

impl Factors {
    /// # Safety
    /// `position` is that of one of the call's indices.
    #[inline(always)]
    pub unsafe fn at(self, position: usize) -> f32 {
        // SAFETY: there is a weight for each index.
        unsafe { self.first.offset(position as isize * self.stride).read() }
    }
}

/// An element of an i32 or i64 tensor of one dimension.
#[inline(always)]
fn integer(tensor: &Tensor, index: usize) -> i64 {
    assert!(index < tensor.shape()[0] as usize);
    let offset = index as isize * tensor.strides()[0] as isize;
    // SAFETY: the element is in the tensor.
    unsafe {
        match IndexType::of(tensor) {
            IndexType::I32 => tensor.address::<i32>().offset(offset).read().into(),
            IndexType::I64 => tensor.address::<i64>().offset(offset).read(),
        }
    }
}

fn read_offsets<'a>(call: &'a Call, batch: &Batch) -> Result<Buffer<'a, u32>> {
    let (tensor, end) = (batch.offsets, batch.indices.len());
    let buffer = Buffer::new(call, tensor.len())?;
    simd::run(Narrow { tensor, first: 0, limit: end as u32 + 1, to: buffer.values });
    // SAFETY: they were all written just now.
    let offsets = unsafe { buffer.values.get() };
    if offsets[0] != 0 || offsets[batch.bags()] as usize != end || !offsets.is_sorted() {
        Fault::check_offsets((0..tensor.len()).map(|index| integer(tensor, index)), end as i64)?;
    }
    Ok(buffer)
}

/// Fills `to` from `tensor[first..]`, with `SKIPPED` for each value outside `0..limit`. Gives the number of those.
struct Narrow<'a> {
    tensor: &'a Tensor,
    first: usize,
    limit: u32,
    to: Shared<u32>,
}

impl Narrow<'_> {
    #[inline(always)]
    fn copy<I: Copy + Into<i64>>(self, stride: isize) -> usize {
        let from = self.tensor.address::<I>().wrapping_offset((self.first as isize).wrapping_mul(stride));
        let mut skipped = 0u32;
        for index in 0..self.to.len() {
            // SAFETY: the tensor has a value for each of `to`, which belongs to this task.
            unsafe {
                let value = from.offset(index as isize * stride).read().into() as u64;
                let row = if value < self.limit.into() { value as u32 } else { SKIPPED };
                skipped += u32::from(row == SKIPPED);
                self.to.set(index, row);
            }
        }
        skipped as usize
    }
}

impl Kernel for Narrow<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self) -> usize {
        // A constant stride lets the loop be vectorised.
        match (IndexType::of(self.tensor), self.tensor.strides()[0] as isize) {
            (IndexType::I32, 1) => self.copy::<i32>(1),
            (IndexType::I32, stride) => self.copy::<i32>(stride),
            (IndexType::I64, 1) => self.copy::<i64>(1),
            (IndexType::I64, stride) => self.copy::<i64>(stride),
        }
    }
}
