//! The loops that apply one function to every element of a tile.

use crate::simd::{self, Kernel, Simd};
use std::marker::PhantomData;

/// One instruction, for certain types.
pub type Loop = fn(Lanes);

/// The arrays of one instruction at one tile.
#[derive(Clone, Copy)]
pub struct Lanes {
    result: *mut u8,
    operands: [*const u8; 3],
    count: usize,
}

impl Lanes {
    /// # Safety
    /// The value is given to a `Loop` at once. The arrays that it uses have `count` elements of the types that it was
    /// chosen for, and `result` is apart from the others.
    pub unsafe fn new(result: *mut u8, operands: [*const u8; 3], count: usize) -> Self {
        Self { result, operands, count }
    }

    pub fn unary<A: Copy, R>(self, function: impl Fn(A) -> R) {
        self.ternary(
            #[inline(always)]
            |a, (), ()| function(a),
        );
    }

    pub fn binary<A: Copy, R>(self, function: impl Fn(A, A) -> R) {
        self.ternary(
            #[inline(always)]
            |a, b, ()| function(a, b),
        );
    }

    pub fn ternary<A: Copy, B: Copy, C: Copy, R>(self, function: impl Fn(A, B, C) -> R) {
        simd::run(Each { lanes: self, function, operands: PhantomData });
    }

    /// For a function that needs to know the instruction set.
    pub fn math<F: Function>(self) {
        simd::run(Math::<F> { lanes: self, function: PhantomData });
    }
}

struct Each<F, A, B, C> {
    lanes: Lanes,
    function: F,
    operands: PhantomData<(A, B, C)>,
}

impl<A: Copy, B: Copy, C: Copy, R, F: Fn(A, B, C) -> R> Kernel for Each<F, A, B, C> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Lanes { result, operands: [a, b, c], count } = self.lanes;
        let (result, a, b, c) = (result.cast::<R>(), a.cast::<A>(), b.cast::<B>(), c.cast::<C>());
        // Unlike a range, this is tolerable in a debug build.
        let mut lane = 0;
        while lane < count {
            // SAFETY: the promise made to `Lanes::new`. An unused operand has the type `()`, so nothing is read.
            unsafe { *result.add(lane) = (self.function)(*a.add(lane), *b.add(lane), *c.add(lane)) };
            lane += 1;
        }
    }
}

/// A function of one f32, written without branches so that the compiler vectorises it.
pub trait Function {
    /// `approximate` need not work on a magnitude above this.
    const LIMIT: f32 = f32::INFINITY;

    fn approximate<S: Simd>(x: f32) -> f32;

    /// For a magnitude above `LIMIT`.
    fn beyond_limit(x: f32) -> f32 {
        x
    }
}

struct Math<F> {
    lanes: Lanes,
    function: PhantomData<F>,
}

impl<F: Function> Kernel for Math<F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let Lanes { result, operands: [x, ..], count } = self.lanes;
        // SAFETY: the promise made to `Lanes::new`.
        let (result, inputs) = unsafe { (result.cast::<f32>(), std::slice::from_raw_parts(x.cast::<f32>(), count)) };
        let mut any_beyond = false;
        for (lane, &x) in inputs.iter().enumerate() {
            any_beyond |= x.abs() > F::LIMIT;
            // SAFETY: the result has as many lanes as the input, and is apart from it.
            unsafe { *result.add(lane) = F::approximate::<S>(x) };
        }
        if any_beyond {
            for (lane, &x) in inputs.iter().enumerate().filter(|(_, x)| x.abs() > F::LIMIT) {
                // SAFETY: the result has as many lanes as the input, and is apart from it.
                unsafe { *result.add(lane) = F::beyond_limit(x) };
            }
        }
    }
}
