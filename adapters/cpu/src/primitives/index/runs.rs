//! The loops that follow indices, and those that move or combine runs of elements between a table and the values.

use crate::primitives::element::{Stored, Wide, with_stored};
use crate::simd::{self, Kernel, Simd, prefetch};
use opdock_sdk::compose::Combine;
use opdock_sdk::program::Element;
use std::marker::PhantomData;

/// In place of a table's offset, for a run that is left out.
pub const NOWHERE: i64 = i64::MIN;

/// How many runs ahead the table is prefetched.
const LOOKAHEAD: usize = 8;

/// One tensor's side of some runs. Offsets and the step are in elements.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub base: *mut u8,
    /// Where each run starts.
    pub offsets: &'a [i64],
    pub step: isize,
}

/// Runs of one length, to be applied in order.
#[derive(Clone, Copy)]
pub struct Runs<'a> {
    pub table: Side<'a>,
    pub values: Side<'a>,
    pub length: usize,
}

/// # Safety
/// The runs lie in two separate tensors of the type that this was chosen for. No other thread uses what it writes.
pub type Apply = unsafe fn(Runs);

/// Evaluates `$body` with `$alias` as an integer of `$element`'s size, since a copy needs no more.
macro_rules! with_bits {
    ($element:expr, $alias:ident => $body:expr) => {
        crate::primitives::element::with_type!($element, Element, $alias => $body;
            F64: u64, I64: u64, F32: u32, I32: u32, F16: u16, BF16: u16, I16: u16, I8: u8, U8: u8, Bool: u8)
    };
}

/// The loop that copies runs of this type out of the table.
pub fn gather(element: Element) -> Apply {
    with_bits!(element, T => |runs| simd::run(Gather::<T>(runs, PhantomData)))
}

/// The loop that writes runs of this type to the table, or combines them with it.
pub fn scatter(element: Element, combine: Option<Combine>) -> Apply {
    match combine {
        None => with_bits!(element, T => |runs| update(runs, |_: T, new| new)),
        Some(combine) => with_stored!(element, T => combining::<T>(combine)),
    }
}

fn combining<T: Stored>(combine: Combine) -> Apply {
    match combine {
        Combine::Sum => |runs| update(runs, |old: T, new| T::narrow(old.widen().plus(new.widen()))),
        Combine::Product => |runs| update(runs, |old: T, new| T::narrow(old.widen().times(new.widen()))),
        Combine::Min => |runs| update(runs, |old: T, new| T::narrow(old.widen().least(new.widen()))),
        Combine::Max => |runs| update(runs, |old: T, new| T::narrow(old.widen().greatest(new.widen()))),
    }
}

fn update<T: Copy>(runs: Runs, combine: impl Fn(T, T) -> T) {
    simd::run(Scatter(runs, combine, PhantomData));
}

impl Side<'_> {
    #[inline(always)]
    fn at<T>(&self, offset: i64) -> *mut T {
        self.base.cast::<T>().wrapping_offset(offset as isize)
    }

    #[inline(always)]
    fn run<T>(&self, index: usize) -> *mut T {
        self.at(self.offsets[index])
    }

    #[inline(always)]
    fn prefetch_after<T>(&self, index: usize) {
        if index + LOOKAHEAD < self.offsets.len() {
            prefetch(self.run::<T>(index + LOOKAHEAD));
        }
    }
}

/// Replaces each element of `to` with `combine` of it and that of `from`.
///
/// # Safety
/// Both have `length` elements at their steps, and are apart.
#[inline(always)]
unsafe fn combine_run<T: Copy>(
    (to, to_step): (*mut T, isize),
    (from, from_step): (*mut T, isize),
    length: usize,
    combine: &impl Fn(*const T, T) -> T,
) {
    // SAFETY: `index` is below `length`, so it is in both runs.
    unsafe {
        if to_step == 1 && from_step == 1 {
            for index in 0..length {
                *to.add(index) = combine(to.add(index), *from.add(index));
            }
        } else {
            for index in 0..length as isize {
                *to.offset(index * to_step) = combine(to.offset(index * to_step), *from.offset(index * from_step));
            }
        }
    }
}

/// Moves each offset by its index, or to `NOWHERE`. Gives the first index that is out of range.
pub struct LookUp<'a, I> {
    pub indices: &'a [I],
    pub offsets: &'a mut [i64],
    pub size: i64,
    pub stride: i64,
    /// What is added to a negative index.
    pub wrap: i64,
}

impl<I: Copy + Into<i64>> Kernel for LookUp<'_, I> {
    type Output = Option<i64>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Option<i64> {
        let Self { indices, offsets, size, stride, wrap } = self;
        let counted = |index: i64| if index < 0 { index + wrap } else { index };
        let is_outside = |index: i64| counted(index) as u64 >= size as u64;
        let mut any_outside = false;
        for (offset, &index) in offsets.iter_mut().zip(indices) {
            let moved = offset.wrapping_add(counted(index.into()).wrapping_mul(stride));
            any_outside |= is_outside(index.into());
            *offset = if is_outside(index.into()) | (*offset == NOWHERE) { NOWHERE } else { moved };
        }
        if any_outside { indices.iter().map(|&index| index.into()).find(|&index| is_outside(index)) } else { None }
    }
}

struct Gather<'a, T>(Runs<'a>, PhantomData<T>);

impl<T: Copy + Default> Kernel for Gather<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Runs { table, values, length } = self.0;
        let mut zero = T::default();
        if length == 1 {
            for (&from, &to) in table.offsets.iter().zip(values.offsets) {
                // SAFETY: the promise made to `Apply`.
                unsafe { *values.at(to) = if from == NOWHERE { zero } else { *table.at(from) } };
            }
            return;
        }
        for (index, &offset) in table.offsets.iter().enumerate() {
            table.prefetch_after::<T>(index);
            let from = if offset == NOWHERE { (&raw mut zero, 0) } else { (table.run(index), table.step) };
            // SAFETY: the promise made to `Apply`.
            unsafe { combine_run((values.run(index), values.step), from, length, &|_, new| new) };
        }
    }
}

struct Scatter<'a, T, F>(Runs<'a>, F, PhantomData<T>);

impl<T: Copy, F: Fn(T, T) -> T> Kernel for Scatter<'_, T, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self(Runs { table, values, length }, combine, _) = self;
        if length == 1 {
            for (&to, &from) in table.offsets.iter().zip(values.offsets).filter(|(to, _)| **to != NOWHERE) {
                // SAFETY: the promise made to `Apply`.
                unsafe { *table.at(to) = combine(*table.at(to), *values.at(from)) };
            }
            return;
        }
        for (index, &offset) in table.offsets.iter().enumerate() {
            table.prefetch_after::<T>(index);
            if offset != NOWHERE {
                let (to, from) = ((table.run(index), table.step), (values.run(index), values.step));
                // SAFETY: the promise made to `Apply`.
                unsafe { combine_run::<T>(to, from, length, &|old, new| combine(*old, new)) };
            }
        }
    }
}
