//! One call of `map` or `map_reduce`: its program, and the tensors and numbers that go with it.

use super::array::{Array, Descriptor};
use super::dims::Dims;
use crate::abi::*;
use crate::call::Call;
use crate::error::Result;
use crate::list::List;
use crate::ops::operator::Operator;
use crate::ops::{Map, MapReduce, opdock_map_args, opdock_map_reduce_args};
use crate::program::{Builder, Expr, Number, Operand};
use std::cell::RefCell;

/// How `map_reduce` and `scatter` combine values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(i64)]
pub enum Combine {
    Sum = OPDOCK_REDUCE_SUM,
    Product = OPDOCK_REDUCE_PRODUCT,
    Min = OPDOCK_REDUCE_MIN,
    Max = OPDOCK_REDUCE_MAX,
}

impl Combine {
    /// From an `OPDOCK_REDUCE_*` value. `None` for any other, such as the 0 with which `scatter` writes.
    pub fn new(reduction: i64) -> Option<Self> {
        [Self::Sum, Self::Product, Self::Min, Self::Max].into_iter().find(|&it| it as i64 == reduction)
    }
}

/// Collects loads, scalars and stores, and then runs them in one launch.
pub struct Pass<'a> {
    call: &'a Call,
    builder: Builder,
    arguments: RefCell<Arguments<'a>>,
}

#[derive(Default)]
struct Arguments<'a> {
    inputs: Vec<Array<'a>>,
    outputs: Vec<Array<'a>>,
    integers: Vec<i64>,
    reals: Vec<f64>,
    counters: Vec<i64>,
    counter_count: usize,
}

/// Adds an item, and gives its slot.
fn add<T>(items: &mut Vec<T>, item: T) -> usize {
    items.push(item);
    items.len() - 1
}

impl<'a> Pass<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self { call, builder: Builder::default(), arguments: RefCell::default() }
    }

    /// The array's element, in its widened type. The array is broadcast as in NumPy.
    pub fn load(&self, array: &Array<'a>) -> Expr<'_> {
        self.builder.load(add(&mut self.arguments.borrow_mut().inputs, array.clone()), array.element())
    }

    /// Writes `value`, cast to the array's type.
    pub fn store(&self, array: &Array<'a>, value: Expr) {
        self.builder.store(add(&mut self.arguments.borrow_mut().outputs, array.clone()), array.element(), value);
    }

    /// A number that may differ between calls without making another program.
    pub fn real(&self, number: Number, value: f64) -> Expr<'_> {
        if !number.is_float() {
            return self.integer(number, value as i64);
        }
        self.builder.scalar(add(&mut self.arguments.borrow_mut().reals, value), number)
    }

    /// As `real`, but exact for every i64.
    pub fn integer(&self, number: Number, value: i64) -> Expr<'_> {
        if number.is_float() {
            return self.real(number, value as f64);
        }
        self.builder.scalar(add(&mut self.arguments.borrow_mut().integers, value), number)
    }

    /// A number that is the same in every call.
    pub fn constant<'b>(&'b self, number: Number, value: impl Operand<'b>) -> Expr<'b> {
        self.builder.constant(number, value)
    }

    /// The i64 `start + position[0] * steps[0] + ...`, with a step for each dimension of the outputs.
    pub fn counter(&self, start: i64, steps: &[i64]) -> Expr<'_> {
        let mut arguments = self.arguments.borrow_mut();
        arguments.counters.push(start);
        arguments.counters.extend(steps);
        arguments.counter_count += 1;
        self.builder.counter(arguments.counter_count - 1)
    }

    /// The i64 position in dimension `dim` of `ndim`.
    pub fn position(&self, dim: usize, ndim: usize) -> Expr<'_> {
        self.counter(0, &Dims::from_iter((0..ndim).map(|other| i64::from(other == dim))))
    }

    /// Launches `map`, which writes what is stored.
    pub fn map(&self) -> Result {
        self.run(|args| self.call.dispatch::<Map>(args))
    }

    /// Combines what is stored over `dims`, in which the outputs have a size of 1.
    pub fn reduce(&self, combine: Combine, dims: &[usize]) -> Result {
        self.reduce_with_positions(combine, dims, None)
    }

    /// As `reduce`, and also writes where each extreme was found. `positions` is i64, with the one output's shape.
    pub fn reduce_with_positions(&self, combine: Combine, dims: &[usize], positions: Option<&Array>) -> Result {
        let positions = positions.map(Array::output);
        self.run(|&opdock_map_args { program, inputs, integers, reals, counters, outputs, .. }| {
            self.call.dispatch::<MapReduce>(&opdock_map_reduce_args {
                struct_size: MapReduce::ARGS_SIZE,
                program,
                inputs,
                integers,
                reals,
                counters,
                reduction: combine as i64,
                dimensions: dims.iter().fold(0, |set, dim| set | 1 << dim),
                outputs,
                positions: positions.as_deref(),
            })
        })
    }

    fn run(&self, dispatch: impl FnOnce(&opdock_map_args) -> Result) -> Result {
        let arguments = self.arguments.take();
        let inputs = Vec::from_iter(arguments.inputs.iter().map(Array::describe));
        let outputs = Vec::from_iter(arguments.outputs.iter().map(Array::describe));
        dispatch(&opdock_map_args {
            struct_size: Map::ARGS_SIZE,
            program: self.call.program(&self.builder.finish())?,
            inputs: &List::new(&Vec::from_iter(inputs.iter().map(Descriptor::input))),
            integers: Some(&List::new(&arguments.integers)),
            reals: Some(&List::new(&arguments.reals)),
            counters: Some(&List::new(&arguments.counters)),
            outputs: &List::new(&Vec::from_iter(outputs.iter().map(Descriptor::output))),
        })
    }
}
