//! The loops that combine values, for each reduction and type.

use crate::primitives::element::{Wide, with_wide};
use crate::simd::{self, Kernel, Simd};
use opdock_sdk::compose::Combine;
use opdock_sdk::program::Number;
use std::marker::PhantomData;

/// An array of values, and one of the positions where they were found. That is used only if the call asks for them.
#[derive(Clone, Copy)]
pub struct Partials {
    pub values: *mut u8,
    pub positions: *mut i64,
}

#[derive(Clone, Copy)]
pub struct Combiner {
    size: usize,
    has_positions: bool,
    merge: unsafe fn(Partials, Partials, usize),
    fold_rows: unsafe fn(Partials, Partials, usize, usize),
}

impl Combiner {
    pub fn new(combine: Combine, number: Number, has_positions: bool) -> Self {
        with_wide!(number, T => match (combine, has_positions) {
            (Combine::Sum, _) => Self::of::<T, Sum>(),
            (Combine::Product, _) => Self::of::<T, Product>(),
            (Combine::Min, false) => Self::of::<T, Least>(),
            (Combine::Max, false) => Self::of::<T, Greatest>(),
            (Combine::Min, true) => Self::of::<T, FirstExtreme<false>>(),
            (Combine::Max, true) => Self::of::<T, FirstExtreme<true>>(),
        })
    }

    fn of<T: Wide, R: Rule<T>>() -> Self {
        Self {
            size: size_of::<T>(),
            has_positions: size_of::<R::Position>() > 0,
            merge: |into, from, count| simd::run(Merge::<T, R> { into, from, count, rule: PhantomData }),
            fold_rows: |into, from, rows, columns| {
                simd::run(FoldRows::<T, R> { into, from, rows, columns, rule: PhantomData })
            },
        }
    }

    /// The partials from `index` on.
    pub fn skip(&self, partials: Partials, index: usize) -> Partials {
        let values = partials.values.wrapping_add(index * self.size);
        Partials { values, positions: partials.positions.wrapping_add(index) }
    }

    /// # Safety
    /// Both have `count` elements, and are apart.
    pub unsafe fn copy(&self, into: Partials, from: Partials, count: usize) {
        // SAFETY: both have `count` values of this size, and as many positions if those are used.
        unsafe {
            into.values.copy_from_nonoverlapping(from.values, count * self.size);
            if self.has_positions {
                into.positions.copy_from_nonoverlapping(from.positions, count);
            }
        }
    }

    /// Combines each element of `from` into that of `into`.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn merge(&self, into: Partials, from: Partials, count: usize) {
        // SAFETY: `of` chose the loop for the type of these values.
        unsafe { (self.merge)(into, from, count) }
    }

    /// Combines each row of the dense matrix `from` into one element of `into`.
    ///
    /// # Safety
    /// They have that many elements, and are apart.
    pub unsafe fn fold_rows(&self, into: Partials, from: Partials, rows: usize, columns: usize) {
        // SAFETY: `of` chose the loop for the type of these values.
        unsafe { (self.fold_rows)(into, from, rows, columns) }
    }

    /// Combines each column of a dense matrix, in pairs, into its first row.
    ///
    /// # Safety
    /// The matrix has that many elements, which may be written.
    pub unsafe fn fold_columns(&self, matrix: Partials, mut rows: usize, columns: usize) {
        while rows > 1 {
            let kept = rows.div_ceil(2);
            // SAFETY: the rows that go are no more than those that stay.
            unsafe { self.merge(matrix, self.skip(matrix, kept * columns), (rows - kept) * columns) };
            rows = kept;
        }
    }
}

trait Rule<T: Wide> {
    /// i64, or `()` if positions are not kept.
    type Position: Copy;

    fn combine(a: (T, Self::Position), b: (T, Self::Position)) -> (T, Self::Position);

    /// # Safety
    /// The element is readable.
    #[inline(always)]
    unsafe fn read(from: Partials, index: usize) -> (T, Self::Position) {
        // SAFETY: the element is readable. A position of `()` has no bytes to read.
        unsafe { (*from.values.cast::<T>().add(index), *from.positions.cast::<Self::Position>().add(index)) }
    }

    /// # Safety
    /// The element is writable.
    #[inline(always)]
    unsafe fn write(to: Partials, index: usize, item: (T, Self::Position)) {
        // SAFETY: the element is writable. A position of `()` has no bytes to write.
        unsafe { (*to.values.cast::<T>().add(index), *to.positions.cast::<Self::Position>().add(index)) = item };
    }
}

macro_rules! rule {
    ($name:ident, $method:ident) => {
        struct $name;

        impl<T: Wide> Rule<T> for $name {
            type Position = ();

            #[inline(always)]
            fn combine(a: (T, ()), b: (T, ())) -> (T, ()) {
                (a.0.$method(b.0), ())
            }
        }
    };
}

rule!(Sum, plus);
rule!(Product, times);
rule!(Least, least);
rule!(Greatest, greatest);

/// The first NaN, or else the first of the extreme values.
struct FirstExtreme<const GREATEST: bool>;

impl<T: Wide, const GREATEST: bool> Rule<T> for FirstExtreme<GREATEST> {
    type Position = i64;

    #[inline(always)]
    fn combine(a: (T, i64), b: (T, i64)) -> (T, i64) {
        let beats = if GREATEST { b.0 > a.0 } else { b.0 < a.0 } | (b.0.is_nan() & !a.0.is_nan());
        let ties = (b.0 == a.0) | (b.0.is_nan() & a.0.is_nan());
        let takes_b = beats | (ties & (b.1 < a.1));
        (if takes_b { b.0 } else { a.0 }, if takes_b { b.1 } else { a.1 })
    }
}

struct Merge<T, R> {
    into: Partials,
    from: Partials,
    count: usize,
    rule: PhantomData<(T, R)>,
}

impl<T: Wide, R: Rule<T>> Kernel for Merge<T, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        for index in 0..self.count {
            // SAFETY: the promise made to `merge`.
            unsafe { R::write(self.into, index, R::combine(R::read(self.into, index), R::read(self.from, index))) };
        }
    }
}

struct FoldRows<T, R> {
    into: Partials,
    from: Partials,
    rows: usize,
    columns: usize,
    rule: PhantomData<(T, R)>,
}

/// The partial results that a row is folded in. It is the same for every instruction set, and so are the bits.
const STRANDS: usize = 16;

impl<T: Wide, R: Rule<T>> Kernel for FoldRows<T, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Self { into, from, rows, columns, .. } = self;
        let groups = columns / STRANDS;
        for row in 0..rows {
            let start = row * columns;
            // SAFETY: the promise made to `fold_rows`.
            unsafe {
                let mut result = if groups > 0 { Self::fold_groups(from, start, groups) } else { R::read(from, start) };
                for column in (groups * STRANDS).max(1)..columns {
                    result = R::combine(result, R::read(from, start + column));
                }
                R::write(into, row, result);
            }
        }
    }
}

impl<T: Wide, R: Rule<T>> FoldRows<T, R> {
    /// # Safety
    /// `groups * STRANDS` elements from `start` are readable, and that is not 0.
    #[inline(always)]
    unsafe fn fold_groups(from: Partials, start: usize, groups: usize) -> (T, R::Position) {
        // SAFETY: every read is among the `groups * STRANDS` elements from `start`.
        unsafe {
            // Two arrays vectorise where one of pairs does not.
            let mut values = from.values.cast::<T>().add(start).cast::<[T; STRANDS]>().read();
            let mut positions = from.positions.cast::<R::Position>().add(start).cast::<[_; STRANDS]>().read();
            for group in 1..groups {
                for strand in 0..STRANDS {
                    let next = R::read(from, start + group * STRANDS + strand);
                    (values[strand], positions[strand]) = R::combine((values[strand], positions[strand]), next);
                }
            }
            // Without this, the compiler shapes the loop above for the tree below, and splits its vectors.
            let (values, positions) = std::hint::black_box((values, positions));
            let mut strands: [_; STRANDS] = std::array::from_fn(|strand| (values[strand], positions[strand]));
            for half in [8, 4, 2, 1] {
                for strand in 0..half {
                    strands[strand] = R::combine(strands[strand], strands[strand + half]);
                }
            }
            strands[0]
        }
    }
}
