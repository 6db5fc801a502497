//! Elementwise reduction of any number of inputs, in their order, with one rounding at the end.

use super::copy::{Stores, TURN_BYTES, Transfer};
use super::relay::Relay;
use super::segment::CacheLine;
use crate::simd::{self, CACHE_LINE, Element, Kernel, Memory, Simd, Vector, prefetch};
use half::{bf16, f16};
use opdock_sdk::{DType, Reducible, Reduction};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Add, Div, Mul};

/// Elements that are reduced together in registers. The compiler turns each loop over them into vector instructions.
const BLOCK: usize = 32;
/// How far ahead a relay asks for its input: a page, since the processor's own prefetching stops at the end of one.
const PREFETCH_BYTES: usize = 4096;

type Run = unsafe fn(output: *mut u8, sources: &[*const u8], bytes: usize, average: bool, relay: Option<&Relay>);

pub struct Reducer {
    run: Run,
    average: bool,
}

impl Reducer {
    /// `None` if the reduction is not defined for the type.
    #[inline(always)]
    pub fn new(dtype: DType, reduction: Reduction) -> Option<Self> {
        let run = match Reducible::new(dtype)? {
            Reducible::F32 => for_float::<f32>(reduction),
            Reducible::BF16 => for_float::<bf16>(reduction),
            Reducible::F16 => for_float::<f16>(reduction),
            Reducible::F64 => for_float::<f64>(reduction),
            Reducible::I64 => for_integer::<i64, i64>(reduction),
            Reducible::I32 => for_integer::<i32, i32>(reduction),
            Reducible::I8 => for_integer::<u8, i8>(reduction),
            Reducible::U8 => for_integer::<u8, u8>(reduction),
            Reducible::Bool => for_bool(reduction),
        };
        Some(Self { run: run?, average: reduction == Reduction::Average })
    }

    /// # Safety
    /// `output` and each of the `sources`, at least one, hold `bytes`, aligned as elements. `output` is one of them or
    /// overlaps none.
    #[inline]
    pub unsafe fn run(&self, output: *mut u8, sources: &[*const u8], bytes: usize) {
        // SAFETY: `new` chose a kernel for these elements, which asks the same of the buffers.
        unsafe { (self.run)(output, sources, bytes, self.average, None) }
    }

    /// As `run` with a refill after each turn, for the whole turns in `bytes`. Gives how many bytes that was, which is
    /// none if a buffer is not aligned for vectors of floats.
    ///
    /// # Safety
    /// As for `run`. The refill's ranges hold `bytes` too and overlap no other, except that it may go to a source that
    /// is not the output. `finish_streaming` follows.
    pub unsafe fn relay(&self, output: *mut u8, sources: &[*const u8], bytes: usize, relay: Relay) -> usize {
        if !(relay.refill.is_aligned() && output.cast::<f32>().is_aligned()) {
            return 0;
        }
        let whole_turns = bytes - bytes % TURN_BYTES;
        // SAFETY: as in `run`, and the relay is aligned.
        unsafe { (self.run)(output, sources, whole_turns, self.average, Some(&relay)) };
        whole_turns
    }
}

#[inline(always)]
fn for_float<T: Stored>(reduction: Reduction) -> Option<Run> {
    match reduction {
        Reduction::Sum | Reduction::Average => Some(run::<T, Sum>),
        Reduction::Product => Some(run::<T, Product>),
        Reduction::Min => Some(run::<T, Min>),
        Reduction::Max => Some(run::<T, Max>),
        Reduction::And | Reduction::Or | Reduction::Xor => None,
    }
}

/// Types share a kernel where their bits come out the same: wrapping ignores the sign, and bitwise ignores the width.
#[inline(always)]
fn for_integer<Wrapping: Stored, Ordered: Stored>(reduction: Reduction) -> Option<Run> {
    match reduction {
        Reduction::Sum => Some(run::<Wrapping, Sum>),
        Reduction::Product => Some(run::<Wrapping, Product>),
        Reduction::Min => Some(run::<Ordered, Min>),
        Reduction::Max => Some(run::<Ordered, Max>),
        Reduction::And => Some(run::<u8, And>),
        Reduction::Or => Some(run::<u8, Or>),
        Reduction::Xor => Some(run::<u8, Xor>),
        Reduction::Average => None,
    }
}

#[inline(always)]
fn for_bool(reduction: Reduction) -> Option<Run> {
    match reduction {
        Reduction::Sum | Reduction::Max | Reduction::Or => Some(run::<Bool, Or>),
        Reduction::Product | Reduction::Min | Reduction::And => Some(run::<Bool, And>),
        Reduction::Xor => Some(run::<Bool, Xor>),
        Reduction::Average => None,
    }
}

/// # Safety
/// As for `Reducer::run`. With a relay, as for `Reducer::relay`; it is aligned, and `bytes` is whole turns.
unsafe fn run<T: Stored, O: Combine<T::Total>>(
    output: *mut u8,
    sources: &[*const u8],
    bytes: usize,
    average: bool,
    relay: Option<&Relay>,
) {
    let output = output.cast::<T>();
    let count = bytes / size_of::<T>();
    let (first, others) = sources.split_first().expect("a group has a rank");
    for index in count - count % BLOCK..count {
        // SAFETY: the element lies within every buffer, and is read from all before it is written.
        unsafe {
            let load = |source: &*const u8| source.cast::<T>().add(index).read().to_total();
            let total = match others {
                // Two ranks are spared the set-up of a loop.
                [second] => O::apply(load(first), load(second)),
                _ => others.iter().fold(load(first), |total, source| O::apply(total, load(source))),
            };
            output.add(index).write(T::from_total(if average { total.divide(sources.len()) } else { total }));
        }
    }
    if count >= BLOCK {
        simd::run(Blocks::<T, O> { output, sources, blocks: count / BLOCK, average, relay, combine: PhantomData });
    }
}

/// Only `run` makes one, so its buffers are valid.
struct Blocks<'a, T, O> {
    output: *mut T,
    sources: &'a [*const u8],
    blocks: usize,
    average: bool,
    relay: Option<&'a Relay>,
    combine: PhantomData<O>,
}

impl<T: Stored, O: Combine<T::Total>> Kernel for Blocks<'_, T, O> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { output, blocks, relay, .. } = self;
        // Without a relay, all is one turn. Two loops would double the code of every kernel.
        let turn_blocks = if relay.is_some() { TURN_BYTES / size_of::<[T; BLOCK]>() } else { blocks };
        let streams = relay.is_some_and(|relay| relay.stores == Stores::Streaming);
        let refill = relay.map(|relay| relay.refill);
        let mut totals = MaybeUninit::<CacheLine<[u8; TURN_BYTES]>>::uninit();
        let mut start = 0;
        while start < blocks * BLOCK {
            // SAFETY: the turn lies within every buffer, and its sources are read before the refill writes to one.
            unsafe {
                let output = output.add(start);
                self.reduce::<S>(start, turn_blocks, if streams { totals.as_mut_ptr().cast() } else { output });
                if streams {
                    Stores::Streaming.copy_turn::<S>(Transfer { from: totals.as_ptr().cast(), to: output.cast() });
                }
                if let Some(refill) = refill {
                    let refill = refill.at(start * size_of::<T>());
                    for line in 0..TURN_BYTES / CACHE_LINE {
                        prefetch(refill.from.wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
                    }
                    Stores::Cached.copy_turn::<S>(refill);
                }
            }
            start += turn_blocks * BLOCK;
        }
    }
}

impl<T: Stored, O: Combine<T::Total>> Blocks<'_, T, O> {
    /// Reduces `blocks` from the element `start` of each source, and stores them from `to` on.
    ///
    /// # Safety
    /// The sources and `to` hold them. `to` is those elements of a source, or overlaps none.
    #[inline(always)]
    unsafe fn reduce<S: Simd>(&self, start: usize, blocks: usize, to: *mut T) {
        let Self { sources, average, .. } = *self;
        let (first, others) = sources.split_first().expect("a group has a rank");
        for block in 0..blocks {
            let index = start + block * BLOCK;
            // SAFETY: these elements lie within every buffer, and all are read before any is written.
            unsafe {
                let mut totals = T::load::<S>(first.cast::<T>().add(index));
                for source in others {
                    let values = T::load::<S>(source.cast::<T>().add(index));
                    for lane in 0..BLOCK {
                        totals[lane] = O::apply(totals[lane], values[lane]);
                    }
                }
                if average {
                    for total in &mut totals {
                        *total = total.divide(sources.len());
                    }
                }
                T::store::<S>(totals, to.add(block * BLOCK));
            }
        }
    }
}

/// A type in which totals are kept.
trait Total: Copy + Default + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// Only floats are averaged.
    #[inline(always)]
    fn divide(self, _count: usize) -> Self {
        self
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

/// A type as it lies in memory.
trait Stored: Copy {
    type Total: Total;

    fn to_total(self) -> Self::Total;
    fn from_total(total: Self::Total) -> Self;

    /// # Safety
    /// A block at `from` is readable.
    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const Self) -> [Self::Total; BLOCK] {
        let mut totals = [Self::Total::default(); BLOCK];
        for (lane, total) in totals.iter_mut().enumerate() {
            // SAFETY: the lane lies within the block.
            *total = unsafe { from.add(lane).read() }.to_total();
        }
        totals
    }

    /// # Safety
    /// A block at `to` is writable.
    #[inline(always)]
    unsafe fn store<S: Simd>(totals: [Self::Total; BLOCK], to: *mut Self) {
        for (lane, &total) in totals.iter().enumerate() {
            // SAFETY: the lane lies within the block.
            unsafe { to.add(lane).write(Self::from_total(total)) };
        }
    }
}

/// A type that is its own total.
macro_rules! total {
    ($type:ty, $plus:path, $times:path $(, $divide:path)?) => {
        impl Stored for $type {
            type Total = Self;

            #[inline(always)]
            fn to_total(self) -> Self {
                self
            }

            #[inline(always)]
            fn from_total(total: Self) -> Self {
                total
            }
        }

        impl Total for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            $(#[inline(always)]
            fn divide(self, count: usize) -> Self {
                $divide(self, count as Self)
            })?
        }
    };
}

total!(i8, i8::wrapping_add, i8::wrapping_mul);
total!(u8, u8::wrapping_add, u8::wrapping_mul);
total!(i32, i32::wrapping_add, i32::wrapping_mul);
total!(i64, i64::wrapping_add, i64::wrapping_mul);
total!(f32, Add::add, Mul::mul, Div::div);
total!(f64, Add::add, Mul::mul, Div::div);

/// A 16-bit float, which the vector layer converts.
macro_rules! half {
    ($type:ty) => {
        impl Stored for $type {
            type Total = f32;

            #[inline(always)]
            fn to_total(self) -> f32 {
                self.widen()
            }

            #[inline(always)]
            fn from_total(total: f32) -> Self {
                Self::narrow(total)
            }

            #[inline(always)]
            unsafe fn load<S: Simd>(from: *const Self) -> [f32; BLOCK] {
                let mut totals = [0f32; BLOCK];
                for vector in 0..BLOCK / S::F32::LANES {
                    let lane = vector * S::F32::LANES;
                    // SAFETY: both blocks hold whole vectors.
                    unsafe { S::F32::load(from.add(lane)).store(totals.as_mut_ptr().add(lane)) };
                }
                totals
            }

            #[inline(always)]
            unsafe fn store<S: Simd>(totals: [f32; BLOCK], to: *mut Self) {
                for vector in 0..BLOCK / S::F32::LANES {
                    let lane = vector * S::F32::LANES;
                    // SAFETY: both blocks hold whole vectors.
                    unsafe { S::F32::load(totals.as_ptr().add(lane)).store(to.add(lane)) };
                }
            }
        }
    };
}

half!(f16);
half!(bf16);

/// Any byte but 0 is true.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Bool(u8);

impl Stored for Bool {
    type Total = u8;

    #[inline(always)]
    fn to_total(self) -> u8 {
        u8::from(self.0 != 0)
    }

    #[inline(always)]
    fn from_total(total: u8) -> Self {
        Self(total)
    }
}

/// Folds one more rank's value into a total.
trait Combine<T> {
    fn apply(total: T, value: T) -> T;
}

macro_rules! combine {
    ($name:ident$(<$generic:ident>)? on $type:ty, |$total:ident, $value:ident| $result:expr) => {
        struct $name;

        impl$(<$generic: Total>)? Combine<$type> for $name {
            #[inline(always)]
            fn apply($total: $type, $value: $type) -> $type {
                $result
            }
        }
    };
}

combine!(Sum<T> on T, |total, value| total.plus(value));
combine!(Product<T> on T, |total, value| total.times(value));
combine!(Min<T> on T, |total, value| if (value < total) | value.is_nan() { value } else { total });
combine!(Max<T> on T, |total, value| if (value > total) | value.is_nan() { value } else { total });
combine!(And on u8, |total, value| total & value);
combine!(Or on u8, |total, value| total | value);
combine!(Xor on u8, |total, value| total ^ value);

#[cfg(test)]
mod tests;
